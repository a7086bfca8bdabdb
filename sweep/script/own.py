"""What the script already does by itself, and how a value that the user gives overrides it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.catalog.declaration import label_of
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.catalog.spec import TrialSpec
from sweep.script.finding import Found, unwrapped
from sweep.script.patching import around
from sweep.speed.allocator import environment_asks_for_expandable, make_expandable
from sweep.speed.attention import KERNELS, enable_only
from sweep.speed.structure import wrap_forward
from sweep.speed.update.fused import can_fuse, fuse

_CHECKPOINT_FLAGS = ("gradient_checkpointing", "grad_checkpointing")  # transformers' and timm's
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
        self.fixed = (
            {"compile", "fused_loss", "padding", "cuda_graph"} if is_on["compile"] else set()
        )
        if not all(map(can_fuse, optimizers)):
            self.fixed.add("optimizer.fused")
        self._is_replicated = any(
            len(getattr(m, "device_ids", None) or ()) > 1 for m in found.roots
        )
        if self._is_replicated:
            self.fixed |= {"compile", "fused_loss", "activation_checkpointing", "padding"}
        if self._is_replicated or any(each is not unwrapped(each) for each in found.roots):
            self.fixed.add("cuda_graph")  # wrappers such as DDP hook into the backward pass
        self._probes = Undo()
        self._head_ran = self._checkpointed = False

    def _given(self, key: str) -> bool:
        return not self._spec.leaves(key)

    def _turns_on(self, key: str) -> bool:
        return key in self._spec.turned_on

    def turn_off(self, undo: Undo) -> None:
        """Turn off the script's own version of each setting that is given."""
        if self._is_replicated and any(map(self._turns_on, self.fixed - {"optimizer.fused"})):
            raise Unsupported("DataParallel copies the model in each step; use one GPU, or DDP.")
        if self._given("activation_checkpointing"):
            for module, flag in self._flags:
                setattr(module, flag, False)
        if self._given("channels_last") and not self._turns_on("channels_last"):
            for weight in self._weights:
                undo.callback(_lay_out_as, weight, weight.stride())
                weight.data = weight.data.contiguous()
        if self._given("cudnn_benchmark"):
            undo.set(torch.backends.cudnn, benchmark=False)
        if self._given("allocator") and "allocator" in self.values:
            make_expandable(False, undo)
        if self._given("attention"):
            enable_only(KERNELS, undo)
        for optimizer in self._optimizers:
            if can_fuse(optimizer):  # the next trial builds its state anew, as a first one does
                undo.callback(optimizer.state.clear)
            if self._given("optimizer.fused"):
                fuse(optimizer, self._spec.speed["optimizer.fused"], undo)
        self._turn_off_its_compiler(undo)
        self._probe()
        undo.callback(self._probes.close)

    def _turn_off_its_compiler(self, undo: Undo) -> None:
        if self._given("compile") and not self._turns_on("compile"):
            torch.compiler.set_stance("force_eager")
            undo.callback(torch.compiler.set_stance, "default")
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
        """Hooks detect the script's own fused loss and checkpoints. Compiled code gets none."""

        def note_head(*_: Any) -> None:
            self._head_ran = True

        def note_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._checkpointed = True
            return original(*args, **kwargs)

        head = self._found.head
        if self._turns_on("compile") or "compile" in self.values or head is None:
            self._head_ran = True
        else:
            self._probes.callback(head.register_forward_pre_hook(note_head).remove)
        if not self._turns_on("activation_checkpointing"):
            # Both kinds of torch's checkpoints call this, however the script imported them.
            checkpoints = torch.utils.checkpoint
            self._probes.callback(around(checkpoints, "_get_autocast_kwargs", note_checkpoint))

    def verify(self) -> None:
        self._probes.close()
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


def _lay_out_as(weight: torch.Tensor, strides: tuple[int, ...]) -> None:
    weight.data = weight.data.new_empty_strided(weight.shape, strides).copy_(weight.data)
