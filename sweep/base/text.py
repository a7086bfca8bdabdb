"""Text as people save it (a byte order mark, UTF-16, gzip), and as it is safe to show."""

import gzip
import io
import json
import re
import textwrap
from pathlib import Path
from typing import IO, Any

from sweep.base.errors import BadInput

WIDTH = 100  # columns; all results and progress fit them
_GZIP_MAGIC = b"\x1f\x8b"  # every gzip file begins with these bytes (RFC 1952)
_ENCODING_BYTES = 4  # the longest byte order mark, and all that `json.detect_encoding` looks at
# Control characters other than tab and newline, and surrogates, which UTF-8 cannot encode.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def open_text(path: Path | str, errors: str = "strict") -> IO[str]:
    """Open a file of UTF-8, UTF-16 or UTF-32, gzipped or not, to be read as a stream.

    The content decides how the file is read. Its name plays no part.
    """
    with open(path, "rb") as plain:
        zipped = plain.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    raw: Any = gzip.open(path) if zipped else open(path, "rb")  # noqa: SIM115
    start = raw.peek(_ENCODING_BYTES)[:_ENCODING_BYTES]  # `peek` may give more than was asked
    # Without a byte order mark, JSON's rule needs an ASCII character first. YAML has one too.
    return io.TextIOWrapper(raw, encoding=json.detect_encoding(start), errors=errors)


def read_text(path: Path | str) -> str:
    try:
        with open_text(path) as file:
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


def wrapped(line: str, width: int = WIDTH) -> str:
    """Later lines are indented. No word is broken, so that paths and settings can be copied."""
    indent = " " * (len(line) - len(line.lstrip()) + 4)
    options: dict[str, Any] = {"break_long_words": False, "break_on_hyphens": False}
    return textwrap.fill(line, width, subsequent_indent=indent, **options)
