"""From the samples of some steps to the few lines that are worth changing."""

import ast
import linecache
import re
from collections import Counter
from collections.abc import Collection, Mapping

from sweep.records.record import SlowLine
from sweep.script.lines.sampling import Line, Place, Sampler
from sweep.script.seeing.source import LOOPS, nodes_around
from sweep.trial.state.user_code import short_path

LEAST_SHARE = 0.03  # of a step
_LEAST_SECONDS = 2e-4  # in a step; in so short a one, every line has its share
LEAST_STEPS = 2  # of a line that ran in only one, it is not known how often it runs
_MOST_LINES = 5
_ALWAYS = 0.999  # a line that is on the stack for this share of the time only starts the loop
_OVER_WEIGHTS = re.compile(r"parameters\(|state_dict\(|\[.params.\]$|^[\w.]*params$")
_ADVICE = {
    "wait": "It waits for the GPU, which then stands idle; do this less often, or without waiting.",
    "empty_cache": "It gives back memory that the next step must ask for again; remove it.",
    "data": "Steps wait for it to load examples; do this once ahead, or on the GPU.",
    "graph_break": "The compiled code stops here for Python; move this out of the model.",
    "parameter_loop": "It runs Python for each weight; use one torch._foreach_ call for them all.",
    "host": "The step waits for this work; do it less often, or in another thread.",
}


def _kind_of(place: Place, waits: Collection[Line], breaks: Collection[Line]) -> tuple[Line, str]:
    """The kind is empty for the training's own work."""
    line, doing = place
    if doing in ("data", "empty_cache", "wait"):
        return line, doing
    if doing in ("loader", "training"):
        return line, ""
    nodes = nodes_around(*line)
    if nodes and isinstance(nodes[-1], ast.FunctionDef):  # compiled code resumes after a break
        own = (each for each in sorted(breaks) if nodes_around(*each)[:1] == nodes[-1:])
        line = next(own, line)
    for loop in (each for each in nodes if isinstance(each, LOOPS)):
        over = [getattr(each, "iter", None) for each in getattr(loop, "generators", [loop])]
        if any(each and _OVER_WEIGHTS.search(ast.unparse(each)) for each in over):
            return (line[0], loop.lineno), "parameter_loop"
    if line in breaks or line in waits:
        return line, "graph_break" if line in breaks else "wait"
    if re.search(r"\bgc\.collect\(", linecache.getline(*line)):
        return line, "host"
    # Before a backward pass, a line whose result is used may be a part of the loss.
    has_no_result = any(isinstance(each, ast.Expr) for each in nodes)
    return line, "host" if doing == "other" or (doing == "loss" and has_no_result) else ""


def slow_lines(
    samples: Sampler,
    steps: int,
    *,
    waits: Collection[Line] = (),
    breaks: Collection[Line] = (),
    in_workers: Mapping[Line, float] = {},
) -> list[SlowLine]:
    """`in_workers` has each line's share of the loader's time, if that runs in workers.

    A line costs the time in which the device stood idle beside it. One that waits for the device
    keeps the host from getting ahead, so it costs the idle time of the others, up to its own wait.
    """
    total, gains = samples.seconds.total(), Counter[tuple[Line, str]]()
    idle = waited = 0.0
    for place, seconds in samples.seconds.items():
        line, kind = _kind_of(place, waits, breaks)
        is_wait = place.line in waits or kind in ("wait", "empty_cache")
        # `empty_cache` waits first, and then frees memory while the device stands idle.
        idle += 0 if is_wait and kind != "empty_cache" else samples.idle_seconds[place]
        waited += samples.idle_seconds[place] * (place.doing == "loader")
        recurs = samples.steps_with[place] >= LEAST_STEPS
        if kind and recurs and samples.below[place.line] < total * _ALWAYS:
            gains.update({(line, kind): seconds if is_wait else samples.idle_seconds[place]})
    for line, kind in [
        key for key in gains if key[0] in waits or key[1] in ("wait", "empty_cache")
    ]:
        gains[line, kind] = min(gains[line, kind], idle)  # type: ignore[assignment]
    for line, share in sorted(in_workers.items(), key=lambda each: -each[1]):
        gains.update({(line, "data"): (gain := min(waited, share * total))})
        waited -= gain  # the same wait cannot be won back twice
    least = max(LEAST_SHARE * total, _LEAST_SECONDS * steps)
    return [
        SlowLine(
            file=str(short_path(file)),
            line=number,
            kind=kind,
            seconds_per_step=seconds / steps,
            advice=_ADVICE[kind],
        )
        for ((file, number), kind), seconds in gains.most_common(_MOST_LINES)
        if seconds >= least
    ]
