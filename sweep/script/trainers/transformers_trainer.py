"""Reach transformers' Trainer, and TRL's trainers with it, through their own arguments."""

import functools
import inspect
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.script import link
from sweep.script import trainer as trainers
from sweep.script.finding import weights_of
from sweep.script.patching import around
from sweep.script.trainers.again import for_each_order
from sweep.script.waits.trainer_check import check_losses_on_the_device

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_PAIRING_TRAINERS = ("KTOTrainer", "BCOTrainer")  # TRL's; their loss compares a batch's examples


def adapt(module: ModuleType) -> None:
    def make(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        arguments = bound.arguments.get("args")
        if arguments is None:  # these are the arguments that the Trainer would make
            arguments = bound.arguments["args"] = module.TrainingArguments(output_dir="tmp_trainer")
        _change(arguments)
        keeps_logits = bound.arguments.get("compute_metrics") is not None
        if keeps_logits and link.spec().memory_cap and not arguments.eval_accumulation_steps:
            arguments.eval_accumulation_steps = 1  # they then wait on the host, not on the device
        original(*bound.args, **bound.kwargs)
        _check_precision(args[0])

    def train(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        def once() -> Any:
            with Undo() as undo:
                undo.callback(trainers.running.clear)
                trainers.running[:] = [_resized(trainer, module.Trainer, undo)]
                if link.given("data.non_blocking"):
                    check_losses_on_the_device(trainer, undo)
                return original(trainer, *args, **kwargs)

        owners = functools.partial(_changed_by_training, trainer)
        return for_each_order(once, owners, trainer.accelerator.free_memory)

    around(module.Trainer, "__init__", make)
    around(module.Trainer, "train", train)


def _changed_by_training(trainer: Any) -> list[Any]:
    if trainer.model_init:  # it makes a new model and optimizer itself, and drops the old ones
        return [trainer.control]
    groups = trainer.optimizer.param_groups if trainer.optimizer else ()
    own = trainer, trainer.callback_handler, trainer.control, trainer.lr_scheduler
    return [*own, *groups, *trainer.model.modules()]


def _batch_holder(arguments: Any) -> str | None:
    if arguments.deepspeed:
        return "DeepSpeed's config has batch sizes of its own"
    if arguments.n_gpu > 1:
        return "the Trainer spreads each batch over all visible GPUs; set CUDA_VISIBLE_DEVICES"
    return None


def _global_batch(arguments: Any) -> int:
    micro_batches = arguments.gradient_accumulation_steps * arguments.world_size
    return int(arguments.train_batch_size * micro_batches)


def _split_matters(trainer: Any) -> str | None:
    if any(kind.__name__ in _PAIRING_TRAINERS for kind in type(trainer).__mro__):
        return f"the loss of {type(trainer).__name__} compares the examples of a micro-batch"
    drops_last, samples = trainer.args.dataloader_drop_last, _global_batch(trainer.args)
    return trainers.drops_other_examples(trainer.train_dataset, drops_last, samples)


def _kind_of(trainer: Any) -> object:
    """Its weights, and the code that makes its loss. A subclass may hold losses as modules."""
    held = [value for name, value in vars(trainer).items() if name != "model_wrapped"]
    held += [each for value in held if type(value) is dict for each in value.values()]
    modules = [type(each) for each in held if isinstance(each, torch.nn.Module)]
    function = getattr(trainer.compute_loss_func, "func", trainer.compute_loss_func)  # of a partial
    code = getattr(function, "__code__", None)
    place = (code.co_filename, code.co_firstlineno) if code else type(function)
    return type(trainer), modules, place, weights_of(trainer.model)


def _resized(trainer: Any, base: Any, undo: Undo) -> trainers.Trainer:
    """Only while it trains, so that all which the script works out beforehand stays as it is."""
    arguments, holder = trainer.args, _batch_holder(trainer.args)
    own = arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps
    own_global_batch, ranks = (
        _global_batch(arguments),
        arguments.world_size * max(1, arguments.n_gpu),
    )
    size, count = trainers.batch_for(*own, ranks, holder, _kind_of(trainer))
    if (size, count) != own:
        _keep_checkpoints_at_own_size(trainer, arguments.train_batch_size, undo)
        undo.set(arguments, per_device_train_batch_size=size, gradient_accumulation_steps=count)
        # A retry at a smaller size would keep the accumulation, and so shrink the global batch.
        undo.set(arguments, auto_find_batch_size=False)
        undo.set(trainer, _train_batch_size=arguments.train_batch_size)
        if trainer.accelerator.gradient_accumulation_steps > 1:  # in transformers 4, it divides
            undo.set(trainer.accelerator, gradient_accumulation_steps=count)
    return trainers.Trainer(
        name="Trainer",
        batch_size=size,
        accumulation=count,
        batch_held_by=holder,
        is_resized=(size, count) != own,
        has_own_loader=type(trainer).get_train_dataloader is not base.get_train_dataloader,
        own_global_batch=own_global_batch,
        split_matters=functools.partial(_split_matters, trainer),
        planned_steps=lambda: trainer.state.max_steps,
        computes_in=_HALF_TYPES.get(trainer.accelerator.mixed_precision),
        evaluate=None if trainer.eval_dataset is None else functools.partial(_evaluate, trainer),
    )


def _keep_checkpoints_at_own_size(trainer: Any, own_size: int, undo: Undo) -> None:
    """transformers 4 resumes with a checkpoint's batch size, and the arguments' accumulation."""

    def save(original: Callable[..., None], state: Any, *args: Any, **kwargs: Any) -> None:
        with Undo() as meanwhile:
            meanwhile.set(state, train_batch_size=own_size)
            original(state, *args, **kwargs)

    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        state = original(*args, **kwargs)
        state.train_batch_size = trainer.args.train_batch_size
        return state

    undo.callback(around(type(trainer.state), "save_to_json", save))
    undo.callback(around(type(trainer.state), "load_from_json", load))


def _change(arguments: Any) -> None:
    spec = link.spec()
    if not spec.leaves("precision"):
        compute = trainers.compute_type(arguments.device)
        arguments.bf16, arguments.fp16 = compute == "bf16", compute == "fp16"
        arguments.mixed_precision = "no" if compute == "fp32" else compute
        os.environ["ACCELERATE_MIXED_PRECISION"] = arguments.mixed_precision  # for transformers 4
    if link.order().kind != "train":
        arguments.report_to, arguments.push_to_hub = [], False
        arguments.auto_find_batch_size = False


def _check_precision(trainer: Any) -> None:
    """DeepSpeed's config, or an Accelerator that was made earlier, may have decided it."""
    used = trainer.accelerator.mixed_precision
    if not link.spec().leaves("precision") and used != trainer.args.mixed_precision:
        message = f"The script's Accelerator keeps mixed_precision={used}; change that there."
        link.give_up(Unsupported(message))


def _evaluate(trainer: Any) -> None:
    """Run the longest batch of each evaluation set, as `evaluate` would."""
    names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
    loss_only = trainer.compute_metrics is None or trainer.args.prediction_loss_only
    for name in names:
        loader = trainer.get_eval_dataloader(name)
        for batch in trainers.longest_batch(loader):
            trainer.prediction_step(trainer.model, batch, prediction_loss_only=loss_only)
