"""Read, restore and seed the random generators of Python, NumPy and torch in one way."""

import contextlib
import pickle
import random
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch


def _numpy_kinds() -> tuple[type, ...]:
    """A script that has not imported NumPy's generators has none."""
    module = sys.modules.get("numpy.random")
    return (module.RandomState, module.Generator) if module else ()


def is_generator(value: Any) -> bool:
    kind = type(value)
    has_state = issubclass(kind, (random.Random, torch.Generator, *_numpy_kinds()))
    return has_state and not issubclass(kind, random.SystemRandom)


def global_generators() -> list[Any]:
    """Those of the host. A DataLoader seeds them anew in each worker."""
    numpy = sys.modules.get("numpy")
    return [random._inst, *([numpy.random.mtrand._rand] if numpy else []), torch.default_generator]


def _bits_of(generator: Any) -> Any:
    """Of either of NumPy's kinds."""
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return bytes(generator.get_state().tolist())
    if isinstance(generator, random.Random):
        return pickle.dumps(generator.getstate())
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(
        generator.get_state(legacy=False) if is_legacy else _bits_of(generator).state
    )


def restore(generator: Any, state: bytes) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif isinstance(generator, random.Random):
        generator.setstate(pickle.loads(state))
    elif hasattr(generator, "set_state"):
        generator.set_state(pickle.loads(state))
    else:
        _bits_of(generator).state = pickle.loads(state)


def reseed(generator: Any, seed: int) -> None:
    """`seed` is below 2**32."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    else:
        bits = _bits_of(generator)
        bits.state = type(bits)(seed).state


@contextlib.contextmanager
def keeping_state(generators: Sequence[Any]) -> Iterator[None]:
    states = list(map(state_of, generators))
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            restore(generator, state)
