"""Text as people save it (a byte order mark, UTF-16, gzip), and as it is safe to show."""

import codecs
import gzip
import io
import re
from pathlib import Path
from typing import IO, Any

from sweep.base.errors import BadInput

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def open_text(path: Path | str, errors: str = "strict") -> IO[str]:
    with open(path, "rb") as plain:
        zipped = plain.read(2) == b"\x1f\x8b"
    raw: Any = gzip.open(path) if zipped else open(path, "rb")  # noqa: SIM115
    return io.TextIOWrapper(raw, encoding=_encoding(raw.peek(4)[:4]), errors=errors)


def read_text(path: Path | str) -> str:
    try:
        with open_text(path) as file:
            return file.read()
    except UnicodeError as error:
        raise BadInput(f"{path} is neither UTF-8 nor UTF-16 ({error}); save it as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror or error}.") from None


def _encoding(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # JSON and YAML begin with an ASCII character, which UTF-16 pairs with a zero byte.
    if start[1:2] == b"\0":
        return "utf-16-le"
    return "utf-16-be" if start[:1] == b"\0" else "utf-8-sig"


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that a terminal only shows it."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
