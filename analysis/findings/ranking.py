"""Rank a run's entries, and lay them out as a table."""

from collections.abc import Iterator

from sweep.base.sizes import format_estimate, format_size
from sweep.base.text import number
from sweep.catalog.script import BATCH_KEYS
from sweep.config.spec import spec_of
from sweep.job.choose import job_of
from sweep.records.verdict import SAME_MEMORY, TIE, Entry, preferred

from ..blocks import Cell, Table, figure, interval, settings_of, size_cell
from ..load import Run

_BASES = {"confirm": "confirmed", "screen": "screened"}


def screened_rate(entry: Entry) -> float:
    """Return the rate that a study compares by, projected to the trial's real accumulation."""
    note = entry.record.study
    if entry.ok and note and note.projected_rate:
        return note.projected_rate
    return entry.rate.value


def screened_rate_in(entry: Entry, unit: str) -> float:
    """In tokens or samples, where runs of both kinds share an axis."""
    record = entry.record
    scale = (record.per_second(unit) or 0) / record.rate if record.rate else 0
    return screened_rate(entry) * scale


def real_accumulation(entry: Entry) -> str:
    """The accumulation that `screened_rate` stands for, as a label."""
    real = entry.record.study.real_settings if entry.record.study else {}
    return real.get("accumulation", str(entry.record.config["accumulation"]))


def fastest_study(runs: list[Run]) -> Run | None:
    """Of several, if their rates can be compared."""
    studies = [run for run in runs if run.kind == "tune"]
    won = [(run, run.best) for run in studies if run.best]
    if len(studies) < 2 or len({(best.card, best.record.unit) for _, best in won}) != 1:
        return None
    return max(won, key=lambda pair: pair[1].rate.value)[0]


def _leader(entries: list[Entry]) -> Entry:
    standings = [e.standing._replace(rate=screened_rate(e), samples=0) for e in entries]
    return entries[preferred(dict(enumerate(standings)))]


def unconfirmed_leader(run: Run) -> Entry | None:
    """The best of a study that has no winner yet. A point that has failed since is left out."""
    noted = [(entry, note.point) for entry in run.entries if (note := entry.record.study)]
    failed = [p for e, p in noted if e.record.finished and (not e.ok or why_out(run, e))]
    sound = [(e, point) for e, point in noted if e.is_sound and point and point not in failed]
    confirmed = [point for entry, point in sound if entry.record.role == "confirm"]
    # A confirmation replaces the screening of its point, which may have been lucky.
    left = [e for e, point in sound if e.record.role == "confirm" or point not in confirmed]
    return _leader(left) if left else None


def is_tie(entry: Entry, leader: Entry) -> bool:
    ratio = entry.over(leader)
    if ratio.low is not None:
        return not ratio.excludes(1.0)
    spreads = (entry.record.spread or 0) + (leader.record.spread or 0)
    return 1 - ratio.value <= max(TIE, spreads)


def ranked(run: Run) -> Iterator[tuple[str, Entry]]:
    """Each kind of card has its own ranks. A tie with the rank's leader is marked `=`."""
    groups: dict[tuple[str, str], list[Entry]] = {}
    for entry in run.entries:
        if _has_rank(run, entry):
            groups.setdefault((entry.card, entry.record.unit), []).append(entry)
    for group in groups.values():
        ties: list[list[Entry]] = []
        for entry in sorted(group, key=lambda entry: -entry.rate.value):
            if ties and entry.rate.value and is_tie(entry, ties[-1][0]):
                ties[-1].append(entry)
            else:
                ties.append([entry])
        rank = 1
        for tied in ties:
            mark = "=" if len(tied) > 1 else ""
            for entry in tied:
                yield f"{rank}{mark}", entry
            rank += len(tied)
    rest = [entry for entry in run.entries if not _has_rank(run, entry)]
    for entry in sorted(rest, key=lambda e: (bool(why_out(run, e)) or not e.ok, -screened_rate(e))):
        yield "", entry


def _has_rank(run: Run, entry: Entry) -> bool:
    return entry.ok and entry.record.role not in ("screen", "baseline") and not why_out(run, entry)


def why_out(run: Run, entry: Entry) -> str | None:
    """Why it cannot win, although it ran. A screening trial is out if its confirmation is."""
    if not entry.ok or run.kind == "train":
        return None
    if entry.doubts:
        return entry.doubts[0]
    if entry.loses_to(run.baseline):
        return "it is slower than the start"
    if entry.record.role == "screen" and (note := entry.record.study):
        for other in run.entries:
            theirs = other.record.study
            if other.record.role == "confirm" and theirs and theirs.point == note.point:
                failed = other.record.finished and not other.ok
                return "its confirmation failed" if failed else why_out(run, other)
    return None


