"""torch.compile over a whole model or its repeated layers."""

import functools
import importlib.util
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from sweep.base.errors import BadInput, Unsupported, nearest
from sweep.catalog.groups import Compile
from sweep.catalog.spec import TrialSpec
from sweep.speed.padding.backbones import find_backbones
from sweep.speed.structure import (
    Forward,
    has_forward,
    is_in_a_backward_pass,
    parts_beside,
    wrap_forward,
)
from sweep.speed.target import Target

# This fusion holds only from some number of tokens, so a shorter batch would be compiled again.
_BY_SIZE = "triton.mix_order_reduction"
STEADY_CALLS = 8  # after so many of one shape, another is taken for an exception
_MOST_EAGER_CALLS = 200  # if an exception comes more often, compiling for it pays
_EAGER_MEMORY_TIMES = 3  # an eager step may need more than a compiled one
Shapes = tuple[torch.Size, ...]  # of a call's inputs


def apply(setting: Compile, target: Target) -> None:
    model = target.model
    unpadded = find_backbones(model) if "padding" in target.spec.turned_on else []
    if setting.scope == "blocks":
        layers = target.needed_layers("compile=blocks")
        parts = [*layers, *_python_norms(model, set(layers))]
    else:
        entries = unpadded or target.entries or [model]  # padding is taken out eagerly
        parts = list(dict.fromkeys(part for each in entries for part in _traceable(each, target)))
    _check_toolchain(setting, target.device)
    # Past this limit torch would run eagerly and only log it. Each part may need its own graphs.
    dynamo, functorch, undo = torch._dynamo.config, torch._functorch.config, target.undo
    limit = "recompile_limit" if hasattr(dynamo, "recompile_limit") else "cache_size_limit"  # 2.6
    undo.set(dynamo, **{limit: max(getattr(dynamo, limit), 8 + 2 * len(parts))})
    is_users_loop = target.is_foreign or target.facts is None
    can_guard_weights = hasattr(dynamo, "skip_tensor_guards_with_matching_dict_tags")  # not in 2.6
    if is_users_loop:
        # It may add a hook or unfreeze a layer at any time. torch 2.11 would notice neither.
        undo.set(dynamo, skip_nnmodule_hook_guards=False)
        if can_guard_weights:
            undo.set(dynamo, skip_tensor_guards_with_matching_dict_tags=False)
        undo.set(functorch, donated_buffer=False)  # or it could never use `retain_graph`
    options = inductor_options(setting)
    if unpadded and _BY_SIZE in torch._inductor.list_options():
        options.setdefault(_BY_SIZE, False)
    if setting.memory_budget is not None:
        undo.set(functorch, activation_memory_budget=setting.memory_budget)
    undo.callback(torch._dynamo.reset)

    def compiled(forward: Forward) -> Forward:
        # torch.compile skips the frames of torch.nn's own modules, unless another calls them.
        call = _caller_of(forward)
        return torch.compile(call, dynamic=False if target.static else None, options=options)

    # Asked once, since an eager call raises the peak by which the room is judged.
    has_room = functools.cache(
        functools.partial(has_room_to_run_eagerly, target.spec, target.device)
    )
    inner = {module for part in parts for child in part.children() for module in child.modules()}
    of_any_length = {module for backbone in unpadded for module in backbone.modules()}
    for part in parts:
        if part in inner:  # torch 2.11 would break the outer graph at a compiled method
            wrap_forward(part, lambda plain: _caller_of(compiled(plain)))
            continue
        if part in of_any_length:
            wrap_forward(part, lambda plain: _with_open_lengths(compiled(plain)))
        elif target.static:
            wrap_forward(part, compiled)
        else:
            wrap_forward(
                part, lambda plain: _with_a_last_batch_apart(compiled(plain), plain, has_room)
            )
        if is_users_loop and not can_guard_weights:
            wrap_forward(part, functools.partial(_noticing_frozen_weights, [*part.parameters()]))


def _with_open_lengths(forward: Forward) -> Forward:
    """torch would first compile for the first batch's shape, which hardly comes again."""
    has_trained = False

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_trained
        if not has_trained:
            has_trained = torch.is_grad_enabled()
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            sizes = next((each.shape[:2] for each in tensors if each.ndim in (2, 3)), ())
            for each in tensors:
                axes = [axis for axis, size in enumerate(each.shape) if size in sizes and size > 1]
                torch._dynamo.maybe_mark_dynamic(each, axes)
        return forward(module, *args, **kwargs)

    return call


