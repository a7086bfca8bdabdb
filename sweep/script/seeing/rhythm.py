"""Notice a loop whose steps are not all alike: rollouts between its updates, or a growing batch."""

import math
from dataclasses import dataclass, field

from sweep.script.loaders.counts import Counted

_ROLLOUT_CALLS = 8  # fewer are a teacher's or a target network's


@dataclass
class Inference:
    """A step's calls of the model without gradients."""

    calls: int = 0
    largest: float = 0  # the most numbers in a call's first input

    def is_rollout(self, trained_on: list[Counted]) -> bool:
        """Acting and generating read less at a time than training does. Evaluating does not."""
        sizes = (math.prod(each.shape) for each in trained_on)
        return self.calls >= _ROLLOUT_CALLS and self.largest < max(sizes, default=0)


@dataclass
class Rhythm:
    """Detects periodic rollouts, which first run before any update, and a growing accumulation.

    Attributes:
        has_rollouts: Whether it seems to be such a script. Its rollouts are then timed too.
        cycle: The steps from one rollout to the next, once there have been two.
        micro_batches: In its first steps.
        has_grown: Whether its steps have since had more micro-batches.
    """

    has_rollouts: bool = False
    cycle: int | None = None
    micro_batches: int | None = None
    has_grown: bool = False
    _steps_since: int | None = field(default=None, init=False)  # the latest rollout

    def step_ended(self, looks_like_rollout: bool) -> bool:
        """Gives whether the step had a rollout."""
        if self._steps_since is None:
            self.has_rollouts, self._steps_since = looks_like_rollout, 0
            return looks_like_rollout
        self._steps_since += 1
        if is_rollout := self.has_rollouts and looks_like_rollout:
            self.cycle, self._steps_since = self._steps_since, 0
        return is_rollout

    def grows_to(self, micro_batches: int) -> bool:
        """An epoch's last step may have fewer, but none has more unless the batch grows."""
        self.micro_batches = self.micro_batches or micro_batches
        self.has_grown |= micro_batches > self.micro_batches
        return micro_batches > self.micro_batches
