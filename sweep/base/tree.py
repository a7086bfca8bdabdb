"""Nested dictionaries, addressed by dotted keys."""

from collections.abc import Collection
from typing import Any


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def lookup(tree: dict[str, Any], key: str, default: Any = None) -> Any:
    node: Any = tree
    for part in key.split("."):
        if not isinstance(node, dict) or part not in node:
            return default
        node = node[part]
    return node


def differences(old: dict[str, Any], new: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    """An empty group counts as an absent one."""
    before, after = ({k: v for k, v in flatten(tree).items() if v != {}} for tree in (old, new))
    return {
        key: (before.get(key), after.get(key))
        for key in before | after
        if before.get(key) != after.get(key)
    }


def without(tree: dict[str, Any], keys: Collection[str], prefix: str = "") -> dict[str, Any]:
    """A copy that lacks the dotted `keys`."""
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in tree.items()
        if f"{prefix}{key}" not in keys
    }


def is_under(key: str, *names: str) -> bool:
    """Whether `key` is one of `names`, or a part of one. Hydra's groups part with a slash."""
    return any(key == name or key.startswith((f"{name}.", f"{name}/")) for name in names)
