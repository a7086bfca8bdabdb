"""Find a data set's longest example, which decides the shape of the largest padded batch."""

import math
import time
from collections.abc import Mapping
from typing import Any

NONE_LONGER = -1
# Reading goes on for the longer time only if the first examples differ in length.
_FIRST_SECONDS, _MOST_SECONDS = 1.0, 30.0
_ARROW_ROWS = 10_000  # at a time
_IMAGE_AXES = 3  # an example with a tensor of that many axes is an image, and those are resized


def longest_index(dataset: Any) -> int | None:
    """NONE_LONGER if all are equally long. None if there are too many to read."""
    lengths = _arrow_lengths(dataset)
    if lengths is None:
        lengths, started = [], time.monotonic()
        limit = _FIRST_SECONDS
        for index in range(len(dataset)):
            if (length := _length(dataset[index])) is None:
                return NONE_LONGER
            lengths.append(length)
            limit = limit if length == lengths[0] else _MOST_SECONDS
            if time.monotonic() - started > limit:
                return None
    longest = max(lengths, default=0)
    return NONE_LONGER if longest == min(lengths, default=0) else lengths.index(longest)


def _arrow_lengths(dataset: Any) -> list[int] | None:
    """A tokenized data set of the `datasets` package knows its lengths without being read."""
    if not hasattr(dataset, "with_format") or "input_ids" not in (dataset.column_names or ()):
        return None
    import pyarrow.compute

    tables = dataset.with_format("arrow", columns=["input_ids"]).iter(_ARROW_ROWS)
    columns = (pyarrow.compute.list_value_length(table["input_ids"]) for table in tables)
    return [length or 0 for column in columns for length in column.to_pylist()]


def _length(example: Any) -> int | None:
    """The count of its numbers and characters. None if it holds an image."""
    if hasattr(example, "getbands") or getattr(example, "ndim", 0) >= _IMAGE_AXES:
        return None
    if isinstance(example, str | bytes):
        return len(example)
    if hasattr(example, "shape"):
        return int(math.prod(example.shape))
    if isinstance(example, Mapping):
        example = list(example.values())
    if not isinstance(example, list | tuple):
        return 1
    if example and isinstance(example[0], int | float) and isinstance(example[-1], int | float):
        return len(example)
    parts = [_length(part) for part in example]
    return None if None in parts else sum(filter(None, parts))
