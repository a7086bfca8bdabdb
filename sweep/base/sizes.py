"""Amounts of memory, as people write and read them."""

import math
import re
from dataclasses import dataclass
from decimal import Decimal

from sweep.base.errors import BadInput

GIB = 2**30
_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_AMOUNT = re.compile(r"\s*([0-9]+\.?[0-9]*|\.[0-9]+)\s*([a-zA-Z]+|%)\s*")


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a share of a device's memory."""

    amount: float
    is_share: bool

    def bytes_of(self, total_bytes: int) -> int:
        return int(self.amount * total_bytes if self.is_share else self.amount)


def parse_size(text: object, key: str, *, allow_zero: bool = False) -> Size:
    match = _AMOUNT.fullmatch(str(text))
    unit = match[2].lower() if match else ""
    if match is None or unit not in {*_UNITS, "%"}:
        raise BadInput(
            f"{key}={text} needs a positive number and a unit; write 16GiB, 16GB, 500MiB or 80%."
        )
    number = Decimal(match[1])
    if unit == "%" and number > 100:
        raise BadInput(f"{key}={text} is more than the device has; use at most 100%.")
    amount = float(number / 100) if unit == "%" else int(number * _UNITS[unit])
    if amount == 0 and not allow_zero:
        raise BadInput(f"{key}={text} leaves no memory; use a size above zero.")
    return Size(amount, is_share=unit == "%")


def format_size(size_bytes: float, *, round_up: bool = False) -> str:
    if size_bytes >= GIB:
        unit, name, digits = GIB, "GiB", 2
    elif size_bytes >= 2**20:
        unit, name, digits = 2**20, "MiB", 1
    else:
        unit, name, digits = 2**10, "KiB", 1
    amount = size_bytes / unit
    if round_up:
        amount = math.ceil(amount * 10**digits) / 10**digits
    return f"{amount:.{digits}f} {name}"


def describe_need(need_bytes: float, cap_bytes: float) -> str:
    need, cap = format_size(need_bytes), format_size(cap_bytes)
    return f"needs {'just over ' * (need == cap)}{need}, and the cap is {cap}."
