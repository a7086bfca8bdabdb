"""A head that puts off its matrix product until it knows what the logits are for.

The head returns a placeholder. If that reaches `cross_entropy` through nothing but casts,
reshapes and slices, projection and loss run fused. Any other use computes the real logits, so
the result is right for every model, and the model's own code stays as it is.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from sweep.base.errors import Unsupported
from sweep.speed.kernels.linear_cross_entropy import linear_cross_entropy
from sweep.speed.structure import wrap_forward
from sweep.speed.target import Target

_METADATA = {"size", "dim", "numel", "__len__", "is_floating_point"}
_PROPERTIES = {"shape", "ndim", "dtype", "device", "is_cuda"}
_RESHAPES = {"view", "reshape", "flatten"}


def apply(value: bool, target: Target) -> None:
    if target.head is None:
        raise Unsupported("fused_loss needs the output projection; name it in `head`.")
    fuse_head(target.head)
    if target.is_foreign:
        hook = register_optimizer_step_pre_hook(torch.compiler.disable(_copy_weights_in_use))
        target.undo.callback(hook.remove)
    target.eager_part = target.head  # the compiler must not trace the placeholder


def verify(value: bool, target: Target) -> None:
    if target.head is not None and not fused_calls(target.head):
        raise Unsupported(
            "fused_loss needs the head's output to go straight into a plain "
            "cross_entropy, and this model changes or uses it otherwise."
        )


def fuse_head(head: nn.Module) -> None:
    if type(head) is not nn.Linear:
        kind = f"{type(head).__module__}.{type(head).__name__}"
        raise Unsupported(f"fused_loss needs a plain nn.Linear head, not {kind}.")
    head._fused_calls = 0  # type: ignore[assignment]
    wrap_forward(head, lambda _: torch.compiler.disable(_deferred_forward))


def fused_calls(head: nn.Module) -> int:
    return getattr(head, "_fused_calls", 0)


def _deferred_forward(head: nn.Linear, hidden: Tensor) -> Tensor:
    kind = hidden.device.type
    compute = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    return _Logits.of(_Projection(head), hidden, compute, compute)


class _Projection:
    """A head's weights as they were in one call, for as long as a placeholder needs them."""

    def __init__(self, head: nn.Linear) -> None:
        self.module, self.weight, self.bias = head, head.weight, head.bias
        _IN_USE.add(self)


_IN_USE: weakref.WeakSet[_Projection] = weakref.WeakSet()


def _copy_weights_in_use(*_: Any) -> None:
    """A script may read its logits after the update, which has changed the head by then."""
    copy = functools.cache(lambda weight: weight.detach().clone())
    while _IN_USE:
        each = _IN_USE.pop()
        if each.weight.requires_grad:
            each.weight = copy(each.weight)
            each.bias = each.bias if each.bias is None else copy(each.bias)


class _Logits(Tensor):
    head: Any
    hidden: Tensor
    compute: torch.dtype
    tracked: bool  # whether autograd was recording
    dense: Tensor | None

    @staticmethod
    def of(head: Any, hidden: Tensor, compute: torch.dtype, dtype: torch.dtype) -> "_Logits":
        empty = hidden.new_empty((), dtype=dtype).expand(*hidden.shape[:-1], len(head.weight))
        logits = empty.as_subclass(_Logits)
        logits.head, logits.hidden, logits.compute, logits.dense = head, hidden, compute, None
        logits.tracked = torch.is_grad_enabled()
        return logits

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if args and isinstance(args[0], cls) and args[0].dense is None:
                result = _without_logits(func, args[0], args[1:], kwargs)
                if result is not NotImplemented:
                    return result
            args, kwargs = tree_map_only(cls, _dense, (args, kwargs))
        return func(*args, **kwargs)


def _dense(logits: _Logits) -> Tensor:
    if logits.dense is None:
        head, compute = logits.head, logits.compute
        # As the head would have computed them, even if a metric asks first, under no_grad.
        with torch.set_grad_enabled(logits.tracked):
            bias = None if head.bias is None else head.bias.to(compute)
            dense = F.linear(logits.hidden.to(compute), head.weight.to(compute), bias)
            logits.dense = dense.to(logits.dtype)
    return logits.dense


def _without_logits(
    func: Callable[..., Any], logits: _Logits, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    name, hidden, dtype = func.__name__, logits.hidden, logits.dtype
    if name in _METADATA or (name == "__get__" and func.__self__.__name__ in _PROPERTIES):  # type: ignore[attr-defined]
        return func(logits, *args, **kwargs)
    if func is F.cross_entropy:
        return _cross_entropy(logits, *args, **kwargs)
    if name == "float" or (name == "to" and args == (torch.float32,) and not kwargs):
        dtype = torch.float32
    elif name in _RESHAPES and not any(isinstance(arg, torch.dtype) for arg in args):
        shape = func(logits, *args, **kwargs).shape
        if shape[-1] != logits.shape[-1]:
            return NotImplemented
        hidden = hidden.reshape(*shape[:-1], hidden.shape[-1])
    elif name == "__getitem__" and _spares_last_axis(args[0], logits.ndim):
        hidden = hidden[args[0]]
    elif name != "contiguous":
        return NotImplemented
    return _Logits.of(logits.head, hidden, logits.compute, dtype)


def _spares_last_axis(index: Any, axes: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if any(part is None or isinstance(part, list) for part in parts):
        return False
    if isinstance(parts[-1], slice) and parts[-1] == slice(None):
        return True
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype is torch.bool]
    used = len(parts) + sum(mask.ndim - 1 for mask in masks)
    return used < axes and not any(part is Ellipsis for part in parts)


def _cross_entropy(
    logits: _Logits,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    **options: Any,
) -> Any:
    plain = all(value is None or (type(value) is float and not value) for value in options.values())
    classes = target.dtype is torch.long and target.shape == logits.shape[:1]
    if not (plain and classes and logits.ndim == 2 and reduction in ("mean", "sum")):
        return NotImplemented
    head = logits.head
    head.module._fused_calls += 1
    hidden = logits.hidden
    if getattr(head.module, "_skips_ignored", False):  # this waits for the device
        rows = (target != ignore_index).nonzero()[:, 0]
        hidden, target = (hidden[rows], target[rows]) if len(rows) else (hidden, target)
    total = linear_cross_entropy(
        hidden, head.weight, head.bias, target, ignore_index, logits.compute
    )
    return total / (target != ignore_index).sum() if reduction == "mean" else total
