"""The recommended settings as Python files for other trainers, each naming what it leaves out."""

from typing import Any

from sweep.base.text import printable
from sweep.catalog.declaration import Trainer
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import spec_of
from sweep.records.record import Record

FILES = ("plain_loop.py", "training_arguments.py", "lightning_trainer.py", "settings.yaml")
_HF_ADAM_KEYS = {"preset", "_target_", "lr", "weight_decay", "betas", "eps", "fused"}
_HF_OPTIMIZERS = {"torch.optim.AdamW": "adamw_torch", "torchao.optim.AdamW8bit": "adamw_torch_8bit"}
_EVERY_GPU = "# Each visible GPU adds to the Trainer's batch, so set CUDA_VISIBLE_DEVICES.\n"
_CAVEAT = "The promised throughput and memory do not hold without them."


def _batching(config: dict[str, Any]) -> list[str]:
    """Ways to fill a batch that no trainer has."""
    lost = [f"token_budget={config['token_budget']}"] if config["token_budget"] else []
    if config["data"]["batching"] == "pack":
        lost.append("data.batching=pack")
    return lost


def _speed_settings(record: Record, trainer: Trainer) -> tuple[dict[str, Any], list[str]]:
    """The trainer's arguments for the declared settings, and what they cannot express."""
    spec = spec_of(record)
    arguments: dict[str, Any] = {}
    lost: list[str] = []
    for key, setting in SETTINGS.items():
        if setting.stage:
            exported = setting.exported(spec.speed[key], trainer)
            arguments.update(exported.arguments)
            lost.extend(exported.lost)
    if spec.precision.fp8_width:
        lost.append("precision=fp8")
    return arguments, lost + _batching(record.config)


def _compute(record: Record) -> str:
    compute = record.config["precision"]["compute"]
    if compute != "auto":
        return str(compute)
    # The record names what `auto` chose, except under a preset of another name.
    known = record.precision in ("fp32", "bf16", "fp16")
    return str(record.precision) if known else "bf16" if record.on_gpu else "fp32"


def _workers(config: dict[str, Any]) -> list[str]:
    count = config["data"]["workers"]
    return [f"data.workers={count} (pass num_workers to your DataLoader)"] * bool(count)


def _groups(record: Record, remedy: str) -> list[str]:
    has_groups = bool(record.facts and record.facts.has_param_groups)
    return [f"Workload.param_groups ({remedy})"] * has_groups


def training_arguments(record: Record) -> tuple[dict[str, Any], list[str]]:
    config, (speed, lost) = record.config, _speed_settings(record, "transformers")
    optimizer, schedule = config["optimizer"], config["scheduler"]
    arguments = {
        "per_device_train_batch_size": config["batch_size"],
        "gradient_accumulation_steps": config["batch_size"] and config["accumulation"],
        "bf16": _compute(record) == "bf16",
        "fp16": _compute(record) == "fp16",
        "tf32": (config["precision"]["tf32"] is not False)
        if record.on_gpu and _compute(record) != "fp16"
        else None,
        "use_cpu": not record.on_gpu,
        "max_grad_norm": config["grad_clip"] or 0.0,
        "lr_scheduler_type": {"constant": "constant_with_warmup"}.get(
            schedule["kind"], schedule["kind"]
        ),
        "warmup_steps": schedule["warmup_steps"],
        **speed,
        "dataloader_num_workers": config["data"]["workers"],
        "seed": config["seed"],
    }
    if name := _HF_OPTIMIZERS.get(optimizer["_target_"]):
        first, second = optimizer.get("betas") or (None, None)
        arguments |= {"optim": name + "_fused" * bool(optimizer.get("fused"))}
        # Another optimizer's learning rate would be wrong for the Trainer's own AdamW.
        arguments |= {
            "learning_rate": optimizer.get("lr"),
            "weight_decay": optimizer.get("weight_decay"),
            "adam_beta1": first,
            "adam_beta2": second,
            "adam_epsilon": optimizer.get("eps"),
        }
        lost += [f"optimizer.{key}" for key in optimizer if key not in _HF_ADAM_KEYS]
    else:
        lost.append(f"optimizer={optimizer['preset']}")
    lost += _groups(record, "give the Trainer an optimizer")
    lost += ["precision=bf16-true"] * (config["precision"]["weights"] == "bf16")
    lost += ["scheduler.start and scheduler.floor"] * bool(schedule["start"] or schedule["floor"])
    if (parallel := config["parallel"])["kind"] != "none":
        lost.append(f"parallel={parallel['kind']} (launch {parallel['world_size']} processes)")
    return {name: value for name, value in arguments.items() if value is not None}, lost


