"""What the script already does by itself, and how a value that the user gives overrides it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from sweep.base.errors import Unsupported
from sweep.catalog.declaration import label_of
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.script.finding import Found
from sweep.script.patching import around
from sweep.speed.allocator import environment_asks_for_expandable
from sweep.speed.structure import wrap_forward

_CHECKPOINT_FLAGS = ("gradient_checkpointing", "grad_checkpointing")  # transformers' and timm's
_FUSABLE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_OWN_FLAG = "use a placeholder for the script's own flag"


class OwnSettings:
    """Make it before the model is changed, and call `verify` after its first forward pass.

    Attributes:
        values: The label of each setting that the script turns on.
        fixed: The settings that cannot be changed in this script, or that would do nothing.
    """

    def __init__(
        self, found: Found, optimizers: Sequence[Any], spec: TrialSpec, compiles_a_function: bool
    ) -> None:
        self._found, self._optimizers, self._spec = found, optimizers, spec
        modules = found.modules()
        self._compiled = [module for module in modules if _is_compiled(module)]
        self._compiles_a_function = compiles_a_function
        self._flags = [(m, n) for m in modules for n in _CHECKPOINT_FLAGS if vars(m).get(n) is True]
        self._weights = [p for p in found.model.parameters() if _is_channels_last(p)]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        is_on = {
            "compile": bool(self._compiled) or compiles_a_function,
            "activation_checkpointing": bool(self._flags),
            "channels_last": bool(self._weights),
            "cudnn_benchmark": torch.backends.cudnn.benchmark,
            "optimizer.fused": all(group.get("fused") for group in groups),
        }
        self.values = {key: "true" for key, value in is_on.items() if value}
        if found.device.type == "cuda" and environment_asks_for_expandable():
            self.values["allocator"] = "expandable"
        self.fixed = {"compile", "fused_loss"} if is_on["compile"] else set()
        if not all(map(_can_fuse, optimizers)):
            self.fixed.add("optimizer.fused")
        self._is_replicated = any(
            len(getattr(m, "device_ids", None) or ()) > 1 for m in found.roots
        )
        if self._is_replicated:
            self.fixed |= {"compile", "fused_loss", "activation_checkpointing"}
        self._undo_probes: list[Callable[[], object]] = []
        self._head_ran = self._checkpointed = False

    def _given(self, key: str) -> bool:
        return not self._spec.leaves(key)

    def _turns_on(self, key: str) -> bool:
        return not SCRIPT_SETTINGS[key].is_default(self._spec.speed[key])

    def make_way(self) -> None:
        """Turn off the script's own version of each setting that is given."""
        if self._is_replicated and any(map(self._turns_on, self.fixed - {"optimizer.fused"})):
            raise Unsupported("DataParallel copies the model in each step; use one GPU, or DDP.")
        if self._given("activation_checkpointing"):
            for module, flag in self._flags:
                setattr(module, flag, False)
        if self._given("channels_last") and not self._turns_on("channels_last"):
            for weight in self._weights:
                weight.data = weight.data.contiguous()
        if self._given("cudnn_benchmark"):
            torch.backends.cudnn.benchmark = False
        if self._given("allocator") and "allocator" in self.values:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
        if self._given("attention"):
            for kernel in ("cudnn", "flash", "mem_efficient", "math"):
                getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(True)
        if self._given("optimizer.fused"):
            _fuse(self._optimizers, self._spec.speed["optimizer.fused"])
        self._make_way_for_compiling()
        self._probe()

    def _make_way_for_compiling(self) -> None:
        if self._given("compile") and not self._turns_on("compile"):
            torch.compiler.set_stance("force_eager")
        elif "compile" not in self.values:
            return
        elif not self._given("compile") and self._turns_on("fused_loss"):
            raise Unsupported(
                "The fused loss cannot run in the script's compiled model; add compile=true."
            )
        elif self._given("compile") and not self._only_wraps_roots():
            raise Unsupported(f"The script compiles parts of its own choice; {_OWN_FLAG}.")

    def _only_wraps_roots(self) -> bool:
        entries = set(self._found.entries)
        inside = {module for entry in entries for module in entry.modules()} - entries
        return not self._compiles_a_function and not inside & set(self._compiled)

    def hide_from_its_compiler(self) -> None:
        """Call this after our changes, so that a model that we compile is not compiled twice."""
        if self._turns_on("compile") and "compile" in self.values:
            for entry in self._found.entries:
                wrap_forward(entry, torch.compiler.disable)

    def _probe(self) -> None:
        """Two things show only in a forward pass. A compiled one would be disturbed by looking."""

        def note_head(*_: Any) -> None:
            self._head_ran = True

        def note_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._checkpointed = True
            return original(*args, **kwargs)

        head = self._found.head
        if self._turns_on("compile") or "compile" in self.values or head is None:
            self._head_ran = True
        else:
            self._undo_probes.append(head.register_forward_pre_hook(note_head).remove)
        if not self._turns_on("activation_checkpointing"):
            # Both kinds of torch's checkpoints call this, however the script imported them.
            checkpoints = torch.utils.checkpoint
            self._undo_probes.append(around(checkpoints, "_get_autocast_kwargs", note_checkpoint))

    def verify(self) -> None:
        while self._undo_probes:
            self._undo_probes.pop()()
        has_flags = bool(self._flags) and not self._given("activation_checkpointing")
        found = {
            "fused_loss": not self._head_ran,  # as under Liger, and in TRL's own loss
            "activation_checkpointing": self._checkpointed and not has_flags,
        }
        for key in (key for key, is_on in found.items() if is_on):
            self.values[key] = "true"
            self.fixed.add(key)
            if self._given(key):
                label, title = label_of(self._spec.speed[key]), SCRIPT_SETTINGS[key].title.lower()
                raise Unsupported(
                    f"The script has {title} of its own, so {key}={label} has no effect; "
                    f"{_OWN_FLAG}."
                )


