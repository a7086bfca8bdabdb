"""CUDA graphs on a CPU: a replay runs the recorded operations on the same memory, and no Python."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
WAITING = (aten._local_scalar_dense.default, aten.nonzero.default)


def memory_of(values):
    """What is at these addresses, whatever becomes of the tensors themselves."""
    return tree_map_only(torch.Tensor, lambda each: each.data, values)


class Graph(TorchDispatchMode):
    def __init__(self, records=True):
        super().__init__()
        self.records, self.operations = records, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in WAITING:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = function(*args, **(kwargs or {}))
        if self.records and not function.is_view and torch.Tag.inplace_view not in function.tags:
            with torch._C._DisableTorchDispatch():
                self.operations.append((function, *memory_of((args, kwargs or {}, result))))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for function, args, kwargs, old in self.operations:
                new = function(*args, **kwargs)
                for ours, theirs in zip(tree_leaves(old), tree_leaves(new), strict=True):
                    if isinstance(ours, torch.Tensor) and ours.data_ptr() != theirs.data_ptr():
                        ours.copy_(theirs)


class Update(Graph):
    """As on a GPU, recording changes nothing."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function._schema.is_mutable:
            return super().__torch_dispatch__(function, types, args, kwargs)
        with torch._C._DisableTorchDispatch():
            return self.operations.append((function, *memory_of((args, kwargs or {}, None))))


class SimulatedCuda:
    device, generator = torch.device("cpu"), torch.default_generator

    def take_a_new_stream(self):
        pass

    def warming_up(self, *, may_wait):
        return contextlib.nullcontext() if may_wait else Graph(records=False)

    def recording(self, after=None):
        return Graph()

    def recording_an_update(self):
        return Update()

    def is_recording(self):
        return False
