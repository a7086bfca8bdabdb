"""Let a trainer begin again for the next order, from the state in which it first began."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from sweep.script import link
from sweep.trial.state.random_state import global_generators, restore, state_of

T = TypeVar("T")
_DICTS = (dict, OrderedDict)  # a module keeps its parts and its hooks in these


def for_each_order(train: Callable[[], T], owners: Sequence[Any], reset: Callable[[], None]) -> T:
    """`owners` get back their attributes, and the items of those that are dicts. Weights do not."""
    from sweep.script.training import training  # deferred: the script may only import its trainer

    if not link.order().may_go_on:
        return train()
    parts = [part for each in owners for part in vars(each).values() if type(part) in _DICTS]
    items = [(each, dict(each)) for each in parts]
    attributes = [(each, dict(vars(each))) for each in owners]
    generators = [*global_generators(), *torch.cuda.default_generators]
    states = list(map(state_of, generators))

    def begin_again() -> None:
        for now, saved in (*items, *((vars(each), saved) for each, saved in attributes)):
            now.clear()
            now.update(saved)
        for generator, state in zip(generators, states, strict=True):
            restore(generator, state)
        reset()

    return training().repeat(train, begin_again)
