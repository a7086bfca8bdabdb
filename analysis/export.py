"""The recommended settings as Python files for other trainers, each naming what it leaves out."""

from typing import Any

from sweep.records import Record

_HF_OPTIMIZERS = {"torch.optim.AdamW": "adamw_torch", "torchao.optim.AdamW8bit": "adamw_torch_8bit"}
_CAVEAT = "The promised throughput and memory do not hold without them."


def _beyond_any_trainer(config: dict[str, Any]) -> list[str]:
    found = {
        "fused_loss=true": config["fused_loss"],
        f"attention={config['attention']}": config["attention"] != "auto",
        "allocator=expandable (set PYTORCH_ALLOC_CONF=expandable_segments:True)": (
            config["allocator"] != "default"
        ),
        "precision=fp8": config["precision"]["fp8_width"],
        f"token_budget={config['token_budget']}": config["token_budget"],
        "data.batching=pack": config["data"]["batching"] == "pack",
    }
    return [name for name, applies in found.items() if applies]


def _compute(record: Record) -> str:
    compute = record.config["precision"]["compute"]
    return str(record.precision if compute == "auto" else compute)


def training_arguments(record: Record) -> tuple[dict[str, Any], list[str]]:
    config, lost = record.config, _beyond_any_trainer(record.config)
    optimizer, schedule, compiled = config["optimizer"], config["scheduler"], config["compile"]
    on_gpu = record.environment.get("device_type") == "cuda"
    arguments = {
        "per_device_train_batch_size": config["batch_size"],
        "gradient_accumulation_steps": config["batch_size"] and config["accumulation"],
        "bf16": _compute(record) == "bf16",
        "fp16": _compute(record) == "fp16",
        "tf32": (config["precision"]["tf32"] is not False)
        if on_gpu and _compute(record) != "fp16"
        else None,
        "use_cpu": not on_gpu,
        "max_grad_norm": config["grad_clip"] or 0.0,
        "learning_rate": optimizer.get("lr"),
        "weight_decay": optimizer.get("weight_decay"),
        "lr_scheduler_type": {"constant": "constant_with_warmup"}.get(
            schedule["kind"], schedule["kind"]
        ),
        "warmup_steps": schedule["warmup_steps"],
        "gradient_checkpointing": bool(config["activation_checkpointing"]),
        "dataloader_num_workers": config["data"]["workers"],
        "seed": config["seed"],
    }
    if name := _HF_OPTIMIZERS.get(optimizer["_target_"]):
        first, second = optimizer.get("betas") or (None, None)
        arguments |= {"optim": name + "_fused" * bool(optimizer.get("fused"))}
        arguments |= {
            "adam_beta1": first,
            "adam_beta2": second,
            "adam_epsilon": optimizer.get("eps"),
        }
    else:
        lost.append(f"optimizer={optimizer['preset']}")
    if compiled["scope"] == "model" and compiled["mode"] in (
        "default",
        "max-autotune-no-cudagraphs",
    ):
        arguments |= {"torch_compile": True, "torch_compile_mode": compiled["mode"]}
        lost += ["compile.options"] * bool(compiled.get("options"))
    elif compiled["scope"]:
        lost.append(f"compile={compiled['preset']}")
    if 0 < config["activation_checkpointing"] < 1:
        lost.append(f"activation_checkpointing={config['activation_checkpointing']} (all layers)")
    lost += ["precision=bf16-true"] * (config["precision"]["weights"] == "bf16")
    lost += ["scheduler.start and scheduler.floor"] * bool(schedule["start"] or schedule["floor"])
    if (parallel := config["parallel"])["kind"] != "none":
        lost.append(f"parallel={parallel['kind']} (launch {parallel['world_size']} processes)")
    return {name: value for name, value in arguments.items() if value is not None}, lost


def lightning_arguments(record: Record) -> tuple[dict[str, Any], list[str]]:
    config, lost = record.config, _beyond_any_trainer(record.config)
    precisions = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
    true_half = config["precision"]["weights"] == "bf16"
    arguments = {
        "accelerator": record.environment.get("device_type"),
        "devices": config["parallel"]["world_size"],
        "strategy": {"none": "auto"}.get(kind := config["parallel"]["kind"], kind),
        "precision": "bf16-true" if true_half else precisions[_compute(record)],
        "accumulate_grad_batches": config["batch_size"] and config["accumulation"],
        "gradient_clip_val": config["grad_clip"],
    }
    lost += [f"compile={config['compile']['preset']}"] * bool(config["compile"]["scope"])
    lost += ["activation_checkpointing"] * bool(config["activation_checkpointing"])
    if arguments["accelerator"] == "cuda" and config["precision"]["tf32"] is not False:
        lost.append("TF32 (call torch.set_float32_matmul_precision('high'))")
    lost.append("the optimizer and its schedule (build them in configure_optimizers)")
    return {name: value for name, value in arguments.items() if value is not None}, lost


def _comments(lost: list[str]) -> str:
    if not lost:
        return "# Every setting is carried over.\n"
    names = "".join(f"#   {' '.join(name.split())}\n" for name in lost)
    return f"# Not carried over:\n{names}# {_CAVEAT}\n"


def _assignment(arguments: dict[str, Any]) -> str:
    return "ARGUMENTS = {\n" + "".join(f"    {k!r}: {v!r},\n" for k, v in arguments.items()) + "}\n"


_LOOP = '''\
from pathlib import Path

import sweep


def train(model, loss_of, make_batches, steps):
    """`make_batches(batch_size)` gives an endless iterator of micro-batches on the device."""
    setup = sweep.apply(Path(__file__).with_name("settings.yaml"), model)
    batches = make_batches(setup.batch_size)
    for _ in range(steps):
        for _ in range(setup.accumulation):
            with setup.forward():
                loss = loss_of(model, next(batches))
            setup.backward(loss / setup.accumulation)
        setup.update()
    return loss.item()
'''


def exports(record: Record) -> dict[str, str]:
    """Each file's name and text."""
    config = record.config
    (hf, hf_lost), (trainer, trainer_lost) = training_arguments(record), lightning_arguments(record)
    loop_lost = [name for name in _beyond_any_trainer(config) if name.startswith(("token", "data"))]
    loop_lost += [f"parallel={config['parallel']['kind']}"] * (config["parallel"]["kind"] != "none")
    return {
        "plain_loop.py": _comments(loop_lost) + _LOOP,
        "training_arguments.py": _comments(hf_lost)
        + "# Use: transformers.TrainingArguments(output_dir=..., **ARGUMENTS)\n"
        + _assignment(hf),
        "lightning_trainer.py": _comments(trainer_lost)
        + "# Use: lightning.Trainer(**ARGUMENTS), with a DataLoader of BATCH_SIZE\n"
        + f"BATCH_SIZE = {config['batch_size']!r}\n"
        + _assignment(trainer),
    }
