"""Measure every configuration of a grid."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from sweep.config.overrides import refuse_large_grid
from sweep.config.request import Request, Trial
from sweep.job.choose import job_of
from sweep.launch.progress import Progress
from sweep.records.record import Record
from sweep.runs.coordinator import Attempt, folder_for, open_run

# Once one error has ended a workload's first attempts this often, its last trial runs next. If
# that ends in the same way, the workload's other trials are not run.
_SAME_ERRORS = 3


def run_grid(request: Request, progress: Progress) -> Path:
    trials = request.grid()
    spec = trials[0].spec
    repeats = spec.repeats or 1
    refuse_large_grid(len(trials) * repeats)
    if spec.time_budget is not None:
        progress.warn("time_budget is for `tune`, and has no effect on a grid; see `timeout`.")
    if "batch_size" in request.swept and not (spec.global_batch_size or spec.token_budget):
        progress.warn(
            "The script keeps its own accumulation, so each batch_size trains with another "
            "global batch; give global_batch_size to hold it."
        )
    folder = folder_for(spec.out, "grid")
    with open_run(request, "grid", trials, folder, progress) as run:
        queue = _Queue(trials, repeats)
        for record in run.earlier_records():
            queue.hear(record, earlier=True)
        queue.fill()
        run.compile_ahead(trials[number] for number in queue.pending)
        progress.expect(len(queue.pending))
        for record in run.measure(queue):
            queue.hear(record)
        if queue.given_up:
            progress.note(
                f"Stopped early: the same error ended every trial. {queue.given_up} were not run."
            )
    return folder


class _Queue:
    """The attempts that a grid still needs, by the numbers of their trials.

    Repeats are interleaved, so that a drifting machine treats all trials alike.
    """

    def __init__(self, trials: Sequence[Trial], repeats: int) -> None:
        self._trials, self._repeats = trials, repeats
        self._done: Counter[int] = Counter()
        self._failed: set[int] = set()
        # Each workload's error messages, as long as all its attempts have ended in the same
        # error. After any other outcome, its entry is None.
        self._errors: dict[str, list[str] | None] = {}
        self.pending: deque[int] = deque()
        self.given_up = 0

    def fill(self) -> None:
        self.pending = deque()
        for repeat in range(self._repeats):
            for number in range(len(self._trials)):
                if self._done[number] <= repeat and number not in self._failed:
                    self.pending.append(number)

    def __iter__(self) -> Iterator[Attempt]:
        while self.pending:
            if (number := self.pending.popleft()) not in self._failed:
                yield Attempt(number=number, trial=self._trials[number], role="grid")

    def _workload(self, number: int) -> str:
        return job_of(self._trials[number].spec).workload()

    def hear(self, record: Record, earlier: bool = False) -> None:
        """Count an attempt's record. `earlier` marks one from a run that is being resumed."""
        if not record.finished:
            return
        has_more_time = record.config["timeout"] < self._trials[record.trial].spec.timeout
        if record.status == "timeout" and has_more_time:
            return
        self._done[record.trial] += 1
        if not record.ok:  # another process would fail in the same way
            self._failed.add(record.trial)
        self._watch_for_one_error(record, earlier)

    def _watch_for_one_error(self, record: Record, earlier: bool) -> None:
        workload = self._workload(record.trial)
        errors = self._errors.setdefault(workload, [])
        raised_by_workload = (
            record.status == "error" and not record.failed_to_compile and bool(record.traceback)
        )
        if errors is None or not raised_by_workload or set(errors) - {record.message}:
            self._errors[workload] = None
            return
        errors.append(record.message)
        if len(errors) < _SAME_ERRORS or earlier:
            return
        alike = [n for n in self.pending if self._workload(n) == workload and n not in self._failed]
        if len(errors) > _SAME_ERRORS:
            self._failed.update(alike)
            self.given_up += len(set(alike))
        elif alike:
            # The last trial differs most from the first ones, so try it before giving up.
            self.pending.remove(max(alike))
            self.pending.appendleft(max(alike))
