"""Try each method on a few short rows, against the model as it is, to find one that is exact."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sweep.speed.padding.calling import Inputs, Method, call_in_parts
from sweep.speed.padding.parts import Row, by_length

# Two rows are padded on the right and two on the left.
_WIDTH, _ROWS = 12, (Row(0, 0, 12), Row(1, 0, 5), Row(2, 7, 12), Row(3, 0, 8), Row(4, 3, 12))
# Other kernels round otherwise, by up to this share in fp32 on a CPU, and anywhere else.
_FP32_ROUNDING, _ROUNDING = 1e-4, 4e-2
_LIKE_THE_OTHERS = 4  # rounding moves one token by at most so many times as much as it moves all
_NEIGHBOUR = 1e-5  # other tokens in another example leave the arithmetic as it was


class Exact(NamedTuple):
    method: Method
    keeps_token_before: bool  # the padding just before a row has its usual output too


def exact_method(backbone: Any, forward: Callable[..., Any], packs: bool) -> Exact | str:
    """Or else why there is none."""
    device = next(backbone.parameters()).device
    columns = torch.arange(_WIDTH, device=device)
    mask = torch.stack([(columns >= row.start) & (columns < row.end) for row in _ROWS])
    # On a GPU, an index outside a table cannot be caught: it ends all use of CUDA.
    pad = (getattr(backbone.config, "pad_token_id", None) or 0) % backbone.config.vocab_size
    words = torch.arange(mask.numel(), device=device).view_as(mask) * 7 % 13 + 4
    words = words.where(words != pad, 3) % backbone.config.vocab_size
    inputs = {"input_ids": words.where(mask, pad), "attention_mask": mask.long()}
    inputs |= {"use_cache": False} if hasattr(backbone.config, "use_cache") else {}
    try:
        with _evaluating(backbone):
            return _best(backbone, forward, inputs, _methods(packs, backbone))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError, ValueError, IndexError, KeyError) as error:
        return f"it cannot be tried on a small batch ({error!r})"


def _methods(packs: bool, backbone: Any) -> list[Method]:
    """Most models count positions by the column, OPT from 0, and RoBERTa on from its padding."""
    tables = (module for name, module in backbone.named_modules() if "position" in name)
    pads = {getattr(each, "padding_idx", None) for each in tables}
    firsts: list[int | str] = ["column", 0, *(pad + 1 for pad in pads if pad is not None)]
    told = [Method(packs, first_position=each) for each in firsts]
    return told if packs else [Method(packs), *told, Method(packs, False)]


def _best(
    backbone: Any, forward: Callable[..., Any], inputs: Inputs, methods: list[Method]
) -> Exact | str:
    expected, mask = forward(backbone, **inputs), inputs["attention_mask"].bool()
    states = expected["last_hidden_state"]
    is_fp32 = states.is_cpu and all(each.dtype is torch.float32 for each in backbone.parameters())
    allowed = _FP32_ROUNDING if is_fp32 and not torch.is_autocast_enabled("cpu") else _ROUNDING
    found = []
    for method in methods:
        run = functools.partial(_run, backbone, forward, method)
        if (outputs := run(inputs)) is None:
            continue
        error = _distance(outputs["last_hidden_state"][mask], states[mask])
        if "pooler_output" in expected:  # it reads the first column
            pooled = (each["pooler_output"][mask[:, 0]] for each in (outputs, expected))
            error = max(error, _distance(*pooled))
        if error <= allowed and _keeps_rows_apart(run, inputs, outputs):
            before = mask.roll(-1, 1) & ~mask
            before[:, -1] = False
            apart = _distance(outputs["last_hidden_state"][before], states[before])
            is_kept = apart <= min(allowed, max(_FP32_ROUNDING, _LIKE_THE_OTHERS * error))
            found.append((not method.cuts_left, not is_kept, error, Exact(method, is_kept)))
    if not found:
        return "on a small batch, its examples then get other outputs, or see each other"
    return min(found, key=lambda each: each[:3])[3]


def _run(backbone: Any, forward: Callable[..., Any], method: Method, inputs: Inputs) -> Any:
    """None if the model cannot take such a call."""
    if method.packs:
        dealt = method.parts(_ROWS, inputs["attention_mask"], math.inf)
    else:
        dealt = list(by_length(_ROWS, _WIDTH, math.inf, 0, method.cuts_left))
    try:
        return call_in_parts(backbone, forward, inputs, method, dealt)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # each model fails in a way of its own
        return None


def _keeps_rows_apart(run: Callable[[Inputs], Any], inputs: Inputs, outputs: Any) -> bool:
    """The first row and the last get other tokens, and those between must not notice."""
    ids, mask = inputs["input_ids"].clone(), inputs["attention_mask"].bool()
    ids[0], ids[-1, _ROWS[-1].start :] = ids[0].flip(0), ids[-1, _ROWS[-1].start :].flip(0)
    both = run(inputs | {"input_ids": ids}), outputs
    return _distance(*(each["last_hidden_state"][1:-1][mask[1:-1]] for each in both)) <= _NEIGHBOUR


def _distance(ours: Tensor, theirs: Tensor) -> float:
    if torch.equal(ours, theirs):  # both may be zero
        return 0.0
    share = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
    return share if math.isfinite(share) else math.inf


@contextlib.contextmanager
def _evaluating(backbone: Any) -> Iterator[None]:
    """In that mode, bitsandbytes would repack its weights for inference on a CPU."""
    modules = (m for m in backbone.modules() if not type(m).__module__.startswith("bitsandbytes"))
    modes = {module: module.training for module in modules}
    for module in modes:
        module.training = False
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.clear_autocast_cache()  # torch 2.6 would train on these casts, which have no gradient
        for module, mode in modes.items():
            module.training = mode
