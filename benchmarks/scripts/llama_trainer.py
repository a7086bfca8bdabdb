"""Job C as a plain Trainer script, on random tokens. It prints its own rate and memory."""

import argparse
import runpy
import time

import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--liger", action="store_true", help="Liger's kernels, and torch_compile")
parser.add_argument("--export", help="a training_arguments.py that stepsweep wrote")
parser.add_argument("--cap-gib", type=float, help="hold the allocator to this")
options = parser.parse_args()
GLOBAL_BATCH, LENGTH, WARMUP_STEPS = 16, 2048, 5


class Stopwatch(transformers.TrainerCallback):
    def on_step_end(
        self, args: object, state: transformers.TrainerState, *_: object, **__: object
    ) -> None:
        if state.global_step == WARMUP_STEPS:
            torch.cuda.synchronize()
            self.start = time.perf_counter()
        if state.global_step == options.steps:
            torch.cuda.synchronize()
            tokens = (options.steps - WARMUP_STEPS) * GLOBAL_BATCH * LENGTH
            rate = tokens / (time.perf_counter() - self.start)
            free, total = torch.cuda.mem_get_info()
            print(f"\nOwn figures: {rate:,.0f} tokens/s, {(total - free) / 2**30:.2f} GiB in use")


if options.cap_gib:
    free, total = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction((options.cap_gib * 2**30 - (total - free)) / total)
config = transformers.LlamaConfig(
    num_hidden_layers=16,
    hidden_size=2048,
    intermediate_size=8192,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=8192,
    tie_word_embeddings=True,
)
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config)
settings = {
    "per_device_train_batch_size": options.batch_size,
    "gradient_accumulation_steps": GLOBAL_BATCH // options.batch_size,
    "bf16": True,
    "tf32": True,
    "use_liger_kernel": options.liger,
    "torch_compile": options.liger,
}
if options.liger:  # in Liger 0.8.7 with torch 2.11, compiling its loss fails
    from liger_kernel.ops import fused_linear_cross_entropy as loss

    loss.fused_linear_cross_entropy_forward = torch.compiler.disable(
        loss.fused_linear_cross_entropy_forward
    )
if options.export:
    export = runpy.run_path(options.export)
    model, settings = export["prepare"](model), export["ARGUMENTS"]
rows = torch.randint(config.vocab_size, (options.steps * GLOBAL_BATCH, LENGTH))
arguments = transformers.TrainingArguments(
    output_dir="outputs/llama",
    max_steps=options.steps,
    save_strategy="no",
    disable_tqdm=True,
    **settings,
)
examples = [{"input_ids": row, "labels": row} for row in rows]
transformers.Trainer(model, arguments, train_dataset=examples, callbacks=[Stopwatch()]).train()
