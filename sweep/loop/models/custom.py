"""The user's own workload, from a factory function."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from hydra.utils import instantiate
from torch.utils.data import IterableDataset, Subset, default_collate

from sweep.base.errors import BadInput, nearest
from sweep.catalog.groups import ImageData, SyntheticData
from sweep.catalog.models import CustomModel
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.collate import predicted_tokens
from sweep.loop.data.examples import Examples, split_off
from sweep.loop.data.files.reader import Vocabulary
from sweep.loop.data.images import ImageInput, image_examples
from sweep.loop.data.text import text_data
from sweep.loop.models.built import Built
from sweep.loop.models.workload import Workload
from sweep.records.defaults import built_in_config


def bind_factory(spec: TrialSpec, named: CustomModel) -> functools.partial[Any]:
    """The factory with its arguments. One that takes `seq_len` gets the config's."""
    factory = _find(named.factory)
    signature, arguments = inspect.signature(factory), dict(named.args)
    if spec.seq_len and "seq_len" in signature.parameters:
        arguments.setdefault("seq_len", spec.seq_len)
        if arguments["seq_len"] != spec.seq_len:
            raise BadInput("seq_len and model.args.seq_len differ; give only one of them.")
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise BadInput(
            f"model.args does not fit {named.factory}{signature}: {error}. "
            "Give each argument as model.args.NAME=VALUE."
        ) from None
    return functools.partial(factory, **arguments)


