"""A script may go on to train other things. Settings were checked only for what it began with."""

from dataclasses import dataclass, field

_SHORTEST_TRAINING = 4  # steps; what ends sooner is not yet the script's real training


@dataclass
class Stages:
    steps: int = 0  # under the current order
    _first_kinds: set[object] = field(default_factory=set)

    @property
    def has_begun(self) -> bool:
        return self.steps >= _SHORTEST_TRAINING

    def gets_the_settings(self, kind: object) -> bool:
        """`kind` describes a model or a trainer that is about to train."""
        if not self.has_begun:
            self._first_kinds.add(kind)
        return kind in self._first_kinds


STAGES = Stages()
