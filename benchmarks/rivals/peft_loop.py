"""Jobs F and G without stepsweep: a compiled peft loop, or Unsloth. Each needs its own process."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import yaml

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
_RANK, _GLOBAL_BATCH, _LENGTH, _WARMUP_STEPS = 16, 8, 2048, 3


def save_random_model(preset: str, folder: str) -> None:
    """Unsloth and bitsandbytes take a model only from a folder, and Unsloth needs a tokenizer."""
    import tokenizers
    import torch
    import transformers

    shape = yaml.safe_load((Path(__file__).parents[2] / f"conf/model/{preset}.yaml").read_text())[
        "config"
    ]
    config = transformers.AutoConfig.for_model(**shape, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    words = tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "?": 3}, "?")
    specials = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "?"}
    backend = tokenizers.Tokenizer(words)
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **specials).save_pretrained(
        folder
    )


def _with_unsloth(folder: str, in_4_bits: bool) -> Any:
    from unsloth import FastLanguageModel

    model, _ = FastLanguageModel.from_pretrained(folder, _LENGTH, load_in_4bit=in_4_bits)
    checkpointing = "unsloth" if in_4_bits else False
    return FastLanguageModel.get_peft_model(
        model, _RANK, TARGETS, use_gradient_checkpointing=checkpointing
    )


def _with_peft(folder: str, in_4_bits: bool) -> Any:
    """Compiled layers, and Liger's loss."""
    import peft
    import torch
    import transformers
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    apply_liger_kernel_to_llama(rope=False, rms_norm=False, swiglu=False)
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    options = {"quantization_config": packing} if in_4_bits else {}
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cuda", **options)
    if in_4_bits:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=_RANK, target_modules=TARGETS))
    for layer in base.model.layers:
        layer.forward = torch.compile(layer.forward)
    return model


def measure(trainer: str, folder: str, in_4_bits: bool, size: int, steps: int) -> dict[str, float]:
    if trainer == "Unsloth":
        import unsloth  # noqa: F401 (it must come before transformers)
    import torch

    model = (_with_unsloth if trainer == "Unsloth" else _with_peft)(folder, in_4_bits).train()
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=3e-4, fused=True)
    ids = torch.randint(4, model.config.vocab_size, (size, _LENGTH), device="cuda")
    for step in range(_WARMUP_STEPS + steps):
        if step == _WARMUP_STEPS:
            torch.cuda.synchronize()
            start = time.perf_counter()
        for _ in range(_GLOBAL_BATCH // size):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(input_ids=ids, labels=ids).loss
            (loss * size / _GLOBAL_BATCH).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
    torch.cuda.synchronize()
    rate = steps * _GLOBAL_BATCH * _LENGTH / (time.perf_counter() - start)
    return {"tokens_per_second": rate, "reserved_gib": torch.cuda.max_memory_reserved() / 2**30}


if __name__ == "__main__":
    print(json.dumps(measure(*json.loads(sys.argv[1]))))
