"""The recommended settings as Python files for other trainers, each naming what it leaves out."""

from dataclasses import dataclass, field
from typing import Any

from sweep.base.text import printable
from sweep.catalog.declaration import Trainer, label_of
from sweep.catalog.settings import SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.defaults import default_of
from sweep.records.record import Record

from .render import fill

FILES = ("plain_loop.py", "training_arguments.py", "lightning_trainer.py", "settings.yaml")
_HF_ADAM_KEYS = {"preset", "_target_", "lr", "weight_decay", "betas", "eps", "fused"}
_HF_OPTIMIZERS = {"torch.optim.AdamW": "adamw_torch", "torchao.optim.AdamW8bit": "adamw_torch_8bit"}
_LIGHTNING_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}


@dataclass(kw_only=True)
class _Export:
    arguments: dict[str, Any] = field(default_factory=dict)  # None stands for no argument
    applied: list[str] = field(default_factory=list)  # the settings that need `sweep.apply`
    lost: list[str] = field(default_factory=list)


def _lost_everywhere(record: Record, spec: TrialSpec) -> list[str]:
    lost = []
    if spec.token_budget:
        lost.append(f"token_budget={spec.token_budget}")
    if spec.data.batching == "pack":
        lost.append("data.batching=pack")
    elif record.facts and record.facts.varied_shapes:
        multiple = spec.data.pad_multiple
        lost.append(f"data.pad_multiple={multiple} (pad each batch to a multiple of it)")
    if spec.speed["cuda_graph"]:
        lost.append("cuda_graph=true (only `sweep train` can record the step)")
    if record.facts and record.facts.own_optimizer:
        lost.append("Workload.optimizer (step your own in place of the one set here)")
    if spec.train.tokens:
        lost.append(f"train.tokens={spec.train.tokens} (STEPS is only the default)")
    if spec.train.epochs:
        lost.append(f"train.epochs={spec.train.epochs:g} (STEPS is only the default)")
    if getattr(spec.model, "quantize", None):
        lost.append("model.quantize=nf4 (load the model with a BitsAndBytesConfig)")
    if lora := getattr(spec.model, "lora", None):
        lost.append(f"model.lora (first wrap the model with peft.LoraConfig(**{lora!r}))")
    return lost


def _loader_settings(record: Record, spec: TrialSpec) -> list[str]:
    lost = []
    if spec.data.workers:
        lost.append(f"data.workers={spec.data.workers} (pass num_workers to your DataLoader)")
    if spec.data.workers and spec.data.prefetch != default_of("data.prefetch"):
        lost.append(f"data.prefetch={spec.data.prefetch} (pass prefetch_factor to your DataLoader)")
    if spec.data.pin_memory and record.on_gpu:
        lost.append("data.pin_memory=true (pass pin_memory to your DataLoader)")
    return lost


def _parameter_groups(record: Record, remedy: str) -> list[str]:
    has_groups = record.facts and record.facts.has_param_groups
    return [f"Workload.param_groups ({remedy})"] if has_groups else []


def _speed_settings(record: Record, spec: TrialSpec, trainer: Trainer) -> _Export:
    """By the trainer's arguments if those suffice, and else all of them by `sweep.apply`.

    They cannot be mixed, because a model that the trainer compiles cannot have the fused loss.
    """
    arguments: dict[str, Any] = {}
    beyond: list[str] = []
    chosen: list[str] = []
    for key, setting in SETTINGS.items():
        if setting.stage and not setting.is_default(spec.speed[key]):
            exported = setting.exported(spec.speed[key], trainer)
            arguments.update(exported.arguments)
            beyond += exported.lost
            chosen.append(f"{key}={label_of(spec.speed[key])}")
    if spec.precision.fp8_width or spec.precision.weights == "bf16":
        beyond.append(f"precision={spec.precision.preset}")
        chosen.append(beyond[-1])
    if getattr(spec.model, "lora", None):  # its frozen weights and its cheaper products
        beyond.append("the speed-ups for model.lora")
        chosen.append("model.lora")
    lost = _lost_everywhere(record, spec)
    if spec.parallel.kind == "fsdp":  # which sweep.apply refuses
        parts = (key for key in SETTINGS if key.startswith("parallel."))
        lost += [f"{key}=false" for key in parts if not spec.speed[key]]
        return _Export(arguments=arguments, lost=[*beyond, *lost])
    if spec.compile.wants_cuda_graphs and spec.accumulation != 1:
        lost.append("CUDA graphs with accumulation, which only the plain loop can do")
    return _Export(applied=chosen, lost=lost) if beyond else _Export(arguments=arguments, lost=lost)


def _compute(record: Record, spec: TrialSpec) -> str:
    if spec.precision.compute != "auto":
        return spec.precision.compute
    # The record names what `auto` chose, except under a preset of another name.
    if record.precision in ("fp32", "bf16", "fp16"):
        return record.precision
    return "bf16" if record.on_gpu else "fp32"


