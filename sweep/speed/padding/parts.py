"""Deal a padded batch's rows into the parts that the model is called with."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Row(NamedTuple):
    number: int
    start: int  # the column of its first real token
    end: int

    @property
    def length(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class Part:
    """A part of a batch. `places` are indices into the flattened, padded batch."""

    rows: list[int]  # their numbers
    places: Tensor  # of its tokens, in its own shape
    kept: int  # so many of its first tokens have their outputs put back
    offsets: list[int] | None = None  # if it is packed: where each example and the filler begin

    @property
    def longest(self) -> int:
        return max(end - start for start, end in itertools.pairwise(self.offsets or ()))


def _columns(start: int, end: int) -> Tensor:
    return torch.arange(start, end, device="cpu")  # a script may have another default device


def rows_of(mask: Tensor) -> list[Row] | None:
    """None unless each row is one run of ones. Other numbers mark the examples of a packed row."""
    is_real, columns = mask == 1, torch.arange(mask.shape[1], device=mask.device)
    starts, lengths = is_real.int().argmax(1), is_real.sum(1)
    runs = (columns >= starts.unsqueeze(1)) & (columns < (starts + lengths).unsqueeze(1))
    lengths *= (runs == (mask != 0)).all(1)
    spans = torch.stack([starts, starts + lengths], 1).tolist()  # the one wait for the device
    rows = [Row(number, *span) for number, span in enumerate(spans)]
    return rows if all(row.length for row in rows) else None


def filled(rows: Sequence[Row], tokens: int) -> list[Row]:
    """With copies of them, numbered on, until there are so many tokens."""
    every, missing = list(rows), tokens - sum(row.length for row in rows)
    while missing > 0:
        _, start, end = every[-len(rows)]
        every.append(Row(len(every), start, min(end, start + missing)))
        missing -= end - start
    return every


def packed(rows: Sequence[Row], width: int, most_tokens: float, multiple: int) -> Iterator[Part]:
    """The padding just before a row goes into the filler, as it may predict the first token."""
    begun, tokens = 0, 0
    for number, row in enumerate(rows):
        if tokens + row.length > most_tokens and tokens:
            yield _end_to_end(rows[begun:number], width, multiple)
            begun, tokens = number, 0
        tokens += row.length
    yield _end_to_end(rows[begun:], width, multiple)


def _end_to_end(rows: Sequence[Row], width: int, multiple: int) -> Part:
    real = [_columns(row.start, row.end) + row.number * width for row in rows]
    before = [row.number * width + row.start - 1 for row in rows if row.start]
    offsets = [0, *itertools.accumulate(row.length for row in rows)]
    kept = offsets[-1] + len(before)
    rest = [int(real[0][0])] * (-kept % multiple)
    places = torch.cat([*real, torch.tensor(before + rest, dtype=torch.long, device="cpu")])
    return Part([row.number for row in rows], places.unsqueeze(0), kept, [*offsets, len(places)])


def by_length(
    rows: Sequence[Row], width: int, most_tokens: float, call_tokens: int, cuts_left: bool
) -> Iterator[Part]:
    """A new part begins where that saves more tokens than another call costs."""
    spans = [row._replace(start=max(0, row.start - 1) * cuts_left) for row in rows]
    spans.sort(key=lambda row: -row.length)
    group, start, end = [spans[0]], spans[0].start, spans[0].end
    for number, row in enumerate(spans[1:], start=1):
        wider = max(end, row.end) - min(start, row.start)
        saved = (wider - row.length) * (len(spans) - number)
        if saved > call_tokens or wider * (len(group) + 1) > most_tokens:
            yield _side_by_side(group, width, start, end)
            group, start, end = [], row.start, row.end
        group.append(row)
        start, end = min(start, row.start), max(end, row.end)
    yield _side_by_side(group, width, start, end)


def _side_by_side(rows: Sequence[Row], width: int, start: int, end: int) -> Part:
    places = torch.stack([_columns(start, end) + row.number * width for row in rows])
    return Part([row.number for row in rows], places, places.numel())
