"""Rank a run's entries, and lay them out as a table."""

from collections.abc import Iterator

from sweep.records.verdict import TIE, Entry

from .blocks import Cell, Table, figure, interval, settings_of, size_cell
from .load import Run


def screened_rate(entry: Entry) -> float:
    """Return the rate that a study compares by, projected to the trial's real accumulation."""
    note = entry.record.study
    if entry.record.role == "baseline" and entry.started_slowly:
        return entry.record.rate
    if entry.ok and note and note.projected_rate:
        return note.projected_rate
    return entry.rate.value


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
        if entry.ok and entry.record.role not in ("screen", "baseline"):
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
    rest = [e for e in run.entries if not e.ok or e.record.role in ("screen", "baseline")]
    for entry in sorted(rest, key=screened_rate, reverse=True):
        yield "", entry


def memory_levels(run: Run) -> Table:
    """Each row is faster than all that need less memory."""
    sound = [entry for entry in run.entries if entry.is_sound and entry.peak_bytes]
    confirmed = [
        e.record.study.point for e in run.entries if e.record.role == "confirm" and e.record.study
    ]
    rows, fastest = [], 0.0
    for entry in sorted(sound, key=lambda entry: (entry.peak_bytes, -screened_rate(entry))):
        record, rate = entry.record, screened_rate(entry)
        is_confirmed = record.role == "confirm"
        # A confirmation replaces the screening of its point, which may have been lucky.
        if record.study and (
            record.study.way_out or (record.study.point in confirmed) != is_confirmed
        ):
            continue
        if rate > fastest:
            fastest, names = rate, dict(record.varied)
            if record.role == "screen":  # its accumulation is not the real one
                names.pop("accumulation", None)
            settings = " ".join(f"{key}={value}" for key, value in names.items())
            basis = "confirmed" if is_confirmed else record.role.replace("screen", "screened")
            cells = [Cell(settings or settings_of(entry)), Cell(basis)]
            rows.append([size_cell(entry.peak_bytes), figure(rate), *cells])
    return Table(["Peak memory", f"{run.unit.capitalize()}/s", "Settings", "Figure"], rows)


def _remark(entry: Entry) -> str:
    record = entry.record
    if not entry.ok:
        return f"{record.status}: {record.message}"
    return ", ".join(["ok", *(name.replace("_", " ") for name in entry.warnings)])


def ranking_table(run: Run) -> Table:
    rows = []
    for place, (rank, entry) in enumerate(ranked(run), start=1):
        record, ok = entry.record, entry.ok and bool(entry.record.blocks)
        unit = f" {record.unit}/s" if record.unit != run.unit else ""
        projected = record.study.projected_rate if record.study and ok else None
        rows.append(
            {
                "Rank": Cell(rank, place),
                "Role": Cell(record.role if run.kind == "tune" else ""),
                "Device": Cell(entry.card if len(run.cards) > 1 else ""),
                "Settings": Cell(settings_of(entry)),
                f"{run.unit.capitalize()}/s": (
                    Cell(figure(entry.rate.value).text + unit, entry.rate.value) if ok else Cell("")
                ),
                "95% interval": Cell(interval(entry.rate), entry.rate.low),
                "Spread": figure(record.spread if entry.rate.low is None else None, "±{:.1%}"),
                "Projected": figure(projected),
                "ms/step": figure(entry.seconds_per_step and entry.seconds_per_step * 1000),
                "Peak memory": size_cell(entry.peak_bytes),
                "MFU": figure(entry.mean("mfu"), "{:.1%}"),
                "Status": Cell(_remark(entry)),
            }
        )
    header = [name for name in rows[0] if any(row[name].text for row in rows)]
    return Table(header, [[row[name] for name in header] for row in rows])
