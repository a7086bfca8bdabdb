"""Let a trainer begin again for the next order, from the state in which it first began."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from sweep.script import link
from sweep.trial.state.random_state import global_generators, restore, state_of

T = TypeVar("T")
_DICTS = (dict, OrderedDict)  # a module keeps its parts and its hooks in these


def for_each_order(
    train: Callable[[], T], owners: Callable[[], Iterable[Any]], reset: Callable[[], None]
) -> T:
    """`owners` get back their attributes or items, and the dicts among those theirs.

    The weights are not restored: a step takes as long with any.
    """
    from sweep.script.training import training  # deferred: the script may only import its trainer

    if not link.order().may_go_on:
        return train()
    saved = [(each, _items(each).copy()) for each in owners() if each is not None]
    saved += [
        (part, part.copy()) for _, items in saved for part in items.values() if type(part) in _DICTS
    ]
    generators = [*global_generators(), *torch.cuda.default_generators]
    states = list(map(state_of, generators))

    def begin_again() -> None:
        for owner, items in saved:
            _items(owner).clear()
            _items(owner).update(items)
        for generator, state in zip(generators, states, strict=True):
            restore(generator, state)
        reset()

    return training().repeat(train, begin_again)


def _items(owner: Any) -> Any:
    return owner if type(owner) in _DICTS else vars(owner)
