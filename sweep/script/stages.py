"""A script may go on to train other things. Settings were checked only for what it began with."""

import contextlib
import hashlib
import sys

from sweep.script import link

_SHORTEST_TRAINING = 4  # steps; what ends sooner is not yet the script's real training
_FOLDER = link.SCRATCH / "first-stage"  # it tells a real run's later processes


class Stages:
    def __init__(self) -> None:
        self.steps = 0  # under the current order
        self._first_kinds: set[str] = set()

    @property
    def has_begun(self) -> bool:
        return self.steps >= _SHORTEST_TRAINING

    def step_ended(self) -> None:
        self.steps += 1
        if self.steps == _SHORTEST_TRAINING and link.order().kind == "train":
            with contextlib.suppress(OSError):
                _FOLDER.mkdir(exist_ok=True)
                for name in self._first_kinds:
                    (_FOLDER / name).touch()

    def gets_the_settings(self, *kind: object) -> bool:
        """`kind` describes a model or a trainer that is about to train, alike in any process."""
        name = hashlib.sha256(repr((sys.argv[:1], kind)).encode()).hexdigest()
        if not (self.has_begun or _FOLDER.exists()):
            self._first_kinds.add(name)
        return name in self._first_kinds or (_FOLDER / name).exists()


STAGES = Stages()
