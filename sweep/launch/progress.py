"""Say what is going on, on stderr: a live display on a terminal, plain lines otherwise."""

import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.text import Text

from sweep.base.sizes import format_size
from sweep.base.text import number, printable, width_of, wrapped
from sweep.records.record import Record

_REDRAW_SECONDS = 0.5  # the least time between redraws of the live display
_PLAIN_SECONDS = 10.0  # without a terminal, a new phase is printed only after this much silence


def describe_attempt(record: Record) -> str:
    if not record.ok:
        return f"{record.status}: {record.message}"
    if not record.blocks:
        return "ok"
    memory = f", {format_size(record.peak_bytes)}" if record.peak_bytes else ""
    rate = (record.study and record.study.projected_rate) or record.rate
    outcome = "ruled out" if "other_training" in record.warnings else "ok"
    return f"{outcome}, {number(rate)} {record.unit}/s{memory}"


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A run goes on when its reader has left, as `head` does."""
        self.quiet = True


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = _Console(stderr=True, quiet=quiet, soft_wrap=True)
        self._live: Live | None = None
        self._phases: dict[str, str] = {}
        self._drawn = self._said = time.monotonic()
        self._errors: dict[str, int] = {}  # each message, and the trial that first had it
        self._introduced: set[str] = set()
        self._done = self._measured = 0
        self._total: int | None = None
        self._since = time.monotonic()
        self.deadline: float | None = None

    def expect(self, remaining: int | None) -> None:
        """How many attempts are still to come, if that is known."""
        self._total = None if remaining is None else self._done + remaining
        self._measured, self._since = 0, time.monotonic()

    def note(self, message: str, style: str = "") -> None:
        """What follows the first line is a traceback or a script's output, and stays as it is."""
        first, *rest = printable(message).split("\n")
        self._console.print(
            Text("\n".join([wrapped(first, width_of(sys.stderr)), *rest]), style=style)
        )

    def introduce(self, about: str | None) -> None:
        """Say what is trained, once for each kind."""
        if about and about not in self._introduced:
            self._introduced.add(about)
            self.note(about)

    def warn(self, message: str) -> None:
        self.note(f"Warning: {message}", "yellow")

    def running(self, label: str, phase: str) -> None:
        now, is_new = time.monotonic(), label not in self._phases
        changed = self._phases.get(label) != phase
        self._phases[label] = phase
        if not self._console.is_terminal:
            if changed and not is_new and now - self._said > _PLAIN_SECONDS:
                self._said = now
                self.note(f"{label}: {phase}")
        # Drawing here, and not in a thread, takes next to nothing from an attempt being timed.
        elif is_new or now - self._drawn > _REDRAW_SECONDS:
            self._drawn = now
            lines = [f"{name}: {step}" for name, step in self._phases.items()]
            if self._live is None:
                self._live = Live(console=self._console, auto_refresh=False, transient=True)
                self._live.start()
            text = printable("\n".join(lines) + self._time_left())
            self._live.update(Text(text, style="cyan"), refresh=True)

    def forget(self, label: str) -> None:
        self._phases.pop(label, None)

    def finished(self, label: str, record: Record) -> None:
        self.forget(label)
        self._done += 1
        self._measured += 1
        self._said = time.monotonic()
        outcome = describe_attempt(record)
        if record.status == "error":
            if record.message in self._errors:
                outcome = f"error: the same as in [{self._errors[record.message]}]"
            elif record.traceback and not (record.role == "screen" and record.failed_to_compile):
                outcome = f"error in {record.phase}:\n{record.traceback.rstrip()}"
                if record.message not in outcome:
                    outcome += f"\n{record.message}"
            self._errors.setdefault(record.message, record.trial)
        elif record.status == "timeout" and record.traceback:  # the end of a script's output
            outcome += f"\n{record.traceback.rstrip()}"
        left = "" if self._console.is_terminal or "\n" in outcome else self._time_left()
        self.note(f"[{record.trial}] {label}: {outcome}{left}")

    def _time_left(self) -> str:
        now = time.monotonic()
        if self._total and self._measured and self._total > self._done:
            seconds = (now - self._since) / self._measured * (self._total - self._done)
            if self.deadline is None or now + seconds < self.deadline:
                left = timedelta(seconds=round(seconds))
                return f" ({self._total - self._done} to go, about {left} left)"
        if self.deadline is not None:
            return f" (at most {timedelta(seconds=round(max(0, self.deadline - now)))} left)"
        return ""

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
        self._live, self._phases = None, {}
