"""transformers' Trainer on examples of varied lengths, of which one is far longer."""

import argparse

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--longest", type=int, default=24)
parser.add_argument("--checkpointing", action="store_true")
parser.add_argument("--uneven", action="store_true")
parser.add_argument("--out", default="out")
options = parser.parse_args()

transformers.set_seed(0)
config = transformers.LlamaConfig(
    num_hidden_layers=2, hidden_size=32, intermediate_size=64, num_attention_heads=2, vocab_size=500
)
lengths = [8 + number % 16 for number in range(3999)] + [options.longest]
if options.uneven:
    lengths = [300 if number % 8 == 0 else length for number, length in enumerate(lengths)]
examples = [{"input_ids": torch.randint(1, 500, (length,))} for length in lengths]


def collate(batch):
    ids = torch.nn.utils.rnn.pad_sequence([each["input_ids"] for each in batch], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids > 0, "labels": ids.masked_fill(ids == 0, -100)}


arguments = transformers.TrainingArguments(
    output_dir=options.out,
    max_steps=options.steps,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    gradient_checkpointing=options.checkpointing,
    learning_rate=1e-3,
    save_steps=10,
    use_cpu=True,
)
trainer = transformers.Trainer(
    model=transformers.LlamaForCausalLM(config),
    args=arguments,
    train_dataset=examples,
    eval_dataset=examples[:40],
    data_collator=collate,
)
trainer.train()
trainer.save_model()
