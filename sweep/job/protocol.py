"""What the rest of the code may ask of a job."""

import abc
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from sweep.catalog.declaration import Situation, SpeedSetting
from sweep.catalog.part_settings import LOADER_WORKERS
from sweep.catalog.script import Checked
from sweep.catalog.spec import TrialSpec
from sweep.records.record import Facts, Record

# Unless tune.proof_steps is given, a proof has as many steps as the start makes in this time.
_PROOF_SECONDS, _FEWEST_PROOF_STEPS, _MOST_PROOF_STEPS = 2.0, 4, 20


@dataclass(frozen=True)
class Job(abc.ABC):
    spec: TrialSpec

    driver: ClassVar[str]  # the module whose `Driver` carries out its work orders in a worker
    settings: ClassVar[Mapping[str, SpeedSetting]]
    # Whether we write its steps. We can then compile, record, shorten, resume and export them.
    has_our_loop: ClassVar[bool]
    # Whether it is a command. That starts its own ranks, and its real run keeps the terminal.
    is_command: ClassVar[bool]

    @property
    @abc.abstractmethod
    def name(self) -> str: ...

    @property
    def title(self) -> str:
        """What a report is about."""
        return self.name

    @abc.abstractmethod
    def changes_from(self, start: Record, best: Record) -> dict[str, tuple[str, str]]:
        """Each setting that a study may have changed, as the user had it and as its winner has."""

    @abc.abstractmethod
    def label(self) -> str:
        """Its settings in a table, where none were varied."""

    @abc.abstractmethod
    def workload(self) -> str:
        """It is equal for trials that run the same code on the same data."""

    @abc.abstractmethod
    def start_key(self) -> tuple[object, ...] | None:
        """Trials for which this is equal may share a process. None: it needs one of its own."""

    @abc.abstractmethod
    def batch_size_in(self, record: Record) -> int | None: ...

    @abc.abstractmethod
    def world_size_in(self, record: Record) -> int: ...

    @abc.abstractmethod
    def padding_remedy(self) -> str: ...

    def libraries(self) -> list[str]:
        """Modules that each of its workers would import, and that are known to survive a fork."""
        return [self.driver]

    def can_begin_again(self, facts: Facts | None) -> bool:
        """Whether two probes in one process get the same weights and the same data."""
        return True

    def planned_steps(self, facts: Facts | None) -> int | None:
        """The length of its real run, if it has one of its own that can be read."""
        return None

    def own_settings(self, facts: Facts | None) -> dict[str, str]:
        """The settings that it turns on by itself."""
        return {}

    def fixed_settings(self, facts: Facts | None) -> Collection[str]:
        """The settings that cannot be changed in it."""
        return ()

    def order_after(self, record: Record) -> dict[str, Any]:
        """The parts of a `WorkOrder` by which later trials follow this good one."""
        return {}

    def probe_order(self, example: Record, samples: int | None = None) -> dict[str, Any]:
        """The parts of a `WorkOrder` for its probes. `samples` are in a step, if we choose that."""
        seconds, rate = example.seconds_per_step, example.per_second("samples")
        if samples and rate and self.has_our_loop:
            seconds = samples / rate
        fitting = round(_PROOF_SECONDS / seconds) if seconds else 0
        steps = min(_MOST_PROOF_STEPS, max(_FEWEST_PROOF_STEPS, fitting))
        return {"proof_steps": self.spec.tune.proof_steps or steps}

    def run_seconds(self, attempts: Sequence[Record], seconds_per_step: float) -> float | None:
        """The time of its whole run, from one configuration's attempts, if its length is known."""
        return None

    def times_the_baselines_steps(self, facts: Facts | None) -> bool:
        """Whether a trial times those, in place of `measure.seconds`."""
        return False

    def has_epochs_of_its_own(self, record: Record) -> bool:
        """Whether the user's code runs between epochs, which a trial leaves out."""
        return False

    def other_precisions(self, facts: Facts | None) -> Sequence[str]:
        """Those that a study measures on top of its winner, and offers."""
        return ()

    def checked(self, best: Record, start: Record, has_own_sizes: bool) -> Checked | None:
        """What a study's answer holds for, if the job can change without its config."""
        return None

    def remarks(self, record: Record) -> list[str]:
        """What a report adds to a trial's or a real run's figures."""
        return []

    def situation(self, facts: Facts | None, on_gpu: bool) -> Situation:
        """There are no facts if the model could not be built."""
        return Situation(
            facts=facts or Facts(parameters=0, trainable_parameters=0),
            on_gpu=on_gpu,
            packs=self.spec.data.batching == "pack",
            distributed=self.spec.parallel.kind != "none" or self.spec.parallel.world_size > 1,
            sharded=self.spec.parallel.kind == "fsdp",
            has_our_loop=self.has_our_loop,
        )

    def unsearched(self, facts: Facts | None, on_gpu: bool) -> dict[str, str]:
        """The settings that cannot apply here, and what each needs."""
        situation = self.situation(facts, on_gpu)
        return {
            key: setting.needs
            for key, setting in self.settings.items()
            if setting.needs and setting.candidates and not setting.candidates(situation)
            if not (setting is LOADER_WORKERS and situation.facts.workers_held_by)
        }

    def _read_at_start(self) -> list[Any]:
        return [self.spec.speed[key] for key, each in self.settings.items() if each.needs_start]
