"""The rows of a data file, whatever holds them. No file is ever in memory whole."""

import csv
import gzip
import itertools
import json
import os
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from sweep.base.errors import BadInput, optional_import
from sweep.base.text import decoded
from sweep.catalog.data_files import kind_of
from sweep.loop.data.files import jsonl

Row = tuple[str, dict[str, Any]]  # where it stands, for messages, and its values by column
_MAGIC = {b"PAR1": "parquet", b"\xff\xff\xff\xff": "arrow"}
_GZIP_MAGIC = b"\x1f\x8b"
_ARROW_ROWS = 256  # are turned into Python objects at a time
_BUFFER_BYTES = 2**20
_SEPARATORS = ",;\t|"
_HEADER_LINES = 20  # a title and empty rows may stand above a CSV's header


class Container:
    """`known` are the columns to look for, in lower case.

    Attributes:
        share_read: A function that says how much of the file `rows` has given.
    """

    def __init__(self, path: Path, known: Collection[str], *, always_jsonl: bool) -> None:
        self._path, self._known, self._always_jsonl = path, known, always_jsonl
        self.share_read = lambda: 0.0
        self._opener: Any = open

    def rows(self) -> Iterator[Row]:
        path = self._path
        try:
            with path.open("rb") as file:
                start = file.read(4)
            kind = _MAGIC.get(start) or kind_of(path) or ""
            self._opener = gzip.open if start.startswith(_GZIP_MAGIC) else open
            if self._always_jsonl and kind in _MAGIC.values():
                raise BadInput(f"{path} is a {kind.capitalize()} file; use data=file.")
            if self._always_jsonl:
                yield from self._text_rows("jsonl")
            elif kind in _MAGIC.values():
                yield from self._arrow_rows(kind)
            elif kind:
                yield from self._text_rows(kind)
            else:
                raise BadInput(
                    f"{path}: its name must end in .jsonl, .json, .parquet, .csv or .txt, to say "
                    "what it is. A flat file of ids is for data=tokens."
                )
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"Cannot read {path}: {error}") from None

    def _is_known(self, name: object) -> bool:
        return str(name).strip().lower() in self._known

    def _open(self) -> IO[str]:
        try:
            return decoded(self._opener(self._path, "rb"), errors="surrogateescape")
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"Cannot read {self._path} after line 0: {error}") from None

    def _text_rows(self, kind: str) -> Iterator[Row]:
        path, size = self._path, max(1, self._path.stat().st_size)
        with self._open() as file:
            self.share_read = lambda: os.lseek(file.fileno(), 0, os.SEEK_CUR) / size
            if kind == "csv":
                yield from self._csv_rows(jsonl.lines(file, path))
            elif kind == "text":
                for number, line in enumerate(jsonl.lines(file, path), start=1):
                    if line.strip():
                        yield f"{path}, line {number}", {"text": line.rstrip()}
            elif kind == "jsonl" or self._has_an_object_on_each_line():
                yield from jsonl.objects(file, path)
            else:
                yield from self._json_rows(file)

    def _has_an_object_on_each_line(self) -> bool:
        """The name does not tell, since `datasets` writes JSONL to .json."""
        with self._open() as file:
            lines = iter(lambda: file.readline(jsonl.MAX_LINE_CHARACTERS), "")
            texts = list(itertools.islice(filter(str.strip, lines), 2))
        try:
            first = json.loads(texts[0]) if texts else {}
        except (ValueError, RecursionError):
            return ".jsonl" in self._path.name.lower() and not texts[0].startswith(("[", "{\n"))
        return isinstance(first, dict) and (len(texts) != 1 or any(map(self._is_known, first)))

    def _json_rows(self, file: IO[str]) -> Iterator[Row]:
        """A list of objects, an object with one such list, or objects one after another."""
        ijson = optional_import("ijson", "data")
        try:
            with self._open() as start:
                prefix = self._prefix_of_examples(ijson.parse(_Utf8(start)))
            items = ijson.items(_Utf8(file), prefix, use_float=True, multiple_values=True)
            for number, item in enumerate(items, start=1):
                values = item if isinstance(item, dict) else {"text": item}
                yield f"{self._path}, example {number}", values
        except UnicodeError:
            raise BadInput(f"{self._path} is not UTF-8; save it as UTF-8.") from None
        except ijson.JSONError as error:
            reason = " ".join(str(error).split())
            raise BadInput(f"{self._path} is not valid JSON: {reason}") from None

    def _prefix_of_examples(self, events: Iterator[tuple[str, str, Any]]) -> str:
        for prefix, event, value in events:
            if (prefix, event) == ("", "start_array"):
                return "item"
            may_hold_examples = not prefix or prefix.split(".")[1:] == ["item"]
            if may_hold_examples and event == "map_key" and self._is_known(value):
                return prefix
            if (prefix, event) == ("", "end_map"):
                break
        return ""

    def _csv_rows(self, lines: Iterator[str]) -> Iterator[Row]:
        csv.field_size_limit(jsonl.MAX_LINE_CHARACTERS)
        above, header, separator, names = self._csv_header(lines)
        # A cell's first space may be part of its text, unless the header has such spaces too.
        is_spaced = f"{separator} " in header
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
        try:
            for cells in reader:
                place = f"{self._path}, line {above + reader.line_num}"
                if not "".join(cells).strip():
                    continue
                if len(cells) < len(names) or any(cells[len(names) :]):
                    raise BadInput(
                        f"{place} has {len(cells)} cells, and the header has {len(names)}. "
                        f"Put quotes around text that holds {separator!r} or a line break."
                    )
                yield place, dict(zip(names, cells, strict=False))
        except csv.Error as error:
            place = f"{self._path}, line {above + reader.line_num}"
            raise BadInput(f"{place}: {error}. Check its quotes.") from None

    def _csv_header(self, lines: Iterator[str]) -> tuple[int, str, str, list[str]]:
        """The first line that names a known column: its number, text, separator and names."""
        seen = []
        for number, line in enumerate(itertools.islice(lines, _HEADER_LINES), start=1):
            seen.append(line.strip())
            separator = max(_SEPARATORS, key=line.count)
            cells = csv.reader([line], delimiter=separator, skipinitialspace=True)
            names = [name.strip() for name in next(cells, [])]
            known = [name.lower() for name in names if self._is_known(name)]
            if len(set(known)) < len(known):
                raise BadInput(f"{self._path}, line {number}: a column is named twice.")
            if known:
                return number, line, separator, names
        raise BadInput(
            f"{self._path} has no header that names a known column, such as text; name one with "
            f"data.field. It begins: {next(filter(None, seen), '')[:200]}"
        )

    def _arrow_rows(self, kind: str) -> Iterator[Row]:
        arrow, path, done = optional_import("pyarrow", "data"), self._path, 0
        try:
            with self._opener(path, "rb") as file:
                if kind == "parquet":
                    table = optional_import("pyarrow.parquet", "data").ParquetFile(
                        file, buffer_size=_BUFFER_BYTES, pre_buffer=False
                    )
                    self.share_read = lambda: done / max(1, table.metadata.num_rows)
                    batches = table.iter_batches(_ARROW_ROWS, use_threads=False)
                else:
                    self.share_read = lambda: file.tell() / path.stat().st_size
                    batches = arrow.ipc.open_stream(file)
                for batch in batches:
                    for row in batch.to_pylist():
                        done += 1
                        if any(value is not None for value in row.values()):
                            yield f"{path}, row {done}", row
        except arrow.ArrowException as error:
            raise BadInput(f"{path} is not a whole {kind.capitalize()} file: {error}") from None


class _Utf8:
    """ijson reads only UTF-8 bytes."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file

    def read(self, size: int) -> bytes:
        return self._file.read(size).encode()
