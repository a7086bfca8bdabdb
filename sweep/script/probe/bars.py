"""Count the script's progress bars, which may be the only place that says how long it runs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from sweep.script.patching import after_import, around


@dataclass
class Bar:
    """The libraries' own counts lag, and a disabled bar has none."""

    total: float | None
    count: float = 0
    is_iterated: bool = False


BARS: dict[object, Bar] = {}  # in the order in which they first moved


def watch_bars() -> None:
    after_import("tqdm.std", _watch_tqdm)
    after_import("rich.progress", _watch_rich)


def _counted(items: Iterator[Any], bar: Bar) -> Iterator[Any]:
    bar.is_iterated = True
    for item in items:
        bar.count += 1
        yield item


def _watch_tqdm(module: Any) -> None:
    def bar_of(shown: Any) -> Bar:
        key = vars(shown).setdefault("_stepsweep", object())
        return BARS.setdefault(key, Bar(getattr(shown, "total", None)))

    def iterate(original: Callable[..., Any], shown: Any) -> Iterator[Any]:
        return _counted(original(shown), bar_of(shown))

    def update(original: Callable[..., Any], shown: Any, n: float = 1) -> Any:
        if not (bar := bar_of(shown)).is_iterated:
            bar.count += n
        return original(shown, n)

    around(module.tqdm, "__iter__", iterate)
    around(module.tqdm, "update", update)


def _watch_rich(module: Any) -> None:
    def track(original: Callable[..., Any], shown: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        for number, item in enumerate(original(shown, *args, **kwargs), start=1):
            if number == 1:
                task = kwargs.get("task_id", shown.task_ids[-1])
                bar = BARS[shown, task] = Bar(shown._tasks[task].total, is_iterated=True)
            bar.count = number
            yield item

    def count(shown: Any, task: Any, amount: float | None) -> None:
        bar = BARS.setdefault((shown, task), Bar(shown._tasks[task].total))
        bar.count += 0 if bar.is_iterated else amount or 0

    def advance(original: Callable[..., Any], shown: Any, task_id: Any, advance: float = 1) -> None:
        count(shown, task_id, advance)
        original(shown, task_id, advance)

    def update(original: Callable[..., Any], shown: Any, task_id: Any, **changes: Any) -> None:
        count(shown, task_id, changes.get("advance"))
        original(shown, task_id, **changes)

    for name, wrapper in (("track", track), ("advance", advance), ("update", update)):
        around(module.Progress, name, wrapper)