@functools.cache
def _find(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if not source:  # as Hydra names a `_target_`
        source, name = _split_target(reference)
    module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import(source)
    try:
        factory: Any = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        names = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        advice = nearest(name, names) if names else "Define it there."
        raise BadInput(f"model.factory: {source} has no {name}. {advice}") from None
    if not callable(factory):
        raise BadInput(f"model.factory: {name} must be a function that returns a Workload.")
    return factory  # type: ignore[no-any-return, unused-ignore]


def _split_target(reference: str) -> tuple[str, str]:
    """The module, and the rest. The rest may be a class and its method."""
    parts = reference.split(".")
    module, length = _import(parts[0]), 1
    while length < len(parts) - 1 and hasattr(module, "__path__"):
        if importlib.util.find_spec(name := ".".join(parts[: length + 1])) is None:
            break
        module, length = _import(name), length + 1
    return ".".join(parts[:length]), ".".join(parts[length:])


def _import(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the user's module is there, and one of its own imports failed
        raise BadInput(f"model.factory: {error}; for a file, write FILE.py:NAME.") from None


def _import_file(path: Path) -> Any:
    sys.path.insert(0, str(path.resolve().parent))
    name = path.stem if path.stem not in sys.modules else f"_workload_{path.stem}"
    found = importlib.util.spec_from_file_location(name, path.resolve())
    assert found is not None
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    # Run the source itself, since cached bytecode misses an edit made within the same second.
    exec(compile(path.read_bytes(), str(path.resolve()), "exec"), vars(module))
    return module


def _user_files(already_loaded: set[str]) -> tuple[str, ...]:
    """The files of the modules imported since `already_loaded`, without libraries or our own."""
    libraries = (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        str(Path(__file__).parents[2]) + "/",
    )
    files = []
    for name, module in list(sys.modules.items()):
        if name in already_loaded:
            continue
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and not file.startswith(libraries) and "-packages/" not in file:
            files.append(file)
    return tuple(files)


def build(spec: TrialSpec, named: CustomModel, device: torch.device, hold_out: bool) -> Built:
    already_loaded = set(sys.modules)
    factory = bind_factory(spec, named)
    if ":" not in named.factory:  # as in Hydra, an argument may have a `_target_` of its own
        factory = functools.partial(factory, **instantiate(named.args, _convert_="all"))
    workload = factory()
    if not isinstance(workload, Workload):
        raise BadInput(
            f"model.factory={named.factory} must return a sweep.Workload, "
            f"not {type(workload).__name__}."
        )
    if workload.optimizer and spec.optimizer != built_in_config()["optimizer"]:
        raise BadInput("The Workload has its own optimizer; leave `optimizer` and its parts out.")
    files = _user_files(already_loaded)
    if workload.batch is None and workload.dataset is None:
        return _on_our_data(spec, workload, files, hold_out)
    data = spec.data
    if not isinstance(data, SyntheticData) or data.min_len or data.batching == "pack":
        raise BadInput(
            "The workload brings its own batches, so data, data.min_len and data.batching cannot "
            "apply. Leave them out, or leave `batch` and `dataset` out of the Workload."
        )
    warnings = {}
    if isinstance(workload.dataset, IterableDataset) and data.workers > 1:
        warnings["repeated_stream"] = (
            "Each loader worker reads the whole IterableDataset, and so repeats its examples, "
            "unless it splits itself by torch.utils.data.get_worker_info()."
        )
    seq_len = factory.keywords.get("seq_len")
    if spec.seq_len and seq_len is None:
        warnings["unused_setting"] = (
            f"seq_len={spec.seq_len} has no effect, because the factory has no seq_len argument."
        )
    examples, held_out = _own_examples(spec, workload, hold_out)
    return Built(
        workload=workload,
        examples=examples,
        held_out=held_out,
        seq_len=seq_len if isinstance(seq_len, int) else None,
        files=files,
        warnings=warnings,
    )


def _own_examples(
    spec: TrialSpec, workload: Workload, hold_out: bool
) -> tuple[Examples | None, Examples | None]:
    collate = workload.collate or default_collate
    measure = workload.lengths if callable(workload.lengths) else None

    def examples_of(dataset: Any, lengths: Any) -> Examples:
        if measure is not None and lengths is None:
            lengths = [measure(dataset[index]) for index in range(len(dataset))]
        if lengths is not None:
            lengths = np.asarray(lengths, dtype=np.int64)
            if lengths.shape != (len(dataset),) or lengths.min() < 1:
                raise BadInput(
                    f"Workload.lengths needs a length of at least 1 for each of the dataset's "
                    f"{len(dataset):,} examples."
                )
        return Examples(dataset=dataset, collate=collate, lengths=lengths)

    held_out = None if workload.eval_dataset is None else examples_of(workload.eval_dataset, None)
    if workload.dataset is None or isinstance(workload.dataset, IterableDataset):
        return None, held_out
    examples = examples_of(workload.dataset, None if measure else workload.lengths)
    if not hold_out or held_out is not None:
        return examples, held_out
    parts = split_off(len(workload.dataset), spec)
    if len(parts) == 1:
        return examples, None

    def subset(indices: np.ndarray) -> Examples:
        lengths = None if examples.lengths is None else examples.lengths[indices]
        return examples_of(Subset(workload.dataset, indices.tolist()), lengths)

    return subset(parts[0]), subset(parts[1])


def _on_our_data(
    spec: TrialSpec, workload: Workload, files: tuple[str, ...], hold_out: bool
) -> Built:
    if isinstance(spec.data, SyntheticData):
        raise BadInput(
            "The Workload has neither `batch` nor `dataset`; give it one, "
            "or use data=file, data=tokens or data=images."
        )
    if isinstance(spec.data, ImageData):
        examples, held_out = image_examples(spec, ImageInput(), hold_out)
        if workload.collate:
            raise BadInput("data=images makes its own batches; leave Workload.collate out.")
        return Built(workload=workload, examples=examples, held_out=held_out, files=files)
    data = text_data(spec, "causal-lm", Vocabulary(), hold_out, collate=workload.collate)
    if workload.weight is None and workload.collate is None:
        workload = dataclasses.replace(workload, weight=predicted_tokens)
    return Built(
        workload=workload,
        examples=data.examples,
        held_out=data.held_out,
        seq_len=data.seq_len,
        files=files + data.files,
        warnings=data.warnings,
    )