def _for_transformers(record: Record, spec: TrialSpec) -> _Export:
    export, compute = _speed_settings(record, spec, "transformers"), _compute(record, spec)
    schedule, parallel = spec.scheduler, spec.parallel
    export.arguments = {
        "per_device_train_batch_size": spec.batch_size,
        "gradient_accumulation_steps": spec.batch_size and spec.accumulation,
        "bf16": compute == "bf16",
        "fp16": compute == "fp16",
        "tf32": spec.precision.tf32 is not False if record.on_gpu and compute != "fp16" else None,
        "use_cpu": not record.on_gpu,
        "max_grad_norm": spec.grad_clip or 0.0,
        "lr_scheduler_type": schedule.kind.replace("constant", "constant_with_warmup"),
        "warmup_steps": schedule.warmup_steps,
        "gradient_checkpointing": False,  # TRL's trainers turn it on unless they are told
        **export.arguments,
        "dataloader_num_workers": spec.data.workers,
        "dataloader_prefetch_factor": spec.data.prefetch if spec.data.workers else None,
        "dataloader_pin_memory": None if spec.data.pin_memory else False,
        "seed": spec.seed,
    }
    optimizer = spec.optimizer
    # Another optimizer's learning rate would be wrong for the Trainer's own AdamW.
    if name := _HF_OPTIMIZERS.get(optimizer["_target_"]):
        first, second = optimizer.get("betas") or (None, None)
        export.arguments |= {
            "optim": f"{name}_fused" if optimizer.get("fused") else name,
            "learning_rate": optimizer.get("lr"),
            "weight_decay": optimizer.get("weight_decay"),
            "adam_beta1": first,
            "adam_beta2": second,
            "adam_epsilon": optimizer.get("eps"),
        }
        export.lost += [f"optimizer.{key}" for key in optimizer if key not in _HF_ADAM_KEYS]
    else:
        export.lost.append(f"optimizer={optimizer['preset']}")
    export.lost += _parameter_groups(record, "give the Trainer an optimizer")
    if schedule.start or schedule.floor:
        export.lost.append("scheduler.start and scheduler.floor")
    if parallel.kind != "none":
        wrap = ", and shard each repeated layer" if parallel.kind == "fsdp" else ""
        export.lost.append(
            f"parallel={parallel.kind} (launch {parallel.world_size} processes{wrap})"
        )
    return export


def _for_lightning(record: Record, spec: TrialSpec) -> _Export:
    export, parallel = _speed_settings(record, spec, "lightning"), spec.parallel
    precision = _LIGHTNING_PRECISIONS[_compute(record, spec)]
    if spec.precision.weights == "bf16":
        precision = "bf16-true"
    strategy = "auto" if parallel.kind == "none" else parallel.kind
    export.arguments = {
        "accelerator": record.environment.get("device_type"),
        "devices": parallel.world_size,
        "strategy": "ddp_find_unused_parameters_true"
        if parallel.find_unused_parameters
        else strategy,
        "precision": precision,
        "accumulate_grad_batches": spec.batch_size and spec.accumulation,
        "gradient_clip_val": None if parallel.kind == "fsdp" else spec.grad_clip,
        **export.arguments,
    }
    lost = export.lost
    if parallel.kind == "fsdp":
        lost.append("FSDP's wrapping (give FSDPStrategy your layer's class as auto_wrap_policy)")
        if spec.grad_clip:
            lost.append("grad_clip (Lightning cannot clip by norm under FSDP)")
    elif spec.grad_clip and spec.optimizer.get("fused") and "mixed" in precision:
        lost.append("optimizer.fused (in mixed precision, Lightning clips only unfused optimizers)")
    lost += _loader_settings(record, spec)
    if record.on_gpu and spec.precision.tf32 is not False and not export.applied:
        lost.append("TF32 (call torch.set_float32_matmul_precision('high'))")
    lost.append("the optimizer and its schedule (build them in configure_optimizers)")
    return export


def _for_plain_loop(record: Record, spec: TrialSpec) -> _Export:
    lost = _lost_everywhere(record, spec)
    if spec.accumulation is None:  # a token budget fills a step with however many it takes
        lost.append(f"global_batch_size={spec.global_batch_size} (only met on average)")
    remedies = {"ddp": "this loop drives one device", "fsdp": "sweep.apply refuses it"}
    if (kind := spec.parallel.kind) in remedies:
        lost.append(f"parallel={kind} ({remedies[kind]}; use `sweep train`)")
    lost += _parameter_groups(record, "pass them to sweep.apply as param_groups")
    return _Export(lost=lost + _loader_settings(record, spec))


def exports(record: Record) -> dict[str, str]:
    """Each file's name and text. A script needs none, because `sweep train` runs it."""
    spec = spec_of(record)
    if not job_of(spec).has_our_loop:
        return {}
    makers = zip(FILES, (_for_plain_loop, _for_transformers, _for_lightning), strict=False)
    files = {}
    for name, make in makers:
        export = make(record, spec)
        files[name] = fill(
            f"{name}.jinja",
            spec=spec,
            on_gpu=record.on_gpu,
            micro_batches=round(record.per_step("micro_batches") or 1),
            arguments={key: value for key, value in export.arguments.items() if value is not None},
            applied=list(map(_one_line, export.applied)),
            lost=list(map(_one_line, export.lost)),
        )
    return files


def _one_line(text: str) -> str:
    """A line break in a user's text would end the comment that it stands in."""
    return " ".join(printable(text).split())
