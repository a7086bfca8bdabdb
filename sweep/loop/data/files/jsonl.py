"""Read a file that has one JSON object on each line, or one text."""

import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from sweep.base.errors import BadInput

MAX_LINE_CHARACTERS = 2**24  # so that a file without line breaks is never read whole


def lines(file: IO[str], path: Path) -> Iterator[str]:
    """`file` must let bytes that do not decode through as surrogates, so their line is known."""
    number = 0
    try:
        while line := file.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line) > MAX_LINE_CHARACTERS:
                raise BadInput(
                    f"{path}, line {number}: it is longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters."
                )
            if not line.isascii():
                line.encode()
            yield line.lstrip("\ufeff")
    except UnicodeError:
        raise BadInput(f"{path}, line {max(number, 1)}: not UTF-8; save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise BadInput(f"Cannot read {path} after line {number}: {error}") from None


def objects(file: IO[str], path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The place and the object of each line that is not blank."""
    for number, line in enumerate(lines(file, path), start=1):
        if not (text := line.strip()):
            continue
        try:
            example = json.loads(text)
            if not isinstance(example, dict):
                raise ValueError(f"it holds a {type(example).__name__}")
        except (ValueError, RecursionError) as error:
            reason = str(error)
            if isinstance(error, json.JSONDecodeError):
                reason = f"{error.msg} at column {error.colno}"
            other = " For JSON, CSV or plain text, use data=file." if number == 1 else ""
            raise BadInput(
                f"{path}, line {number}: {reason}. Each line must be one JSON object.{other}"
            ) from None
        yield f"{path}, line {number}", example
