"""Find the script's model: the outermost modules that hold an optimizer's parameters."""

import hashlib
import inspect
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from sweep.speed.structure import find_head, has_forward, parts_beside
from sweep.trial.state.references import instances
from sweep.trial.state.user_code import is_users_file

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "FullyShardedDataParallel", "_FabricModule")


@dataclass(frozen=True, kw_only=True)
class Found:
    roots: Sequence[nn.Module]  # as the script holds them, maybe in a wrapper such as DDP
    model: nn.Module  # all of them as one, without wrappers
    entries: Sequence[nn.Module]  # the parts of `model` that the script calls
    watched: Sequence[nn.Module]  # the same, with their wrappers
    device: torch.device

    def modules(self) -> list[nn.Module]:
        return [module for root in self.roots for module in root.modules()]

    @property
    def name(self) -> str:
        classes = dict.fromkeys(type(each).__name__ for each in self.entries)
        return " and ".join(classes) or "its tensors"

    @property
    def head(self) -> nn.Module | None:
        return find_head(self.model)

    def source_files(self) -> list[str]:
        """The user's own files that define its classes."""
        files = set()
        for kind in {type(module) for module in self.model.modules()}:
            forward = inspect.getattr_static(kind, "forward")
            if code := getattr(inspect.unwrap(forward), "__code__", None):
                files.add(str(Path(code.co_filename).resolve()))
        return sorted(filter(is_users_file, files))

    def signature(self) -> str:
        """It changes with the kinds of layers, the shapes of the weights, and which ones train."""
        kinds = sorted({type(module).__name__ for module in self.model.modules()})
        return hashlib.sha256(repr((kinds, weights_of(self.model))).encode()).hexdigest()[:16]


def weights_of(model: nn.Module) -> list[tuple[int, ...]]:
    """Each one's shape, and whether it trains."""
    made = (each for each in model.parameters() if not nn.parameter.is_lazy(each))
    return [(*each.shape, each.requires_grad) for each in made]


def holds(module: nn.Module, parameters: Collection[int]) -> bool:
    """`parameters` are ids, because tensors compare by their values."""
    return any(id(each) in parameters for each in module.parameters())


def find_model(parameters: Sequence[torch.Tensor], called: nn.Module | None) -> Found:
    """`called` is the first module with such parameters that the script has called."""
    wanted = {id(each) for each in parameters}
    if called is not None and wanted <= {id(each) for each in called.parameters()}:
        roots = [called]
    else:
        roots = _roots(wanted)
    watched = []
    for root in roots:
        inner = unwrapped(root)
        parts = [part for part in parts_beside(inner, None) if holds(part, wanted)]
        watched += parts if parts and not _is_called(root, called) else [root]
    inners = [unwrapped(root) for root in roots]
    return Found(
        roots=roots,
        model=inners[0] if len(inners) == 1 else _together(inners, parameters),
        entries=[unwrapped(each) for each in watched],
        watched=watched,
        device=max(parameters, key=lambda each: each.is_cuda).device,
    )


def _is_called(root: nn.Module, first_called: nn.Module | None) -> bool:
    """Whether the script calls `root` itself, and not only its parts."""
    inner = unwrapped(root)
    if not has_forward(inner):
        return False
    if first_called is root:  # under DDP, Lightning sends this call on to `training_step`
        return inner is root or not hasattr(inner, "training_step")
    return first_called not in set(root.modules())


def _roots(parameters: Collection[int]) -> list[nn.Module]:
    modules = instances(nn.Module)
    holders = [each for each in modules if "_modules" in vars(each) and holds(each, parameters)]
    children = {id(child) for holder in holders for child in holder.children()}
    return [holder for holder in holders if id(holder) not in children]


def _together(models: Sequence[nn.Module], parameters: Sequence[torch.Tensor]) -> nn.Module:
    """Not a list, whose members would be taken for repeated layers."""
    if not models:  # the script trains bare tensors
        return nn.ParameterList(each for each in parameters if isinstance(each, nn.Parameter))
    return nn.ModuleDict({str(number): model for number, model in enumerate(models)})


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, OptimizedModule):
        return unwrapped(module._orig_mod)
    if any(kind.__name__ in _WRAPPERS for kind in type(module).__mro__):
        return unwrapped(module.module)  # type: ignore[arg-type]
    return module
