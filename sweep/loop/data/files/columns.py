"""Sequences of token ids that are read on demand: from a flat file, or drawn at random."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from sweep.base.errors import BadInput
from sweep.loop.data.examples import SYNTHETIC_EXAMPLES
from sweep.loop.data.files.cache import cached_json

# A token file from llm.c begins with a header, whose first number tells the type of its ids.
_LLM_C_MAGIC = {20240520: "uint16", 20240801: "uint32"}
_LLM_C_HEADER_BYTES = 1024
# Random tokens avoid this many of the lowest ids, which are usually padding, start and end.
_SPECIAL_IDS = 4
_SAMPLE_BYTES = 2**20
_LARGEST_VOCABULARY = 2**19  # twice that of the largest common models
_PIECE_TOKENS = 2**25  # a file is scanned in pieces of this size, to keep memory bounded


class Column(Protocol):
    @property
    def lengths(self) -> np.ndarray: ...

    def __getitem__(self, index: int) -> np.ndarray: ...


@dataclass(frozen=True)
class Ragged:
    """Sequence `i` is `tokens[starts[i]:][:lengths[i]]`."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __getitem__(self, index: int) -> np.ndarray:
        start = self.starts[index]
        return self.tokens[start : start + self.lengths[index]]


class RandomTokens:
    """Each sequence depends on its index alone, so every split of a batch sees the same data."""

    def __init__(
        self, *, vocab_size: int, min_len: int, max_len: int, seed: int, end_id: int | None
    ) -> None:
        self._vocab_size, self._seed, self._end_id = vocab_size, seed, end_id
        self.lengths = np.random.default_rng(seed).integers(
            min_len, max_len + 1, SYNTHETIC_EXAMPLES
        )

    def __getitem__(self, index: int) -> np.ndarray:
        lowest = _SPECIAL_IDS if self._vocab_size > 2 * _SPECIAL_IDS else 0
        generator = np.random.default_rng([self._seed, index])
        ids = generator.integers(lowest, self._vocab_size, self.lengths[index])
        if self._end_id is not None and self._end_id < self._vocab_size:
            ids[-1] = self._end_id
        return ids


def likely_type(path: Path, vocab_size: int | None) -> str | None:
    """The type of a .bin file without a header: the widest in which it begins with valid ids.

    Narrow ids that are read as wide ones join into huge numbers. The other way round, every id
    would look valid, and most would be 0.
    """
    with path.open("rb") as file:
        start = file.read(_SAMPLE_BYTES)
    if path.suffix == ".npy" or int.from_bytes(start[:4], "little") in _LLM_C_MAGIC:
        return None
    for name in ("int64", "uint32"):
        if start and path.stat().st_size % np.dtype(name).itemsize == 0:
            ids = np.frombuffer(start, dtype=name)
            if ids.min() >= 0 and 0 < ids.max() < max(vocab_size or 0, _LARGEST_VOCABULARY):
                return name
    return None


def flat_file(path: Path, dtype: str | None, seq_len: int) -> tuple[Ragged, int]:
    """A token file as rows of `seq_len`, and its largest id."""
    try:
        tokens = _map(path, dtype)
    except (ValueError, OSError) as error:
        raise BadInput(f"{path} is not a flat file of token ids: {error}") from None
    rows = len(tokens) // seq_len
    if rows == 0:
        raise BadInput(f"{path} has {len(tokens):,} tokens, fewer than seq_len={seq_len}.")
    lowest, highest = cached_json(path, ["range", dtype], lambda: _extremes(path, dtype))
    if lowest < 0:
        raise BadInput(f"{path} holds the negative id {lowest}; check data.dtype.")
    return Ragged(tokens, np.arange(rows) * seq_len, np.full(rows, seq_len)), highest


def _extremes(path: Path, dtype: str | None) -> list[int]:
    lowest = highest = 0
    for start in range(0, len(_map(path, dtype)), _PIECE_TOKENS):
        # The file is mapped anew for each piece, so that the pages already read are let go.
        piece = _map(path, dtype)[start : start + _PIECE_TOKENS]
        lowest, highest = min(lowest, int(piece.min())), max(highest, int(piece.max()))
    return [lowest, highest]


def _map(path: Path, dtype: str | None) -> np.ndarray:
    offset = 0
    if path.suffix == ".npy":
        tokens = np.load(path, mmap_mode="r", allow_pickle=False)
        if tokens.dtype.kind not in "iu":
            raise ValueError(f"it holds {tokens.dtype}, not integers")
    else:
        magic = np.fromfile(path, dtype="<i4", count=1)
        stated = _LLM_C_MAGIC.get(int(magic[0])) if len(magic) else None
        offset = _LLM_C_HEADER_BYTES if stated else 0
        tokens = np.memmap(path, dtype=stated or dtype or "uint16", mode="r", offset=offset)
    if dtype not in (None, tokens.dtype.name):
        raise ValueError(f"its header says {tokens.dtype}, but data.dtype={dtype}")
    return np.asarray(tokens).reshape(-1)