def lightning_arguments(record: Record) -> tuple[dict[str, Any], list[str]]:
    config, (speed, lost) = record.config, _speed_settings(record, "lightning")
    precisions = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
    true_half = config["precision"]["weights"] == "bf16"
    precision = "bf16-true" if true_half else precisions[_compute(record)]
    arguments = {
        "accelerator": record.environment.get("device_type"),
        "devices": config["parallel"]["world_size"],
        "strategy": {"none": "auto"}.get(kind := config["parallel"]["kind"], kind),
        "precision": precision,
        "accumulate_grad_batches": config["batch_size"] and config["accumulation"],
        "gradient_clip_val": config["grad_clip"],
        **speed,
    }
    if config["parallel"].get("find_unused_parameters"):
        arguments["strategy"] = "ddp_find_unused_parameters_true"
    if config["grad_clip"] and kind == "fsdp":
        del arguments["gradient_clip_val"]
        lost.append("grad_clip (Lightning cannot clip by norm under FSDP)")
    elif config["grad_clip"] and config["optimizer"].get("fused") and "mixed" in precision:
        lost.append("optimizer.fused (in mixed precision, Lightning clips only unfused optimizers)")
    lost += _workers(config)
    if arguments["accelerator"] == "cuda" and config["precision"]["tf32"] is not False:
        lost.append("TF32 (call torch.set_float32_matmul_precision('high'))")
    lost.append("the optimizer and its schedule (build them in configure_optimizers)")
    return {name: value for name, value in arguments.items() if value is not None}, lost


def _comments(lost: list[str]) -> str:
    if not lost:
        return "# Every setting is carried over.\n"
    names = "".join(f"#   {' '.join(printable(name).split())}\n" for name in lost)
    return f"# Not carried over:\n{names}# {_CAVEAT}\n"


def _batch(config: dict[str, Any]) -> str:
    if not config["batch_size"]:
        return ""
    devices = config["parallel"]["world_size"]
    return (
        f"# Global batch: {config['global_batch_size']} = {config['batch_size']} samples x "
        f"{config['accumulation']} accumulated x {devices} device{'s' * (devices > 1)}.\n"
    )


def _assignment(arguments: dict[str, Any]) -> str:
    return "ARGUMENTS = {\n" + "".join(f"    {k!r}: {v!r},\n" for k, v in arguments.items()) + "}\n"


_LOOP = '''\
from pathlib import Path

import sweep


def train(model, loss_of, make_batches, steps):
    """`make_batches({size})` gives an endless iterator of micro-batches on the device."""
    setup = sweep.apply(Path(__file__).with_name("settings.yaml"), model)
    batches = make_batches(setup.{size})
    accumulation = {accumulation}
    for _ in range(steps):
        for _ in range(accumulation):
            with setup.forward():
                loss = loss_of(model, next(batches))
            setup.backward(loss / accumulation)
        setup.update()
    return loss.item()
'''


def _plain_loop(record: Record) -> str:
    config, accumulation = record.config, "setup.accumulation"
    lost = _batching(config)
    if config["accumulation"] is None:  # a token budget fills a step with however many it takes
        accumulation = str(round(record.per_step("micro_batches") or 1))
        lost.append(f"global_batch_size={config['global_batch_size']} (only met on average)")
    remedies = {"ddp": "this loop drives one device", "fsdp": "sweep.apply refuses it"}
    if (kind := config["parallel"]["kind"]) in remedies:
        lost.append(f"parallel={kind} ({remedies[kind]}; use `sweep train`)")
    lost += _groups(record, "pass them to sweep.apply as param_groups")
    size = "batch_size" if config["batch_size"] else "token_budget"
    loop = _LOOP.format(size=size, accumulation=accumulation)
    return _comments(lost + _workers(config)) + _batch(config) + loop


def exports(record: Record) -> dict[str, str]:
    """Each file's name and text. A script needs none, because `sweep train` runs it."""
    config = record.config
    if "script" in config:
        return {}
    (hf, hf_lost), (trainer, trainer_lost) = training_arguments(record), lightning_arguments(record)
    return {
        "plain_loop.py": _plain_loop(record),
        "training_arguments.py": _comments(hf_lost)
        + _batch(config)
        + _EVERY_GPU * (not hf["use_cpu"])
        + "# Use: transformers.TrainingArguments(output_dir=..., **ARGUMENTS)\n"
        + _assignment(hf),
        "lightning_trainer.py": _comments(trainer_lost)
        + _batch(config)
        + "# Use: lightning.Trainer(**ARGUMENTS), with a DataLoader of BATCH_SIZE\n"
        + f"BATCH_SIZE = {config['batch_size']!r}\n"
        + _assignment(trainer),
    }
