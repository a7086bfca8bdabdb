"""The oldest versions of the libraries that stepsweep can work with in a script."""

import re
import sys

from sweep.base.errors import BadInput
from sweep.script import link

_OLDEST = {
    "torch": (2, 6),
    "transformers": (4, 51),
    "lightning": (2, 2),
    "pytorch_lightning": (2, 2),
}


def is_too_old(package: str) -> bool:
    numbers = re.findall(r"\d+", sys.modules[package].__version__)
    return tuple(map(int, numbers[:2])) < _OLDEST[package]


def refuse_if_too_old(package: str) -> None:
    if is_too_old(package):
        found, needed = sys.modules[package].__version__, ".".join(map(str, _OLDEST[package]))
        link.give_up(
            BadInput(f"The script has {package} {found}, and stepsweep needs {needed} or later.")
        )
