"""One backbone whose training calls run without their padding."""

import dataclasses
import inspect
import math
import statistics
import warnings
from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sweep.speed.padding.backbones import TOO_WIDE, why_left_alone, window_of
from sweep.speed.padding.calling import Inputs, Method, call_in_parts
from sweep.speed.padding.parts import Part, Row, filled, rows_of
from sweep.speed.padding.trying import Exact, exact_method
from sweep.speed.structure import Forward
from sweep.speed.target import Target

_NOT_IN_ONE_RUN = (
    "its attention_mask has gaps or empty rows, or marks examples that are packed already"
)
OF_ONE_BATCH = (TOO_WIDE, _NOT_IN_ONE_RUN)  # obstacles that the next batch may not have
_RECOMPUTED_SHARE = 0.25  # of the token limit; the size of a recomputed part, or else one row
_FULL_SPREADS = 1.75  # standard deviations above the mean; about one batch in twenty has more
_REMEMBERED_ROWS = 1024


class Unpadded:
    """Any call for which that is not known to be exact runs as it is.

    Attributes:
        has_run: Whether a call has run without its padding.
        obstacle: Why the latest call that ran as it is did so.
    """

    def __init__(self, way: str, backbone: Any, target: Target) -> None:
        self._way, self._limit, self._window = way, target.token_limit, window_of(backbone.config)
        self._is_real_run = target.is_real_run
        self._names = list(inspect.signature(type(backbone).forward).parameters)[1:]
        self._methods: dict[bool, Exact | str] = {}  # by whether they pack
        # A script that trains in train mode may evaluate or generate without `no_grad`.
        self._trains_in_eval_mode = not backbone.training
        self._reads_padding: Tensor | bool = False
        self._lengths: deque[int] = deque(maxlen=_REMEMBERED_ROWS)
        self.has_run, self.obstacle = False, ""

    def loss_reads_padding(self) -> bool:
        """Whether a gradient has arrived for an output that was left out."""
        return bool(self._reads_padding)

    def wrap(self, forward: Forward) -> Forward:
        @torch.compiler.disable
        def call(backbone: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled() and (backbone.training or self._trains_in_eval_mode):
                inputs = dict(zip(self._names, args, strict=False)) | kwargs
                if not isinstance(outputs := self._unpadded(backbone, forward, inputs), str):
                    self.has_run = True
                    return outputs
                self.obstacle = outputs
            return forward(backbone, *args, **kwargs)

        return call

    def _unpadded(self, backbone: Any, forward: Forward, inputs: Inputs) -> Any:
        """Its outputs, or why it must run as it is."""
        if reason := why_left_alone(backbone, inputs):
            return reason
        mask = inputs["attention_mask"]
        if (rows := rows_of(mask)) is None:
            return _NOT_IN_ONE_RUN
        if self.loss_reads_padding():
            message = f"The loss has begun to read padding, so padding={self._way} is now off."
            warnings.warn(f"stepsweep: {message}", stacklevel=1)
            return message
        if isinstance(exact := self._method(backbone, forward, rows), str):
            return exact
        if "use_cache" in self._names:
            inputs = inputs | {"use_cache": False}
        recomputed, kept = self._dealt(backbone, exact.method, rows, mask)
        dealt = [*recomputed, *kept]
        outputs = call_in_parts(backbone, forward, inputs, exact.method, dealt, len(recomputed))
        self._watch_gradients(outputs, mask, exact.keeps_token_before)
        return outputs

    def _dealt(
        self, backbone: Any, method: Method, rows: Sequence[Row], mask: Tensor
    ) -> tuple[list[Part], list[Part]]:
        """The parts that are recomputed, and those that keep their activations."""
        most, seen = self._limit.most or math.inf, self._limit.seen
        self._lengths.extend(row.length for row in rows)
        if seen is not None:
            rows = filled(rows, self._tokens_of_a_full_batch(len(rows)))
        parts = sorted(method.parts(rows, mask, most), key=_tokens)
        first_kept = next(n for n in range(len(parts)) if _fits(parts[n:], most))
        if excess := [rows[number] for part in parts[:first_kept] for number in part.rows]:
            return method.parts(excess, mask, most * _RECOMPUTED_SHARE), parts[first_kept:]
        if seen is None:
            return [], parts
        tokens = sum(map(_tokens, parts))
        has_gradients = any(each.grad is not None for each in backbone.parameters())
        seen[has_gradients] = max(seen[has_gradients], tokens)
        # Autograd holds one part's gradients until the last part has given its own. So that the
        # peak includes them, a trial recomputes one more part, whose outputs it leaves out.
        largest = max(method.parts(rows, mask, tokens * _RECOMPUTED_SHARE), key=_tokens)
        return [dataclasses.replace(largest, kept=0)] if len(rows) > 1 else [], parts

    def _tokens_of_a_full_batch(self, rows: int) -> int:
        """Few batches have more. Each that does takes another call, and is far slower for it."""
        mean, spread = statistics.fmean(self._lengths), statistics.pstdev(self._lengths)
        full = rows * mean + _FULL_SPREADS * spread * math.sqrt(rows)
        return min(math.ceil(full), rows * max(self._lengths))

    def _method(self, backbone: Any, forward: Forward, rows: Sequence[Row]) -> Exact | str:
        """A packed row has no sliding window, so rows that are longer than one are sorted."""
        is_within = max(row.length for row in rows) <= (self._window or math.inf)
        if self._way == "none" and not (is_within or self.has_run or self._is_real_run):
            return f"its attention has a window of {self._window} tokens; use padding=sorted"
        packs = self._way == "none" and is_within
        if packs not in self._methods:
            self._methods[packs] = exact_method(backbone, forward, packs)
        return self._methods[packs]

    def _watch_gradients(self, outputs: Any, mask: Tensor, keeps_token_before: bool) -> None:
        is_kept = mask.bool()
        if keeps_token_before:
            is_kept = is_kept | nn.functional.pad(is_kept[:, 1:], (0, 1))

        def look(gradient: Tensor) -> None:
            # After an overflow in fp16 these are NaN, which is not above 0.
            is_read = gradient.abs().amax(-1) > 0
            self._reads_padding = (is_read & ~is_kept).any() | self._reads_padding

        for states in (outputs["last_hidden_state"], *outputs.get("hidden_states", ())):
            if states.requires_grad:
                states.register_hook(look)


def _tokens(part: Part) -> int:
    return part.offsets[-2] if part.offsets else part.kept


def _fits(parts: Sequence[Part], most_tokens: float) -> bool:
    return len(parts) == 1 or sum(map(_tokens, parts)) <= most_tokens
