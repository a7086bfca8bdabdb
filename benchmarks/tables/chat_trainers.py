"""Job L-lora under Unsloth, or under TRL's own options, in 22 GiB.

python -m benchmarks chat_trainers Unsloth|TRL

Each setting trains two epochs, and the second is timed. They need the packages unsloth and
xformers, or liger-kernel.
"""

import gc
import importlib
import sys
import tempfile
import time
from typing import Any

from benchmarks.rivals.peft_loop import TARGETS

_CAP_BYTES = 22 * 2**30
_UNPADDED = {"padding_free": True, "max_length": None}
_STEPS = {"Unsloth": 12, "TRL": 4}  # of an epoch
_SETTINGS: dict[str, list[dict[str, Any]]] = {
    "Unsloth": [
        {"batch_size": 16, "gradient_checkpointing": False, **_UNPADDED},
        {"batch_size": 64, "gradient_checkpointing": True, **_UNPADDED},
    ],
    "TRL": [
        {"batch_size": 8, "gradient_checkpointing": False, **_UNPADDED},
        {"batch_size": 16, "gradient_checkpointing": False, **_UNPADDED},
        {"batch_size": 16, "gradient_checkpointing": False, "use_liger_kernel": True, **_UNPADDED},
    ],
}


def _with_unsloth(model: Any, recomputes: bool) -> Any:
    from unsloth import FastLanguageModel

    from benchmarks.scripts import chats

    checkpointing = "unsloth" if recomputes else False
    with tempfile.TemporaryDirectory() as folder:  # it takes a model only from a folder
        model.save_pretrained(folder)
        chats.make_tokenizer().save_pretrained(folder)
        model, _ = FastLanguageModel.from_pretrained(
            folder, chats.LONGEST, load_in_4bit=False, use_gradient_checkpointing=checkpointing
        )
    return FastLanguageModel.get_peft_model(
        model, chats.RANK, TARGETS, use_gradient_checkpointing=checkpointing
    )


def measure(name: str, settings: dict[str, Any]) -> str:
    import torch
    import transformers

    from benchmarks.scripts import chats

    class Stopwatch(transformers.TrainerCallback):
        def on_epoch_end(self, *_: object, **__: object) -> None:
            if not chats.TINY:
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    model, ends = chats.make_model(torch.bfloat16), list[float]()
    if name == "Unsloth":
        model = _with_unsloth(model, settings["gradient_checkpointing"])
    examples = chats.make_examples(_STEPS[name])
    trainer = chats.make_trainer(
        model, examples, name == "TRL", num_train_epochs=2, disable_tqdm=True, **settings
    )
    trainer.add_callback(Stopwatch())
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        return "out of memory"
    return f"{sum(map(len, examples['input_ids'])) / (ends[1] - ends[0]):,.0f} tokens/s"


def main() -> None:
    if (name := sys.argv[1]) == "Unsloth":
        importlib.import_module("unsloth")  # it must come before transformers
    import torch

    if torch.cuda.is_available():
        free, total = torch.cuda.mem_get_info()
        torch.cuda.set_per_process_memory_fraction((_CAP_BYTES - (total - free)) / total)
    for settings in _SETTINGS[name]:
        print(f"| {name} | {settings} | {measure(name, settings)} |", flush=True)
        gc.collect()
        torch.cuda.empty_cache()
