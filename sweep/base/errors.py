"""The failures that users are told about in one sentence, without a traceback."""

import difflib
import sys
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

_MAX_LISTED_OPTIONS = 40  # a longer list of choices would bury the error itself


class BadInput(ValueError):
    """A setting or a file is wrong. The command exits with 2."""


class Unsupported(RuntimeError):
    """A valid setting that this machine or this model cannot run."""


class RunError(RuntimeError):
    """The run cannot go on, through no fault of its settings. The command exits with 1."""


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest of `known`, or lists them."""
    options = sorted(known)
    if close := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {close[0]}?"
    if len(options) > _MAX_LISTED_OPTIONS:
        return ""
    return f"Choose from {', '.join(options)}."


def install_hint(package: str, extra: str) -> str:
    return (
        f"{package} is not installed; run `pip install {package}`, "
        f"or install stepsweep with its `{extra}` extra."
    )


def optional_import(module: str, extra: str) -> ModuleType:
    """Import a package of an optional extra, or say how to get it."""
    package = module.partition(".")[0]
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise Unsupported(install_hint(package, extra)) from None


def refuse_other_systems() -> None:
    if sys.platform != "linux":
        raise RunError(
            "stepsweep measures on Linux only, which on Windows means WSL 2. "
            "`sweep report` and `sweep compare` need no measuring."
        )
