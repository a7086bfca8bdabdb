"""Text as people save it, in UTF-8, UTF-16 or UTF-32, and as it is safe to show."""

import io
import json
import re
import shutil
import textwrap
from pathlib import Path
from typing import IO, Any

from sweep.base.errors import BadInput

WIDTH = 100  # columns; all results and progress fit them
# Control characters other than tab and newline, and surrogates, which UTF-8 cannot encode.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def decoded(file: Any, errors: str = "strict") -> IO[str]:
    """A buffered file of bytes, as a stream of text."""
    return io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), errors)


def read_text(path: Path | str) -> str:
    try:
        with open(path, "rb") as raw, decoded(raw) as file:
            return file.read()
    except UnicodeError as error:
        raise BadInput(f"{path} is neither UTF-8 nor UTF-16 ({error}); save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from None


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that a terminal only shows it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def width_of(stream: IO[str]) -> int:
    return min(WIDTH, shutil.get_terminal_size().columns) if stream.isatty() else WIDTH


def wrapped(line: str, width: int) -> str:
    """Later lines are indented. No word is broken, so that paths and settings can be copied."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(line, width, subsequent_indent=indent, **options)
