"""What has to be said about a speed setting. `settings.py` says it for each of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sweep.base.checking import spell
from sweep.records.defaults import SCRIPT, default_of
from sweep.records.record import Facts

Normal = tuple[float, float]  # a mean and a standard deviation
Trainer = Literal["transformers", "lightning"]
_LEAST_PADDING = 0.05  # of a batch; taking out less would cost as much as it saves


class Effect(NamedTuple):
    """What a trait is expected to do before any trial, as logarithms of factors.

    The spreads are wide, and a trial or two overrides them. They decide what is tried first.
    """

    device: Normal = (0, 0.3)  # on the device's time for a sample
    host: Normal = (0, 0.3)  # on the time that launching a micro-batch takes
    memory: Normal = (0, 0.3)  # on the activations
    cpu: Normal | None = None  # stands in for `device` on a CPU
    memory_bend: Normal | None = None  # on the activations of a sample, each time the size doubles
    loader: Normal = (0, 0.001)  # on the time that loading a sample takes


class Export(NamedTuple):
    """A value in another trainer: its arguments, and names for what they cannot express."""

    arguments: Mapping[str, Any] = {}
    lost: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Situation:
    """What decides whether a setting can apply."""

    facts: Facts
    on_gpu: bool
    packs: bool  # several documents share a row
    distributed: bool  # under DDP or FSDP
    sharded: bool  # under FSDP
    has_our_loop: bool = True
    has_trainer: bool = False  # such as transformers' or Lightning's

    @property
    def has_large_head(self) -> bool:
        """As language models have."""
        return self.facts.has_head and not self.facts.small_head

    @property
    def is_padded(self) -> bool:
        return self.facts.padding_share > _LEAST_PADDING

    @property
    def can_unpad(self) -> bool:
        return self.is_padded and self.facts.has_backbone and not self.sharded


@dataclass(frozen=True, kw_only=True)
class SpeedSetting:
    """One key that `tune` can search. Its default stands in `conf/config.yaml`.

    Attributes:
        key: Its name in configs and columns.
        title: What a report calls it.
        values: The type of its values, which every config is checked against.
        keeps_maths: Whether training gives the same result with it, up to rounding.
        stage: When `apply` in `sweep/speed/<key>.py` is called for a value that is not the
            default: before the process uses the device, on the model, or after all others. None
            is for the groups that the training step itself is built from.
        brings: The files in `sweep/speed/` whose `apply(target)` is called with it. They keep the
            maths. A model in our own loop always gets them.
        needs_start: Whether another value needs a new process. Otherwise `apply` must leave with
            `target.undo` a way to take back all that it does, beside wrapping a `forward`.
        candidates: The values that `tune` tries unasked. None: only those that the user lists.
        needs: What it lacks where it has no candidates. Empty: not worth saying.
        traits: How much of each trait a value has, given the other searched values. Values that
            share a trait share what is learnt about it. None: each value is a trait, `key=value`.
        priors: What each trait is expected to do. An unlisted one may do anything.
        priors_for: The priors that are different for this model.
        leanest: The value that needs the least memory, to be tried when nothing has fitted.
        may_fit: Whether a value is worth a trial when even the leanest values did not fit.
        advised: The value that a diagnosis suggests, where it is a candidate.
        is_checked: Whether a winner's gradients are compared with those that it has without it.
        changes_graph: Whether the compiler's output depends on it.
        changes_state: Whether it changes the size of the weights, gradients or optimizer state.
        compile_scope: What a value compiles: the model, its blocks or nothing.
        export: A value that is not the default in another trainer. None means that it is lost.
        drivers: Whether it is a setting of the built-in loop, of the user's own script, or both.
    """

    key: str
    title: str
    values: Any
    keeps_maths: bool = True
    stage: Literal["process", "model", "last"] | None = "model"
    brings: tuple[str, ...] = ()
    needs_start: bool = False
    candidates: Callable[[Situation], Sequence[Any]] | None = None
    needs: str = ""
    traits: Callable[[Any, Mapping[str, Any]], Mapping[str, float]] | None = None
    priors: Mapping[str, Effect] = field(default_factory=dict)
    priors_for: Callable[[Situation], Mapping[str, Effect]] = lambda situation: {}
    leanest: Any = None
    may_fit: Callable[[Any], bool] = lambda value: False
    advised: Any = None
    is_checked: bool = True
    changes_graph: bool = True
    changes_state: bool = False
    compile_scope: Callable[[Any], str | None] = lambda value: None
    export: Callable[[Any, Trainer], Export | None] = lambda value, trainer: None
    drivers: Literal["both", "loop", "script"] = "both"

    @property
    def default_label(self) -> str:
        return SCRIPT if self.drivers == "script" else spell(default_of(self.key))

    def is_default(self, value: Any) -> bool:
        """Whether there is nothing to turn on, as for a value that is left to a script."""
        if label_of(value) in (SCRIPT, self.default_label):
            return True
        return self.drivers != "script" and value == default_of(self.key)

    def exported(self, value: Any, trainer: Trainer) -> Export:
        if self.is_default(value):
            return Export()
        return self.export(value, trainer) or Export(lost=[f"{self.key}={label_of(value)}"])


def label_of(value: Any) -> str:
    """A checked value as it is written on the command line. For a group, that is its option."""
    if isinstance(value, dict):
        return str(value["preset"])
    return str(getattr(value, "preset", spell(value)))
