"""Find out whether a data set gives the same data when loader workers each have a copy of it.

A copy starts from the same state as all the others, and again in each epoch. So the data set's own
generators must be seeded anew in each worker. A data set with other state, such as a counter,
cannot be given other workers at all.
"""

import contextlib
import ctypes
import functools
import hashlib
import io
import pickle
import zlib
from collections.abc import Callable, Sized
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from sweep.trial.state.forking import Positions, can_have_workers, in_a_copy, position_in
from sweep.trial.state.random_state import global_generators, is_generator, reseed, state_of
from sweep.trial.state.references import DEPTH, counters_in, reachable

_FETCHES = 3  # the first may fill a cache or open a file, so two more are compared
FETCH_SECONDS = 60
_EXAMPLES = 2  # enough for a batch, to see what reading one does
Collate = Callable[[Any], Any]


class Findings(NamedTuple):
    held_by: str | None = None  # why its workers must stay as they are
    # The places, in `generators_in`, of generators that only set something up on first use.
    # Seeding those anew would give each worker another split or order of the data.
    setup_generators: frozenset[int] = frozenset()
    # It reads from a file that is open already, whose position all workers would share.
    shares_a_file: bool = False

    @property
    def obstacle(self) -> str | None:
        """To starting workers now. A file that each worker would open for itself is none."""
        shared = "its data set reads from one open file, whose position the workers would share"
        return self.held_by or (shared if self.shares_a_file else None)


def generators_in(*roots: Any, depth: int = DEPTH) -> list[Any]:
    shared = set(map(id, global_generators()))
    found = {id(each): each for _, each in reachable(roots, depth) if is_generator(each)}
    return [each for key, each in found.items() if key not in shared]


def first_indices(dataset: Any, is_batched: bool) -> list[int] | int:
    length = len(dataset) if isinstance(dataset, Sized) else _EXAMPLES
    return list(range(min(_EXAMPLES, length))) if is_batched else 0


def examine(dataset: Any, collate: Collate, is_batched: bool = True) -> Findings:
    """Load one batch a few times in a copy of this process, which leaves the data set as it is."""
    if not can_have_workers():
        return Findings("it trains in a daemon process, which cannot start workers")
    indices = first_indices(dataset, is_batched)
    digests, findings = _in_a_copy(dataset, collate, indices)
    if findings.held_by or len(set(digests[1:])) == 1:
        return findings
    # Numbers from the system's entropy differ in every copy, and are no state.
    if _in_a_copy(dataset, collate, indices)[0] == digests:
        return Findings(held_by="its data set gives another example each time that it is read")
    return findings


@dataclass
class Reseed:
    """A `worker_init_fn` that seeds a data set's own generators, and then calls the script's."""

    roots: tuple[Any, ...]
    findings: Findings
    then: Callable[[int], None] | None = None

    def __call__(self, worker: int) -> None:
        reseed_own(generators_in(*self.roots), self.findings, torch.initial_seed())
        if self.then:
            self.then(worker)


def reseed_own(generators: list[Any], findings: Findings, *seed: int) -> None:
    for place, generator in enumerate(generators):
        if place not in findings.setup_generators:
            reseed(generator, zlib.crc32(repr((place, seed)).encode()))


def _in_a_copy(dataset: Any, collate: Collate, indices: Any) -> tuple[list[str], Findings]:
    try:
        return in_a_copy(functools.partial(_fetch, dataset, collate, indices), FETCH_SECONDS)
    except TimeoutError:
        return [], Findings(f"its data set gave no batch within {FETCH_SECONDS} s in a worker")
    except EOFError:
        return [], Findings("its data set crashes in a worker")


def _fetch(
    dataset: Any, collate: Collate, indices: Any, positions: Positions
) -> tuple[list[str], Findings]:
    generators = [*generators_in(dataset, collate), *global_generators()]
    digests, numbers, drawn = [], [], []
    readers = (
        each for _, each in reachable((dataset, collate)) if issubclass(type(each), io.IOBase)
    )
    shares_a_file = any(_descriptor_of(each) in positions for each in readers)
    try:
        for _ in range(_FETCHES):
            reseed_own(generators, Findings())
            before = list(map(state_of, generators))
            digests.append(_digest(collate(examples_at(dataset, indices))))
            after = map(state_of, generators)
            drawn.append({place for place, now in enumerate(after) if now != before[place]})
            numbers.append(counters_in(dataset, collate))
    except Exception as error:
        return [], Findings(f"its data set fails in a worker ({type(error).__name__})")
    counters = (path for path in numbers[0] if len({n.get(path) for n in numbers}) == _FETCHES)
    name = next(counters, "").rpartition(".")[2]
    held_by = f"its data set counts in `{name}`, which each worker would do anew" if name else None
    shares_a_file |= any(position_in(file) not in (None, old) for file, old in positions.items())
    return digests, Findings(held_by, frozenset(drawn[0] - drawn[-1]), shares_a_file)


def _descriptor_of(reader: io.IOBase) -> int | None:
    with contextlib.suppress(OSError, ValueError):
        return reader.fileno()
    return None


def examples_at(dataset: Any, indices: Any) -> Any:
    """`indices` is a list, or one index where the loader makes no batches."""
    if not isinstance(indices, list):
        return dataset[indices]
    fetch_many = getattr(dataset, "__getitems__", None)
    return fetch_many(indices) if fetch_many else [dataset[index] for index in indices]


def _digest(batch: Any) -> str:
    digest = hashlib.sha256()
    for _, value in reachable([batch]):
        if isinstance(value, torch.Tensor):
            value = value.detach().to_dense().flatten().contiguous().view(torch.uint8).cpu()
            digest.update(ctypes.string_at(value.data_ptr(), len(value)))
        elif type(value).__module__ == "numpy" or isinstance(value, int | float | str | bytes):
            digest.update(pickle.dumps(value))
    return digest.hexdigest()
