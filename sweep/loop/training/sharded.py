"""Model and optimizer state through torch's distributed checkpoints, kept to plain tensors."""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import state_dict as states

from sweep.loop.assembly import Assembly

_METADATA_CLASSES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",  # and no BytesStorageMetadata, whose items torch would unpickle
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size", *(name for name, value in vars(torch).items() if type(value) is torch.dtype)},
    "pathlib": {"PosixPath"},
    "pathlib._local": {"PosixPath"},
}


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is not checkpoint metadata")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """torch reads a checkpoint's index with plain pickle, which would run whatever it holds."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        with (path / ".metadata").open("rb") as file:
            self._index = _DataOnlyUnpickler(file).load()
        if not all(
            isinstance(item, dcp.TensorStorageMetadata)
            for item in self._index.state_dict_metadata.values()
        ):
            raise pickle.UnpicklingError("the index lists more than tensors")

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self._index


def _split(assembly: Assembly) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors, and the optimizer's remaining state."""
    model, optimizer = states.get_state_dict(assembly.caller, assembly.step.setup.optimizer)
    state: Any = optimizer["state"]
    tensors, plain = (
        {
            name: {key: value for key, value in entry.items() if torch.is_tensor(value) == wanted}
            for name, entry in state.items()
        }
        for wanted in (True, False)
    )
    rest = {"state": plain, "param_groups": optimizer["param_groups"]}
    return {"model": assembly.changing(model, "model."), "optimizer": tensors}, rest


def save_sharded(assembly: Assembly, path: Path) -> dict[str, Any]:
    tensors, rest = _split(assembly)
    dcp.save(tensors, checkpoint_id=path)
    return rest


def load_sharded(assembly: Assembly, path: Path, rest: dict[str, Any]) -> None:
    # torch makes the optimizer's empty state only while there are no gradients.
    gradients = {parameter: parameter.grad for parameter in assembly.caller.parameters()}
    assembly.caller.zero_grad()
    tensors, _ = _split(assembly)
    tensors["optimizer"] = {name: tensors["optimizer"][name] for name in rest["state"]}
    dcp.load(tensors, storage_reader=_Reader(path))
    state = {name: plain | tensors["optimizer"][name] for name, plain in rest["state"].items()}
    states.set_state_dict(
        assembly.caller,
        assembly.step.setup.optimizer,
        model_state_dict=tensors["model"],
        optim_state_dict={**rest, "state": state},
        options=states.StateDictOptions(strict=False),
    )
    for parameter, gradient in gradients.items():
        parameter.grad = gradient


def whole_model_state(assembly: Assembly) -> dict[str, Any]:
    """On rank 0. Every rank must call this."""
    options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
    state = states.get_model_state_dict(assembly.caller, options=options)
    return {name.removeprefix("model."): value for name, value in state.items()}
