"""Read, restore and seed the random generators of Python, NumPy and torch in one way."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_NUMPY = (np.random.RandomState, np.random.Generator)


def is_generator(value: Any) -> bool:
    kind = type(value)
    has_state = issubclass(kind, (random.Random, torch.Generator, *_NUMPY))
    return has_state and not issubclass(kind, random.SystemRandom)


def global_generators() -> list[Any]:
    """Those of the host. A DataLoader seeds them anew in each worker."""
    return [random._inst, np.random.mtrand._rand, torch.default_generator]


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().numpy())
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return pickle.dumps(generator.get_state(legacy=False))
    return pickle.dumps(generator.getstate())


def _restore(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = pickle.loads(state)
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(pickle.loads(state))
    else:
        generator.setstate(pickle.loads(state))


def reseed(generator: Any, seed: int) -> None:
    """`seed` is below 2**32."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, _NUMPY):
        bits = getattr(generator, "bit_generator", None) or generator._bit_generator
        bits.state = type(bits)(seed).state
    else:
        generator.seed(seed)


@contextlib.contextmanager
def keeping_state(generators: Sequence[Any]) -> Iterator[None]:
    states = list(map(state_of, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            _restore(generator, state)
