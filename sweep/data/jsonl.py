"""Scan a JSONL file once into memory-mapped columns of token ids."""

import array
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from sweep.base.errors import BadInput
from sweep.base.text import open_text
from sweep.data.cache import cached_folder
from sweep.data.collate import IGNORED
from sweep.data.columns import Ragged
from sweep.data.tokenizer import Tokenizer

MAX_LINE_CHARACTERS = 2**24  # so that a file without line breaks is never read whole
_PENDING_CHARACTERS = 2**19  # text is tokenized in batches of about this size
_FIELDS = ("input_ids", "text")  # tried in this order where data.field is not set
# An error message quotes at most this much of a bad line.
_QUOTED_KEYS = 10
_QUOTED_CHARACTERS = 40


@dataclass(frozen=True)
class Scanned:
    column: Ragged
    largest_id: int
    largest_id_line: int
    had_text: bool


def scan(
    path: Path, field: str | None, label_field: str | None, tokenizer: Tokenizer
) -> list[Scanned]:
    """The inputs, and the labels if there is a `label_field`."""
    fields = [field, label_field] if label_field else [field]
    folder, summaries = cached_folder(
        path,
        ["jsonl", fields, tokenizer.identity()],
        lambda folder: _write_columns(path, fields, tokenizer, folder),
    )
    columns = []
    for number, summary in enumerate(summaries):
        lengths = np.fromfile(folder / f"{number}.lengths", dtype=np.int32).astype(np.int64)
        tokens = np.asarray(np.memmap(folder / f"{number}.tokens", dtype=np.int32, mode="r"))
        columns.append(Scanned(Ragged(tokens, lengths.cumsum() - lengths, lengths), **summary))
    return columns


def _write_columns(
    path: Path, fields: list[str | None], tokenizer: Tokenizer, folder: Path
) -> list[dict[str, Any]]:
    writers = [_Writer(folder / str(number), tokenizer) for number in range(len(fields))]
    pending = 0
    for line, size, example in _objects(path):
        for writer, field in zip(writers, fields, strict=True):
            is_label = writer is not writers[0]
            writer.pending.append((line, _value(example, field, is_label, f"{path}, line {line}")))
        pending += size
        if pending > _PENDING_CHARACTERS:
            pending = 0
            for writer in writers:
                writer.flush()
    for writer in writers:
        writer.flush()
    if not all(writer.tokens_written for writer in writers):
        raise BadInput(f"{path} has no examples with tokens.")
    return [writer.summary for writer in writers]


def _objects(path: Path) -> Iterator[tuple[int, int, dict[str, Any]]]:
    """For each line that is not blank: its number, its length in characters, and its object."""
    number = 0
    try:
        with open_text(path, errors="surrogateescape") as file:
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if len(line) > MAX_LINE_CHARACTERS:
                    raise ValueError(
                        f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters"
                    )
                if text := line.strip().lstrip("\ufeff"):
                    yield number, len(line), _parse(text)
    except UnicodeError:
        raise BadInput(f"{path}, line {max(number, 1)}: not UTF-8; save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        reason = str(error)
        if isinstance(error, json.JSONDecodeError):
            reason = f"{error.msg} at column {error.colno}"
        raise BadInput(
            f"{path}, line {number}: {reason}. Each line must be one JSON object."
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path} after line {number}: {error}") from None


def _parse(text: str) -> dict[str, Any]:
    if not text.isascii():
        # Bytes that did not decode were let through as surrogates. Encoding raises on them here,
        # where the number of their line is known.
        text.encode()
    example = json.loads(text)
    if not isinstance(example, dict):
        raise ValueError(f"it holds a {type(example).__name__}")
    return example


def _value(example: dict[str, Any], field: str | None, is_label: bool, where: str) -> Any:
    name = field or next((name for name in _FIELDS if name in example), None)
    if name is None or name not in example:
        key = "data.label_field" if is_label else "data.field"
        raise BadInput(
            f"{where}: there is no {field or 'input_ids or text'}; "
            f"set {key} to one of {', '.join(list(example)[:_QUOTED_KEYS]) or 'its keys'}."
        )
    value = example[name]
    if isinstance(value, str) and name != "input_ids":
        return value
    if is_label and type(value) is int:
        value = [value]
    if isinstance(value, list) and set(map(type, value)) <= {int}:
        try:
            ids = np.frombuffer(array.array("i", value), dtype=np.int32)
        except OverflowError:
            raise BadInput(f"{where}: {name} holds an id that is too large.") from None
        negative = ids < 0
        if is_label:
            negative &= ids != IGNORED
        if not negative.any():
            return ids
    or_text = "" if name == "input_ids" else ", or text"
    raise BadInput(
        f"{where}: {name} must be a list of whole numbers from 0 up{or_text}, "
        f"not {json.dumps(value)[:_QUOTED_CHARACTERS]}."
    )


class _Writer:
    """Appends one field's ids and lengths to two files, a batch of lines at a time."""

    def __init__(self, stem: Path, tokenizer: Tokenizer) -> None:
        self._stem, self._tokenizer = stem, tokenizer
        self.pending: list[tuple[int, Any]] = []
        self.tokens_written = 0
        self.summary: dict[str, Any] = {"largest_id": 0, "largest_id_line": 0, "had_text": False}

    def flush(self) -> None:
        if not self.pending:
            return
        texts = [value for _, value in self.pending if isinstance(value, str)]
        encoded = iter(self._tokenizer.encode(texts) if texts else ())
        rows = [
            np.asarray(next(encoded), dtype=np.int32) if isinstance(value, str) else value
            for _, value in self.pending
        ]
        tokens, lengths = np.concatenate(rows), np.array([len(row) for row in rows], np.int32)
        if len(tokens) and tokens.max() > self.summary["largest_id"]:
            row = np.searchsorted(lengths.cumsum(), tokens.argmax(), side="right")
            self.summary.update(largest_id=int(tokens.max()), largest_id_line=self.pending[row][0])
        self.summary["had_text"] |= bool(texts)
        for suffix, values in ((".tokens", tokens), (".lengths", lengths)):
            with self._stem.with_suffix(suffix).open("ab") as file:
                file.write(values.tobytes())
        self.tokens_written += len(tokens)
        self.pending.clear()
