"""Amounts of memory, as people write and read them."""

import re
from dataclasses import dataclass
from decimal import ROUND_UP, Context, Decimal

from sweep.base.errors import BadInput

KIB = 2**10
MIB = 2**20
GIB = 2**30
_UNITS = {
    "b": 1,
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
    "kib": KIB,
    "mib": MIB,
    "gib": GIB,
    "tib": 2**40,
}
# A number and its unit, such as "16GiB", "1.5 GB" or "80%".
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


def format_size(size_bytes: float) -> str:
    if size_bytes >= GIB:
        unit, name, digits = GIB, "GiB", 2
    elif size_bytes >= MIB:
        unit, name, digits = MIB, "MiB", 1
    else:
        unit, name, digits = KIB, "KiB", 1
    return f"{size_bytes / unit:.{digits}f} {name}"


def format_estimate(size_bytes: float) -> str:
    """A predicted size is good to two digits at best. It is rounded up, to be safe as a cap."""
    amount, unit = format_size(size_bytes).split()
    return f"about {Context(prec=2, rounding=ROUND_UP).create_decimal(amount):f} {unit}"


def describe_need(need_bytes: float, cap_bytes: float) -> str:
    need, cap = format_size(need_bytes), format_size(cap_bytes)
    if need == cap:  # rounding hides the difference
        need = f"just over {need}"
    return f"needs {need}, and the cap is {cap}."
