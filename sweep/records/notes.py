"""What a study or a real run adds to the record of an attempt."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Fallback:
    changes: str  # as overrides
    keeps_maths: bool
    command: str  # tunes with them


@dataclass(frozen=True, kw_only=True)
class Offer:
    """A change of precision on top of the winner. A study measures it, and never applies it."""

    overrides: str
    gain: float  # over the winner
    peak_bytes: int | None
    loss_difference: float | None  # from the winner's, at most, as a share of it


@dataclass(frozen=True, kw_only=True)
class Proof:
    """Two runs from the same weights and data: the untouched one, and one with changes.

    A difference is a share, from the step in which it came closest to what is allowed.
    """

    loss_difference: float
    loss_allowed: float
    weight_difference: float  # of how far the weights had moved
    weight_allowed: float
    clear_steps: int  # after so many, rounding alone moves the weights too far to compare them
    untouched_losses: tuple[float | None, ...]  # one for each step
    losses: tuple[float | None, ...]

    @property
    def steps(self) -> int:
        return len(self.losses)

    @property
    def weights_agree(self) -> bool:
        return self.weight_difference <= self.weight_allowed

    @property
    def holds(self) -> bool:
        return self.weights_agree and self.loss_difference <= self.loss_allowed


@dataclass(frozen=True, kw_only=True)
class Hold:
    """A study keeps to one batch size, because another would change the training."""

    size: int
    reason: str

    def describe(self) -> str:
        return (
            f"The batch size is held at {self.size}, because another would change the training: "
            f"{self.reason}. To search it all the same, list sizes, as in batch_size=16,32."
        )


@dataclass(frozen=True, kw_only=True)
class StudyNote:
    """What `tune` made of an attempt."""

    point: dict[str, str]  # the searched settings
    next_size: int | None = None  # the next above this point's, of those that the study may try
    changes: int = 0  # how many of them, beside the size, differ from the start's
    # A screening trial's settings at the real accumulation, and the command that measures those.
    real_settings: dict[str, str] = field(default_factory=dict)
    real_command: str = ""
    projected_rate: float | None = None  # of a screening trial, at its real accumulation
    prefer_small_batch: bool = False  # the user left the global batch open
    cut_short: bool = False  # a limit ended the search; noted in confirmations, else the last trial
    larger_cap: dict[str, float] = field(default_factory=dict)  # size, bytes, gain and gain_high
    # How far the first loss, gradients and buffers are from the untouched model's, as shares.
    # `noise` is what rounding alone does to the gradients, and `split` what the winner's split of
    # the batch does, unless the loss is random. None: not checked.
    maths: dict[str, float | None] | None = None
    proof: Proof | None = None
    awaits_check: bool = False  # a confirmation that may win only once it has `maths`
    must_beat_start: bool = False  # the start could be recommended in place of this confirmation
    split_checked: bool = False  # in a baseline: another batch size was seen to train alike
    hold: Hold | None = None
    # In a winner and a baseline: the seconds that each epoch's end adds. The last one recurs.
    # Empty if that could not be measured. None: it was not tried.
    epoch_ends: tuple[float, ...] | None = None
    epoch_peak_bytes: int | None = None  # on a GPU, with those ends and an epoch's short batch
    has_evaluated: bool = False  # that peak includes an evaluation
    offers: tuple[Offer, ...] | None = None  # in a winner. None: they were not measured
    # After nothing has fitted, an attempt with these overrides is no point of the search.
    fallback: Fallback | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingNote:
    steps: int  # done, over all attempts
    seconds: dict[str, float]  # of this attempt: steps, data, evaluation and checkpoints
    promise: dict[str, Any] = field(default_factory=dict)  # from the study's best.json
    exit_status: int | None = None  # of the user's own script
