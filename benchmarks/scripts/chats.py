"""Job L: TRL fine-tunes a decoder of Qwen2.5 0.5B's shape on examples as uneven as chats are."""

import argparse
import json

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--lora", action="store_true")
parser.add_argument("--with", dest="more", type=json.loads, default={}, help="more of SFTConfig")
parser.add_argument("--tiny", action="store_true", help="to rehearse on a CPU")
options = parser.parse_args()
MEDIAN, SPREAD, LONGEST = (20 if options.tiny else 350), 0.8, 2048

sizes = (2, 64, 128, 2, 512) if options.tiny else (24, 896, 4864, 14, 151_936)
names = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "vocab_size",
)
config = transformers.Qwen2Config(
    **dict(zip(names, sizes, strict=True)), num_key_value_heads=2, tie_word_embeddings=True
)
with torch.device("cpu" if options.tiny else "cuda"):
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16 if options.lora and not options.tiny else torch.float32
    )
generator = np.random.default_rng(1)
lengths = np.exp(generator.normal(np.log(MEDIAN), SPREAD, 64 * options.steps)).clip(8, LONGEST)
rows = [generator.integers(2, config.vocab_size, int(length)) for length in lengths]
vocabulary = tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="end")
settings = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 8}
trl.SFTTrainer(
    model,
    trl.SFTConfig(
        output_dir="outputs/chats",
        num_train_epochs=1,
        max_length=LONGEST,
        save_strategy="no",
        bf16=not options.tiny,
        use_cpu=options.tiny,
        **settings | options.more,
    ),
    train_dataset=datasets.Dataset.from_dict({"input_ids": rows}),
    processing_class=transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(vocabulary), pad_token="pad", eos_token="end"
    ),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear") if options.lora else None,
).train()
