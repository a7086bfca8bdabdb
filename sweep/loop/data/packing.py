"""Pack documents into rows of one length."""

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

# Beyond this many open rows the fullest is closed, so that each document's search stays short.
_OPEN_ROWS = 256


def pack(lengths: np.ndarray, row_length: int) -> np.ndarray:
    """Each document's row, by best fit among the rows that are still open.

    The result depends on the data alone, so every batch size trains on the same rows.
    """
    rows, count = [], 0
    open_rows: list[tuple[int, int]] = []  # (room left, row), tightest first
    for length in lengths.tolist():
        place = bisect.bisect_left(open_rows, (length, 0))
        if place < len(open_rows):
            room, row = open_rows.pop(place)
        else:
            room, row = row_length, count
            count += 1
        rows.append(row)
        bisect.insort(open_rows, (room - length, row))
        if len(open_rows) > _OPEN_ROWS:
            del open_rows[0]
    return np.array(rows, dtype=np.int64)


@dataclass(frozen=True)
class PackedRows:
    documents: Any
    order: np.ndarray  # the documents' indices, sorted by their row
    bounds: np.ndarray  # where each row begins in `order`, and the last ends

    @classmethod
    def of(cls, documents: Any, rows: np.ndarray) -> "PackedRows":
        return cls(documents, rows.argsort(kind="stable"), np.append(0, np.bincount(rows).cumsum()))

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, row: int) -> list[Any]:
        return [self.documents[i] for i in self.order[self.bounds[row] : self.bounds[row + 1]]]
