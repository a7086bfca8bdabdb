"""Say what limits a trial's rate, and what to try against it."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from sweep.base.checking import spell
from sweep.base.text import number
from sweep.job.choose import job_of
from sweep.records.record import Record, waits_for_host
from sweep.records.verdict import Entry

from ..load import Run
from ..table import padding_share

# A cost is named only above these shares, since removing less would gain little.
_PADDING_BOUND, _OTHER_BOUND, _OPTIMIZER_BOUND = 0.15, 0.2, 0.2
_MAINLY_DATA = 0.2  # a shorter wait is mentioned, but is not called the limit
_LEAST_BUSY = 1e-6  # of a step; keeps a quotient finite


class Finding(NamedTuple):
    limit: str | None  # None: it is a lesser cost
    evidence: str
    remedies: dict[str, str]  # by the key that each changes

    def said(self, opening: str) -> str:
        return (
            f"{opening} {self.limit}: {self.evidence}" if self.limit else f"Also, {self.evidence}"
        )


def main_limit(run: Run, entry: Entry) -> str:
    found = _findings(_with_phases(run, entry))
    shown = [*found[:1], *(each for each in found if not each.limit)]
    return " ".join(each.said("The main limit is") for each in shown)


def diagnose_run(run: Run, entry: Entry) -> list[str]:
    """It does not advise a key of which a study has tried several values."""
    pairs = {pair for record in run.records if record.study for pair in record.study.point.items()}
    tried = {key for key, count in Counter(key for key, _ in pairs).items() if count > 1}
    return diagnose(_with_phases(run, entry), tried)


def diagnose(record: Record, tried: Collection[str] = ()) -> list[str]:
    sentences = []
    for each in _findings(record):
        left = [remedy for key, remedy in each.remedies.items() if key not in tried]
        sentences.append(each.said("Bound by") + (f" Try {', or '.join(left)}." if left else ""))
    return sentences


def _with_phases(run: Run, entry: Entry) -> Record:
    """A short script may end before its phases are timed. Another attempt then speaks for it."""
    alike = (each for each in run.records if each.ok and each.varied == entry.record.varied)
    return next((each for each in (entry.record, *alike) if each.phase_seconds), entry.record)


def _findings(record: Record) -> list[Finding]:
    """The main limit comes first."""
    if not sum(record.phase_seconds.values()):
        return []
    limits = _limits(record)
    if record.share_of("data") > _MAINLY_DATA:
        return [_waiting(record), *limits]
    lesser = [_waiting(record)._replace(limit=None)] if record.is_data_bound else []
    return [*(limits or [_own_work(record)]), *lesser]


def _waiting(record: Record) -> Finding:
    job, share = job_of(record), record.share_of("data")
    waits = f"the step waits for batches {share:.0%} of its time"
    workers = f"data.workers={max(2, 2 * job.spec.data.workers)}"
    if not job.has_our_loop:
        workers = "more data.workers"
        if "other" not in record.phase_seconds:  # it has no DataLoader
            waits = f"{share:.0%} of a step goes to batches and logging"
    unhindered = number(float(f"{record.rate / max(1 - share, _LEAST_BUSY):.2g}"))
    evidence = f"{waits}. With no waiting, it would make about {unhindered} {record.unit}/s."
    return Finding("data", evidence, {"data.workers": workers, "data": "preparing examples ahead"})


def _limits(record: Record) -> list[Finding]:
    """Those beside the data and the model's own work."""
    job, found = job_of(record), []
    if (share := padding_share(record) or 0) > _PADDING_BOUND:
        evidence = f"{share:.0%} of the tokens in a batch are padding."
        found.append(Finding("padding", evidence, {"": job.padding_remedy()}))
    if (share := record.share_of("optimizer")) > _OPTIMIZER_BOUND:
        fused = "" if job.spec.optimizer.get("fused") else ", or the fused optimizer=adamw"
        evidence = f"the update takes {share:.0%} of the step."
        found.append(Finding("the optimizer", evidence, {"": f"a larger global_batch_size{fused}"}))
    if (share := record.share_of("other")) > _OTHER_BOUND:
        limit = "the script's own work between passes, such as logging"
        found.append(Finding(limit, f"{share:.0%} of the step.", {"": "doing it less often"}))
    if waits_for_host(record.host_share):
        size_key = "token_budget" if job.spec.token_budget else "batch_size"
        remedies = {size_key: f"a larger {size_key}"}
        if not job.spec.replays:
            remedies["cuda_graph"] = "cuda_graph=true"
            remedies |= {"compile": "compile=reduce-overhead"} if job.has_our_loop else {}
        evidence = (
            "the GPU finishes kernels as fast as Python launches them, or the code waits for it, "
            "as `.item()` does."
        )
        found.append(Finding("the host", evidence, remedies))
    return found


def _own_work(record: Record) -> Finding:
    """It advises the settings that usually pay, that apply here, and that the trial left off."""
    job = job_of(record)
    situation = job.situation(record.facts, record.on_gpu)
    settled = {
        *job.own_settings(record.facts),
        *job.fixed_settings(record.facts),
        *job.spec.turned_on,
    }
    untried = [
        f"{key}={spell(setting.advised)}"
        for key, setting in job.settings.items()
        if setting.candidates and key not in settled and record.role != "confirm"
        if spell(setting.advised) in map(spell, setting.candidates(situation))
    ]
    compute = sum(map(record.share_of, ("forward", "loss", "backward")))
    remedies = {"": " and ".join(untried)} if untried else {}
    return Finding("the model's own work", f"forward and backward take {compute:.0%}.", remedies)
