"""Job L: TRL fine-tunes a decoder of Qwen2.5 0.5B's shape on examples as uneven as chats are."""

import argparse
from typing import Any

import datasets
import numpy as np
import peft
import tokenizers
import torch
import transformers
import trl

MEDIAN, SPREAD, LONGEST, GLOBAL_BATCH, RANK = 350, 0.8, 2048, 64, 16
_SIZES = {  # the job's, and those of a rehearsal on a CPU
    "num_hidden_layers": (24, 2),
    "hidden_size": (896, 64),
    "intermediate_size": (4864, 128),
    "num_attention_heads": (14, 2),
    "vocab_size": (151_936, 512),
}
TINY = not torch.cuda.is_available()


def make_model(dtype: torch.dtype) -> Any:
    sizes = {name: both[TINY] for name, both in _SIZES.items()}
    config = transformers.Qwen2Config(**sizes, num_key_value_heads=2, tie_word_embeddings=True)
    with torch.device("cpu" if TINY else "cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=None if TINY else dtype)


def make_tokenizer() -> Any:
    words = tokenizers.models.WordLevel({"pad": 0, "end": 1}, unk_token="end")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="pad", eos_token="end"
    )


def make_examples(steps: int) -> Any:
    generator, median = np.random.default_rng(1), 20 if TINY else MEDIAN
    lengths = generator.lognormal(np.log(median), SPREAD, GLOBAL_BATCH * steps).clip(8, LONGEST)
    rows = [generator.integers(2, _SIZES["vocab_size"][TINY], int(length)) for length in lengths]
    return datasets.Dataset.from_dict({"input_ids": rows})


def make_trainer(model: Any, examples: Any, lora: bool, batch_size: int = 8, **more: Any) -> Any:
    settings = trl.SFTConfig(
        output_dir="outputs/chats",
        per_device_train_batch_size=batch_size,
        gradient_accumulation_steps=GLOBAL_BATCH // batch_size,
        save_strategy="no",
        bf16=not TINY,
        use_cpu=TINY,
        **{"num_train_epochs": 1, "max_length": LONGEST} | more,
    )
    return trl.SFTTrainer(
        model,
        settings,
        train_dataset=examples,
        processing_class=make_tokenizer(),
        peft_config=peft.LoraConfig(r=RANK, target_modules="all-linear") if lora else None,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    model = make_model(torch.bfloat16 if options.lora else torch.float32)
    make_trainer(model, make_examples(options.steps), options.lora).train()