def pareto_front(run: Run) -> list[Entry]:
    """The entries that would win under some cap, from the least memory to the most."""
    notes = [(entry, entry.record.study) for entry in run.entries]
    confirmed = [note.point for entry, note in notes if note and entry.record.role == "confirm"]
    left = []
    for entry, note in notes:
        # A confirmation replaces the screening of its point, which may have been lucky.
        is_replaced = note and note.point in confirmed and entry.record.role != "confirm"
        if entry.is_sound and entry.peak_bytes and not is_replaced and not (note and note.fallback):
            left.append(entry)
    front: list[Entry] = []
    while left:
        front.insert(0, _leader(left))
        cap = (front[0].peak_bytes or 0) / SAME_MEMORY
        left = [entry for entry in left if (entry.peak_bytes or 0) < cap]
    return front


def memory_levels(run: Run) -> Table:
    rows = []
    for entry in pareto_front(run):
        basis = Cell(_BASES.get(entry.record.role, entry.record.role))
        rate = figure(screened_rate(entry))
        rows.append([size_cell(entry.peak_bytes), rate, Cell(settings_of(entry)), basis])
    return Table(["Peak memory", f"{run.unit.capitalize()}/s", "Settings", "Figure"], rows)


def needed_bytes(run: Run, entry: Entry) -> float | None:
    """About what an entry that did not fit needs, from smaller batches of the same settings."""
    record, memory = entry.record, entry.record.memory
    if record.status != "oom" or memory is None:
        return None
    if memory.optimizer_bytes is not None and (entry.peak_bytes or 0) > memory.cap_bytes:
        return entry.peak_bytes  # it ran whole steps
    alike = (e for e in run.entries if e.ok and _beside_batch(e) == _beside_batch(entry))
    known = {_size(e): e for e in alike if 0 < _size(e) < _size(entry) and e.record.memory}
    if not known:
        return None
    *smaller, size = sorted(known)
    peak, own = known[size].peak_bytes or 0, known[size].record.memory
    assert own is not None
    if smaller:
        slope = (peak - (known[smaller[-1]].peak_bytes or 0)) / (size - smaller[-1])
    else:
        slope = (own.activations_bytes or 0) / size
    needed = peak + slope * (_size(entry) - size)
    return needed if needed > memory.cap_bytes else None


def _size(entry: Entry) -> int:
    job = job_of(entry.record)
    return job.spec.token_budget or job.batch_size_in(entry.record) or 0


def _beside_batch(entry: Entry) -> dict[str, str]:
    return {k: v for k, v in entry.record.varied.items() if k not in (*BATCH_KEYS, "token_budget")}


def _memory_cell(run: Run, entry: Entry) -> Cell:
    memory = entry.record.memory
    if entry.record.status != "oom" or memory is None:
        return size_cell(entry.peak_bytes)
    if (needed := needed_bytes(run, entry)) is None:
        # Without a cap, it is the machine that ran out, maybe for a reason of its own.
        has_cap = spec_of(entry.record).memory_cap or memory.kind == "process"
        return Cell(f"over {format_size(memory.cap_bytes)}" if has_cap else "")
    if needed == entry.peak_bytes:
        return size_cell(entry.peak_bytes)
    return Cell(format_estimate(needed), needed)


def _remark(run: Run, entry: Entry) -> str:
    record = entry.record
    if not entry.ok:
        return f"{record.status}: {record.message}"
    if reason := why_out(run, entry):
        return f"ruled out ({reason})"
    return ", ".join(["ok", *(name.replace("_", " ") for name in entry.warnings)])


def ranking_table(run: Run) -> Table:
    """A screening row has the real accumulation, and the rate that is projected for it."""
    rows = []
    for place, (rank, entry) in enumerate(ranked(run), start=1):
        record, ok = entry.record, entry.ok and bool(entry.record.blocks)
        unit = f" {record.unit}/s" if record.unit != run.unit else ""
        projected = record.study.projected_rate if record.study else None
        rate, step = projected or entry.rate.value, None if projected else entry.seconds_per_step
        rows.append(
            {
                "Rank": Cell(rank, place),
                "Role": Cell(record.role if run.kind == "tune" else ""),
                "Device": Cell(entry.card if len(run.cards) > 1 else ""),
                "Settings": Cell(settings_of(entry)),
                f"{run.unit.capitalize()}/s": Cell(number(rate) + unit, rate) if ok else Cell(""),
                "95% interval": Cell(interval(entry.rate), entry.rate.low),
                "Spread": figure(record.spread if entry.rate.low is None else None, "±{:.1%}"),
                "ms/step": figure(step and step * 1000),
                "Peak memory": _memory_cell(run, entry),
                "MFU": figure(entry.mean("mfu"), "{:.1%}"),
                "Status": Cell(_remark(run, entry)),
            }
        )
    header = [name for name in rows[0] if any(row[name].text for row in rows)]
    return Table(header, [[row[name] for name in header] for row in rows])
