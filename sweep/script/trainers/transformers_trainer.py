"""Reach transformers' Trainer, and TRL's trainers with it, through their own arguments."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from sweep.script import link
from sweep.script.patching import around
from sweep.script.trainers import running as trainers

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PAIRING_TRAINERS = ("KTOTrainer", "BCOTrainer")  # TRL's; their loss compares a batch's examples
_OWN_GLOBAL_BATCH: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def adapt(module: ModuleType) -> None:
    def make(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        trainer, arguments = bound.arguments["self"], bound.arguments.get("args")
        if arguments is None:  # these are the arguments that the Trainer would make
            arguments = bound.arguments["args"] = module.TrainingArguments(output_dir="tmp_trainer")
        if _is_spread_over_devices(bound.arguments.get("model"), arguments):
            arguments._n_gpu = 1  # as the Trainer is about to
        own = _global_batch(arguments)
        _change(arguments, _batch_holder(trainer, arguments, module.Trainer))
        keeps_logits = bound.arguments.get("compute_metrics") is not None
        if keeps_logits and link.spec().memory_cap and not arguments.eval_accumulation_steps:
            arguments.eval_accumulation_steps = 1  # they then wait on the host, not on the device
        original(*bound.args, **bound.kwargs)
        _OWN_GLOBAL_BATCH[trainer] = own

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = trainer.args
        evaluates = trainer.eval_dataset is not None
        trainers.running[:] = [
            trainers.Trainer(
                name="Trainer",
                batch_size=arguments.per_device_train_batch_size,
                accumulation=arguments.gradient_accumulation_steps,
                batch_held_by=_batch_holder(trainer, arguments, module.Trainer),
                own_global_batch=_OWN_GLOBAL_BATCH.get(trainer),
                split_matters=functools.partial(_split_matters, trainer),
                computes_in=_HALF_TYPES.get(trainer.accelerator.mixed_precision),
                evaluate=functools.partial(_evaluate, trainer) if evaluates else None,
            )
        ]
        try:
            return original(trainer, *args, **kwargs)
        finally:
            trainers.running.clear()

    around(module.Trainer, "__init__", make)
    around(module.Trainer, "train", train)


def _batch_holder(trainer: Any, arguments: Any, base: type) -> str | None:
    kind: Any = type(trainer)
    if kind.get_train_dataloader is not base.get_train_dataloader:  # type: ignore[attr-defined]
        return f"{kind.__name__} makes its batches in a way of its own"
    if arguments.deepspeed:
        return "DeepSpeed's config has batch sizes of its own"
    if arguments.n_gpu > 1:
        return "the Trainer spreads each batch over all visible GPUs; set CUDA_VISIBLE_DEVICES"
    return None


def _is_spread_over_devices(model: Any, arguments: Any) -> bool:
    devices = set((getattr(model, "hf_device_map", None) or {}).values()) - {"cpu", "disk"}
    own = (arguments.device.index, str(arguments.device), arguments.device)
    return len(devices) > 1 or any(each not in own for each in devices)


def _global_batch(arguments: Any) -> int:
    micro_batches = arguments.gradient_accumulation_steps * arguments.world_size
    return int(arguments.train_batch_size * micro_batches)


def _split_matters(trainer: Any) -> str | None:
    if any(kind.__name__ in _PAIRING_TRAINERS for kind in type(trainer).__mro__):
        return f"the loss of {type(trainer).__name__} compares the examples of a micro-batch"
    drops_last, samples = trainer.args.dataloader_drop_last, _global_batch(trainer.args)
    return trainers.drops_other_examples(trainer.train_dataset, drops_last, samples)


def _change(arguments: Any, batch_holder: str | None) -> None:
    own = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
    ranks = arguments.world_size * max(1, arguments.n_gpu)
    batch = trainers.batch_for(*own, ranks, batch_holder)
    arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps = batch
    # A retry at a smaller size would keep the accumulation, and so shrink the global batch.
    if batch != own or link.order().kind != "train":
        arguments.auto_find_batch_size = False
    spec = link.spec()
    if not spec.leaves("precision"):
        compute = trainers.compute_type(arguments.device)
        arguments.bf16, arguments.fp16 = compute == "bf16", compute == "fp16"
        arguments.mixed_precision = "no" if compute == "fp32" else compute
    if link.order().kind != "train":
        arguments.report_to, arguments.push_to_hub = [], False


def _evaluate(trainer: Any) -> None:
    """Run the longest batch of each evaluation set, as `evaluate` would."""
    names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
    loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
    for name in names:
        loader = trainer.get_eval_dataloader(name)
        for batch in trainers.longest_batch(loader):
            trainer.prediction_step(trainer.model, batch, prediction_loss_only=loss_only)