def _with_a_last_batch_apart(
    compiled: Forward, eager: Forward, has_room: Callable[[], bool]
) -> Forward:
    """At an epoch's short batch, torch would compile again, and keep that slower graph for good.

    So that batch runs eagerly, or else gets a graph of its own.
    """
    calls = Counter[Shapes]()  # until there is a third shape
    is_recomputed = False  # a recomputation must run the same code as its forward pass did
    is_regular = False  # the second shape came early, and so is no exception

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_recomputed, is_regular
        if torch.compiler.is_compiling() or len(calls) > 2:
            return compiled(module, *args, **kwargs)
        is_recomputed |= is_in_a_backward_pass()
        if not (torch.is_grad_enabled() or (is_recomputed and module.training)):
            return compiled(module, *args, **kwargs)
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        calls[shapes := tuple(each.shape for each in tensors)] += 1
        usual, count = next(iter(calls.items()))
        is_regular |= shapes != usual and count < STEADY_CALLS
        if len(calls) != 2 or shapes == usual or is_regular:
            return compiled(module, *args, **kwargs)
        is_rare = calls[shapes] <= _MOST_EAGER_CALLS and _has_fewer_rows(shapes, usual)
        if is_rare and not is_recomputed and has_room():
            return eager(module, *args, **kwargs)
        with torch._dynamo.config.patch(automatic_dynamic_shapes=False):
            return compiled(module, *args, **kwargs)

    return call


def _has_fewer_rows(shapes: Shapes, usual: Shapes) -> bool:
    pairs = zip(shapes, usual, strict=False)
    return len(shapes) == len(usual) and all(a[1:] == b[1:] and a[:1] <= b[:1] for a, b in pairs)


def has_room_to_run_eagerly(spec: TrialSpec, device: torch.device) -> bool:
    if spec.compile.memory_budget is not None:  # its graphs keep far less than eager code does
        return False
    if device.type != "cuda":
        return spec.memory_cap is None
    free, total = torch.cuda.mem_get_info(device)
    room = min(free + torch.cuda.memory_reserved(device), spec.cap_bytes(total) or total)
    return _EAGER_MEMORY_TIMES * torch.cuda.max_memory_reserved(device) <= room


def _noticing_frozen_weights(weights: Sequence[nn.Parameter], forward: Forward) -> Forward:
    trained = [each.requires_grad for each in weights]

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if trained != (now := [each.requires_grad for each in weights]):
            trained[:] = now
            torch._dynamo.reset_code_caches()
        return forward(module, *args, **kwargs)

    return call


def _caller_of(forward: Forward) -> Forward:
    def call(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return forward(module, *args, **kwargs)

    return call


def _traceable(module: nn.Module, target: Target) -> Iterable[nn.Module]:
    if module is target.eager_part:
        return []
    if target.eager_part in set(module.modules()) or not has_forward(module):
        return parts_beside(module, target.eager_part)
    return [module]


def inductor_options(setting: Compile) -> dict[str, Any]:
    options = dict(torch._inductor.list_mode_options(setting.mode or "default"))
    pending = list(setting.options.items())
    while pending:
        name, value = pending.pop()
        if isinstance(value, dict):
            pending += [(f"{name}.{part}", item) for part, item in value.items()]
        elif name in (known := torch._inductor.list_options()):
            options[name] = value
        else:
            raise BadInput(f"compile.options.{name} is no Inductor option. {nearest(name, known)}")
    return options


def _python_norms(module: nn.Module, layers: set[nn.Module]) -> list[nn.Module]:
    """Norms outside the layers that are written as a chain of small operations."""
    if module in layers:
        return []
    kind = type(module)
    if kind.__name__.endswith("RMSNorm") and not kind.__module__.startswith("torch."):
        return [module]
    return [norm for child in module.children() for norm in _python_norms(child, layers)]


def _check_toolchain(setting: Compile, device: torch.device) -> None:
    if device.type == "cuda":
        if importlib.util.find_spec("triton") is None:
            raise Unsupported("Compiling for a GPU needs Triton; run `pip install triton`.")
        if not any(shutil.which(name) for name in (os.environ.get("CC", "gcc"), "clang")):
            raise Unsupported("Triton needs a C compiler; install gcc, or set CC.")
    elif setting.mode == "reduce-overhead":
        raise Unsupported("reduce-overhead means CUDA graphs, which need a GPU; use compile=true.")
    elif not any(name and shutil.which(name) for name in _cpp_compilers()):
        raise Unsupported("Compiling for a CPU needs a C++ compiler; install g++, or set CXX.")


def _cpp_compilers() -> Sequence[str | None]:
    from torch._inductor import config

    names: Any = config.cpp.cxx
    return [names] if isinstance(names, str) else names