def _is_compiled(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    return (
        isinstance(module, OptimizedModule)
        or getattr(module, "_compiled_call_impl", None) is not None
        or hasattr(forward, "_torchdynamo_orig_callable")
    )


def _is_channels_last(weight: torch.Tensor) -> bool:
    return weight.ndim > 3 and not weight.is_contiguous() and weight.stride(1) == 1


def _can_fuse(optimizer: Any) -> bool:
    """A subclass with a step of its own would ignore the flag."""
    step = inspect.unwrap(type(optimizer).step)
    if not any(step is inspect.unwrap(kind.step) for kind in _FUSABLE):
        return False
    if any(group.get("dampening") for group in optimizer.param_groups):  # see `_start_momentum`
        return False
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    return all(each.is_floating_point() and (each.is_cuda or each.is_cpu) for each in parameters)


def _fuse(optimizers: Sequence[Any], fused: bool) -> None:
    for optimizer in optimizers:
        if fused and not _can_fuse(optimizer):
            raise Unsupported(
                f"{type(optimizer).__name__} has no fused kernel; torch's Adam, AdamW and SGD have."
            )
        for group in (group for group in optimizer.param_groups if "fused" in group):
            group["fused"] = fused
            if fused:
                group["foreach"] = None
        if fused and isinstance(optimizer, torch.optim.SGD):
            optimizer.register_step_pre_hook(_start_momentum)
        if not fused:  # the loss scaler would leave the unscaling to a kernel that is gone
            vars(optimizer).pop("_step_supports_amp_scaling", None)
        for parameter, state in optimizer.state.items():  # of a script that has resumed
            if torch.is_tensor(state.get("step")):
                state["step"] = state["step"].to(parameter.device if fused else "cpu")


def _start_momentum(optimizer: Any, *_: Any) -> None:
    """SGD's fused kernel fails if only some weights have momentum, as after unfreezing a layer.

    Without dampening, a momentum of zero gives the same first step as none.
    """
    for group in (group for group in optimizer.param_groups if group["momentum"]):
        for weight in (each for each in group["params"] if each.requires_grad):
            if optimizer.state[weight].get("momentum_buffer") is None:
                optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
