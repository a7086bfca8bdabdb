"""How long choosing the next trial takes, and in how much memory, in a space of 12 settings."""

import itertools
import math
import random
import resource
import time

from sweep.job.space import Point, Seen, Space
from sweep.search.choosing.proposals import propose

SETTINGS, VALUES, TRIALS = 12, ("a", "b", "c"), 60
SIZES = tuple(2**power for power in range(10))
CAP_BYTES = 40.0


def main() -> None:
    rng = random.Random(0)
    keys = [f"setting{number}" for number in range(SETTINGS)]
    pairs = list(itertools.product(keys, VALUES))
    speed = {pair: rng.lognormvariate(0, 0.08) for pair in pairs}
    memory = {pair: rng.lognormvariate(0, 0.1) for pair in pairs}
    broken = rng.sample([pair for pair in pairs if pair[1] != VALUES[0]], 3)

    def measure(point: Point) -> Seen:
        peak = 4 + 0.2 * point.size * math.prod(memory[pair] for pair in point.variant)
        if any(pair in point.variant for pair in broken):
            return Seen(status="error", cap_bytes=CAP_BYTES)
        if peak > CAP_BYTES:
            return Seen(status="oom", cap_bytes=CAP_BYTES)
        rate = point.size / (point.size + 4) * math.prod(speed[pair] for pair in point.variant)
        return Seen(status="ok", rate=rate, peak_bytes=peak, fixed_bytes=4, cap_bytes=CAP_BYTES)

    start = Point(8, tuple((key, VALUES[0]) for key in keys))
    choices = {key: {value: value for value in VALUES} for key in keys}
    space = Space(sizes=SIZES, choices=choices, start=start, on_gpu=True)
    history, seconds = {}, []
    for _ in range(TRIALS):
        began = time.perf_counter()
        upcoming = propose(space, history)
        seconds.append(time.perf_counter() - began)
        if not upcoming:
            break
        history[upcoming[0]] = measure(upcoming[0])

    def fastest(key: str) -> float:
        return max(speed[key, value] for value in VALUES if (key, value) not in broken)

    bound = math.prod(map(fastest, keys)) * SIZES[-1] / (SIZES[-1] + 4)
    found = max(seen.rate for seen in history.values())
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    print(f"{len(VALUES) ** SETTINGS * len(SIZES):,} points, {len(history)} trials")
    print(f"Slowest choice: {max(seconds):.2f} s. Peak of the whole process: {megabytes:.0f} MB.")
    print(f"The best trial has {found / bound:.1%} of the rate that no cap would allow.")
