"""Say what each of a winner's changes gave, from trials that differ in that setting alone."""

import itertools
from collections import defaultdict

from sweep.catalog.settings import EVERY_SETTING
from sweep.config.spec import spec_of
from sweep.records.record import Record
from sweep.records.verdict import Entry

from ..answer import gain_over_start
from ..load import Run
from .ranking import real_accumulation, screened_rate

Settings = dict[str, str]
BySize = dict[int, Entry]


def contributions(run: Run) -> list[str]:
    best, start = run.best, run.baseline
    if not (best and start and best.record.study and start.record.study):
        return []
    won = best.record.study.point
    size_key, *keys = won
    # A study that an earlier release began has points without the later settings.
    defaults = {key: setting.default_label for key, setting in EVERY_SETTING.items()}
    began = defaults | start.record.study.point
    changed = [key for key in won if won[key] != began[key]]
    accumulation = _accumulation(best.record, start.record)
    if len(changed) == 1 and not accumulation and (gain := gain_over_start(run)):
        return [f"{changed[0]}={won[changed[0]]}: {gain.value:.2f}x"]
    measured: dict[tuple[str, ...], BySize] = defaultdict(dict)
    for entry in run.entries:
        record = entry.record
        if (note := record.study) and record.role != "confirm" and record.finished:
            point = defaults | note.point
            measured[tuple(point[key] for key in keys)][int(point[size_key])] = entry

    def departures(settings: Settings) -> list[str]:
        return [f"{key}={value}" for key, value in settings.items() if value != won[key]]

    def effect(key: str, settings: Settings) -> str | None:
        new, where = measured[tuple(settings.values())], departures(settings)
        if key == size_key:
            text = _ratio(new.get(int(won[key])), new.get(int(began[key])), began[key])
        elif settings[key] == won[key]:
            old = measured.get(tuple((settings | {key: began[key]}).values()), {})
            text, sizes = _compare(new, old, began[key], int(won[size_key]))
            if len(sizes) == 2:
                text = f"{text}, as {size_key} can grow from {sizes[0]} to {sizes[1]} with it"
            elif sizes:
                where.insert(0, f"{size_key}={sizes[0]}")
        else:
            return None
        if text and where:
            return f"{text}, measured with {' '.join(where)}"
        return text

    # The evidence comes from the settings that are nearest to the winner's.
    variants = [dict(zip(keys, values, strict=True)) for values in measured]
    variants.sort(key=lambda settings: len(departures(settings)))
    found = []
    for key in changed:
        for settings in variants:
            if text := effect(key, settings):
                found.append(f"{key}={won[key]}: {text}")
                break
    return found + accumulation


def _is_too_large(entry: Entry | None) -> bool:
    return entry is not None and (entry.record.status == "oom" or entry.retried)


def _rate(entry: Entry | None) -> float:
    if entry is None or entry.retried or entry.warnings.keys() & {"recompiled", "other_training"}:
        return 0.0
    return screened_rate(entry)


def _ratio(new: Entry | None, old: Entry | None, old_value: str) -> str | None:
    if old is None or not _rate(new):
        return None
    if _is_too_large(old):
        return f"needed, since {old_value} does not fit"
    if not old.ok:
        return f"needed, since {old_value} fails"
    return f"{_rate(new) / _rate(old):.2f}x" if _rate(old) else None


def _fastest_size(entries: BySize) -> int:
    return max(entries, key=lambda size: _rate(entries[size]), default=0)


def _compare(
    new: BySize, old: BySize, old_value: str, won_size: int
) -> tuple[str | None, list[int]]:
    """Return a setting's effect, and the batch sizes that show it if they are not the winner's.

    A setting may pay by letting more fit, but only if the very next size fails without it.
    """
    ours, theirs = _fastest_size(new), _fastest_size(old)
    ran = [size for size in old if _rate(old[size])]
    if ran and max(ran) < ours:
        note = old[max(ran)].record.study
        if note and note.next_size and _is_too_large(old.get(note.next_size)):
            return _ratio(new[ours], old[theirs], old_value), [theirs, ours]
    tried = ran or list(old)
    shared = [size for size in tried if _rate(new.get(size))]
    if not shared:
        return None, []
    if won_size in shared:
        return _ratio(new[won_size], old[won_size], old_value), []
    size = max(shared, key=lambda size: _rate(new[size]))
    return _ratio(new[size], old[size], old_value), [size]


def _accumulation(best: Record, start: Record) -> list[str]:
    """Accumulation counts as a change of its own only if the user left the global batch open."""
    ours, theirs = spec_of(best).accumulation, spec_of(start).accumulation
    if not (best.study and best.study.prefer_small_batch and best.phase_seconds) or ours == theirs:
        return []
    return [f"accumulation={ours}: {best.rate / best.rate_at(theirs):.2f}x, projected"]


def way_to_the_winner(run: Run) -> list[tuple[str, float]]:
    """Measured steps from the start, each with what it changes and the rate after that."""
    best, start = run.best, run.baseline
    if not (best and start and start.ok and best.record.study) or run.start_won:
        return []

    def point(entry: Entry) -> Settings:
        return entry.record.study.point if entry.record.study else {}

    def changes(entry: Entry) -> set[tuple[str, str]]:
        _, *beside_size = point(entry).items()
        return {(key, value) for key, value in beside_size if value != point(start).get(key, value)}

    screened = (e for e in run.entries if e.record.role == "screen" and point(e) and _rate(e))
    left = [e for e in screened if changes(e) <= changes(best) and point(e) != point(best)]
    way = [start]
    while left := [
        each
        for each in left
        if changes(each) >= changes(way[-1]) and _rate(way[-1]) < _rate(each) < best.rate.value
    ]:
        way.append(min(left, key=lambda each: (len(changes(each)), -_rate(each))))
    steps = [("the start", screened_rate(start))]
    for before, after in itertools.pairwise([*way, best]):
        new = [f"{k}={v}" for k, v in point(after).items() if point(before).get(k, v) != v]
        count = real_accumulation(after)
        # Under a fixed global batch, the accumulation only follows from the size.
        is_a_choice = best.record.study.prefer_small_batch or not new
        if is_a_choice and count != real_accumulation(before):
            new.append(f"accumulation={count}")
        steps.append((" ".join(new) or "measured again", screened_rate(after)))
    return steps
