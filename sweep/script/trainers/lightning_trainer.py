"""Reach Lightning. It has no argument for the batch size, so its plain DataLoader is rebuilt."""

import copy
import functools
import inspect
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_unflatten
from torch.utils.data import DataLoader, IterableDataset

from sweep.script import link
from sweep.script import trainer as trainers
from sweep.script.finding import weights_of
from sweep.script.patching import around
from sweep.script.trainers.again import for_each_order
from sweep.script.trainers.lightning_progress import count_in, keep_checkpoints_at_own_size
from sweep.trial.state.user_code import users_code_has

_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_HALF_TYPES = {"bf16": torch.bfloat16, "16": torch.float16}
_OF_THE_BATCH = ("self", "batch_size", "shuffle", "sampler", "batch_sampler")
_SETS_THE_ACCUMULATION = re.compile(rb"\.accumulate_grad_batches\s*[-+*/]*=(?!=)")


def adapt(package: ModuleType) -> None:
    fitting: list[Any] = []

    def fit(original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
        fitting[:] = [trainer]
        try:
            return original(trainer, *args, **kwargs)
        finally:
            fitting.clear()
            trainers.running.clear()

    def request(original: Callable[..., Any], source: Any) -> Any:
        return _resized(original(source), fitting[0]) if fitting else original(source)

    around(package.Trainer, "__init__", _make)
    around(package.Trainer, "fit", fit)
    around(package.Trainer, "_run_stage", _run_stage)
    around(package.loops.fit_loop, "_request_dataloader", request)
    keep_checkpoints_at_own_size(package.loops.progress._BatchProgress)


def _run_stage(original: Callable[..., Any], trainer: Any) -> Any:
    if not trainer.training:
        return original(trainer)
    loop = trainer.fit_loop
    progress = copy.deepcopy(loop.state_dict())

    def once() -> Any:
        loop.setup_data()  # now, since its sanity check already calls the model
        return original(trainer)

    def reset() -> None:
        """As Lightning's own search for a batch size does."""
        loop.load_state_dict(copy.deepcopy(progress))
        loop.teardown()
        loop.restarting, loop._resuming_from_checkpoint, loop._combined_loader = False, False, None
        trainer.training, trainer.should_stop = True, False
        before = list(trainer.optimizers)
        trainer.strategy.setup_optimizers(trainer)
        for optimizer in (each for each in before if each not in trainer.optimizers):
            optimizer.state.clear()  # the module may still hold it

    return for_each_order(once, trainer.lightning_module.modules, reset)


def _make(original: Callable[..., None], trainer: Any, **arguments: Any) -> None:
    if link.given("precision") is not None:
        on_gpu = torch.cuda.is_available() and arguments.get("accelerator") != "cpu"
        arguments["precision"] = _PRECISIONS[
            trainers.compute_type(torch.device("cuda" if on_gpu else "cpu"))
        ]
    original(trainer, **arguments)


def _batch_holder(loader: Any, trainer: Any) -> str | None:
    if type(loader) is not DataLoader or loader.batch_size is None:
        return "Lightning trains from something other than one plain DataLoader with a batch size"
    if not trainer.lightning_module.automatic_optimization:
        return "the module steps its optimizers itself"
    kinds = {kind.__name__ for each in trainer.callbacks for kind in type(each).__mro__}
    if "GradientAccumulationScheduler" in kinds:
        return "a callback schedules the accumulation"
    if users_code_has(_SETS_THE_ACCUMULATION):
        return "the script assigns to accumulate_grad_batches, which is counted in batches"
    for name in ("limit_train_batches", "val_check_interval", "overfit_batches"):
        if isinstance(count := getattr(trainer, name), int) and count > 0:
            return f"{name}={count} is counted in batches"
    return None


def _split_matters(trainer: Any, loader: Any, samples_per_step: int) -> str | None:
    for schedule in trainer.lr_scheduler_configs:
        if schedule.interval == "step" and schedule.frequency > 1:
            return f"its scheduler's frequency={schedule.frequency} is counted in micro-batches"
    dataset, drops_last = getattr(loader, "dataset", None), getattr(loader, "drop_last", False)
    return trainers.drops_other_examples(dataset, drops_last, samples_per_step)


def _resized(loader: Any, trainer: Any) -> Any:
    holder = _batch_holder(loader, trainer)
    own = getattr(loader, "batch_size", None)
    size = own
    accumulation = vars(trainer).get("_stepsweep_accumulation", trainer.accumulate_grad_batches)
    own_global_batch = own and own * accumulation * trainer.world_size
    if own:
        ranks, module = trainer.world_size, trainer.lightning_module
        kind = type(module), weights_of(module)
        size, accumulation = trainers.batch_for(own, accumulation, ranks, holder, kind)
        if accumulation != trainer.accumulate_grad_batches:
            vars(trainer).setdefault("_stepsweep_accumulation", trainer.accumulate_grad_batches)
            trainer.accumulate_grad_batches = accumulation
        count_in(trainer.fit_loop.epoch_loop.batch_progress, size, own)
    evaluates = trainer.enable_validation
    trainers.running[:] = [
        trainers.Trainer(
            name="Lightning",
            batch_size=None if holder else size,
            accumulation=None if holder else accumulation,
            batch_held_by=holder,
            own_global_batch=own_global_batch,
            split_matters=functools.partial(
                _split_matters, trainer, loader, (size or 1) * accumulation * trainer.world_size
            ),
            planned_steps=lambda: trainer.estimated_stepping_batches,
            computes_in=_HALF_TYPES.get(trainer.precision.partition("-")[0]),
            evaluate=functools.partial(_evaluate, trainer) if evaluates else None,
        )
    ]
    if size == own:
        return loader
    names = inspect.signature(DataLoader).parameters.keys() - set(_OF_THE_BATCH)
    arguments = {name: getattr(loader, name) for name in names}
    if not isinstance(loader.dataset, IterableDataset):
        arguments["sampler"] = loader.sampler
    return DataLoader(batch_size=size, **arguments)


def _evaluate(trainer: Any) -> None:
    """Run `validation_step` on the longest batch of each loader, and let it log nothing."""
    module, loop = trainer.lightning_module, trainer.fit_loop.epoch_loop.val_loop
    given = loop._data_source.dataloader()
    loaders = _loaders_in(getattr(given, "flattened", given))  # a CombinedLoader has `flattened`
    is_combined = getattr(given, "_mode", "sequential") != "sequential"
    parameters = list(inspect.signature(module.validation_step).parameters)
    with (
        mock.patch.object(module, "log", lambda *_, **__: None),
        mock.patch.object(trainer.state, "stage", type(trainer.state.stage).VALIDATING),
        torch.no_grad(),
    ):
        module.on_validation_start()
        module.on_validation_epoch_start()
        batches = [batch for each in loaders for batch in trainers.longest_batch(each)]
        if is_combined:  # each step gets a batch of every loader
            batches = [tree_unflatten(batches, given._spec)]
        for number, batch in enumerate(batches):
            batch = trainer.precision_plugin.convert_input(batch)
            batch = module._on_before_batch_transfer(batch, dataloader_idx=number)
            batch = module._apply_batch_transfer_handler(batch, dataloader_idx=number)
            indices = [0, number] if len(batches) > 1 else [0]
            if parameters[0] == "dataloader_iter":
                batch, indices = iter([(batch, 0, number)]), []
            with trainer.precision_plugin.val_step_context():
                module.validation_step(batch, *indices[: len(parameters) - 1])


def _loaders_in(given: Any) -> list[Any]:
    given = list(given.values()) if isinstance(given, dict) else given
    return list(given) if isinstance(given, list | tuple) else [given]
