"""Landscapes to replay the search against: made-up ones with known optima, and recorded grids."""

import functools
import itertools
import math
import random
from dataclasses import dataclass
from pathlib import Path

import optuna
import pandas

from sweep.catalog.declaration import Situation
from sweep.config.request import Request
from sweep.job.plan import priors_in
from sweep.job.space import Point, Seen, Space
from sweep.records.record import Facts
from sweep.search.choosing.proposals import propose

GRIDS = Path(__file__).with_name("grids")
ON_GPU = {"on_gpu": True, "compiles_side_by_side": True}
CHOICES = {
    "compile": ("false", "blocks", "blocks-lean", "true", "blocks-reduce-overhead"),
    "fused_loss": ("false", "true"),
    "attention": ("auto", "cudnn", "flash"),
    "activation_checkpointing": ("false", "0.5", "true"),
    "allocator": ("default", "expandable"),
}


@functools.cache
def checked(key, label):
    request = Request([f"{key}={label}"])
    return request.trial(request.first).spec.speed[key]


def typed(choices):
    return {key: {label: checked(key, label) for label in each} for key, each in choices.items()}


@dataclass
class Landscape:
    space: Space
    truth: dict[Point, Seen]
    noise: float

    @property
    def best(self):
        return max(seen.rate for seen in self.truth.values())

    def measure(self, point, rng):
        seen = self.truth[point]
        return Seen(**vars(seen) | {"rate": seen.rate * rng.lognormvariate(0, self.noise)})


def synthetic(seed):
    """A step takes max(host, device) time. Cliffs and failures are placed at random."""
    rng = random.Random(seed)
    total = rng.choice([16, 128, 512, 96, 360, 1024])
    sizes = tuple(size for size in range(1, total + 1) if total % size == 0)
    uniform = rng.uniform
    host, overhead = math.exp(uniform(-1, 3.5)), math.exp(uniform(-2, 1))
    speed = {  # the factor on the device's time, on the host's, and on the activations
        ("compile", "blocks"): (blocks := uniform(0.6, 1.05), uniform(0.5, 0.9), uniform(0.7, 0.9)),
        ("compile", "true"): (blocks * uniform(0.94, 1.15), uniform(0.4, 0.8), uniform(0.6, 0.9)),
        ("compile", "blocks-reduce-overhead"): (blocks * uniform(1, 1.05), 0.15, uniform(0.9, 1.2)),
        ("fused_loss", "true"): (uniform(0.7, 1.05), 1.0, uniform(0.4, 0.9)),
        ("attention", "cudnn"): (uniform(0.95, 1.05), 1.0, 1.0),
        ("attention", "flash"): (uniform(0.95, 1.1), 1.0, 1.0),
        ("activation_checkpointing", "0.5"): (1.14, 1.2, 0.6),
        ("activation_checkpointing", "true"): (1.28, 1.4, 0.2),
    }
    _, by_host, by_memory = speed["compile", "blocks"]
    speed["compile", "blocks-lean"] = (blocks * 1.01, by_host, by_memory * 0.8)
    fixed, slope, slack = uniform(2, 20), math.exp(uniform(-4, 0.5)), uniform(1.0, 1.3)
    cap = fixed + slope * slack * math.exp(uniform(0.1, math.log(2 * total)))
    cliff = rng.choice(sizes[1:]) if rng.random() < 0.3 else math.inf
    drop, decline = uniform(1.2, 3), uniform(0, 0.1) * (rng.random() < 0.3)
    errors_above = rng.choice(sizes[1:]) if rng.random() < 0.2 else math.inf
    broken = rng.choice(list(speed)) if rng.random() < 0.3 else None
    failure, truth = rng.choice(["unsupported", "error"]), {}
    for values in itertools.product(*CHOICES.values()):
        variant = tuple(zip(CHOICES, values, strict=True))
        factors = [speed.get(pair, (1, 1, 1)) for pair in variant]
        on_device, on_host, memory = (math.prod(column) for column in zip(*factors, strict=True))
        for size in sizes:
            busy = overhead + size * on_device * size**decline * (drop if size > cliff else 1)
            needed = slope * memory * size
            peak = fixed + needed * (1.01 if values[-1] == "expandable" else slack)
            seen = Seen(
                status="ok",
                rate=size / max(busy, host * on_host),
                peak_bytes=peak,
                fixed_bytes=fixed - slope * 0.3,
                cap_bytes=cap,
                host_share=min(1, host * on_host / busy),
            )
            if broken in variant or size > errors_above or peak > cap:
                status = failure if broken in variant else "oom" if peak > cap else "error"
                seen = Seen(status=status, cap_bytes=cap)
            truth[Point(size, variant)] = seen
    start = Point(max(s for s in sizes if s <= 8), tuple((k, v[0]) for k, v in CHOICES.items()))
    # The whole model may well compile better than its blocks here, so it is no language model.
    space = Space(
        sizes=sizes, choices=typed(CHOICES), start=start, priors=priors_without_a_head(), **ON_GPU
    )
    return Landscape(space, truth, rng.choice([0.002, 0.005, 0.01]))


def priors_without_a_head():
    facts = Facts(parameters=1, trainable_parameters=1)
    return priors_in(
        Situation(facts=facts, on_gpu=True, packs=False, distributed=False, sharded=False)
    )


def with_a_loader(seed, on_gpu):
    """Loading a sample takes from a twentieth of its training to 20 times as long.

    Workers cost time too. A GPU overlaps that with its own work, unless each step waits for it.
    """
    rng = random.Random(seed)
    uniform, sizes = rng.uniform, rng.choice([(32,), (8, 16, 32, 64, 128)])
    counts = rng.choice([(0,), (0, 1, 2), (0, 1, 2, 4, 8, 12, 16)])
    gains = {"compile": uniform(0.65, 1.05), "channels_last": uniform(0.65, 1.05)}
    choices = typed(dict.fromkeys(gains, ("false", "true")))
    choices["data.workers"] = {str(count): count for count in counts}
    load, handover = math.exp(uniform(-3, 3)), math.exp(uniform(-2, 3))
    overhead, host, crowding = uniform(1, 10), uniform(2, 20) * on_gpu, uniform(1, 1.4)
    overlaps, truth = on_gpu and rng.random() < 0.5, {}
    for size, *labels in itertools.product(sizes, *choices.values()):
        values = dict(zip(choices, labels, strict=True))
        workers = int(values["data.workers"])
        device = overhead + size * math.prod(gains[key] for key in gains if values[key] == "true")
        busy = max(device, host) * (crowding if workers and not on_gpu else 1)
        inline = handover if workers else size * load
        step = max(busy, host + inline) if overlaps else busy + inline
        step = max(step, size * load / workers**0.9 if workers else 0)
        truth[Point(size, tuple(values.items()))] = Seen(
            status="ok", rate=size / step, data_share=1 - busy / step, host_share=host / busy
        )
    space = Space(
        sizes=sizes,
        choices=choices,
        start=next(iter(truth)),
        on_gpu=on_gpu,
        priors=priors_without_a_head(),
        light_samples=True,
    )
    return Landscape(space, truth, 0.01)


def recorded(job):
    """A grid from an H100 (see `wide_grids`). Sizes left out of it ran out of memory."""
    grid = pandas.read_csv(GRIDS / f"{job}.csv", dtype=dict.fromkeys(CHOICES, str))
    grid = grid.astype(object).where(grid.notna(), None)
    axes = grid[grid.part == "axes"]
    sizes = tuple(sorted(set(axes.batch_size)))
    choices = {key: tuple(axes[key].unique()) for key in CHOICES}
    over = Seen(status="oom", cap_bytes=grid.cap_bytes[0])
    truth = {
        Point(size, tuple(zip(choices, values, strict=True))): over
        for values in itertools.product(*choices.values())
        for size in sizes
    }
    for row in grid.to_dict("records"):  # the rivals are out of reach, but may set the bar
        point = Point(row["batch_size"], tuple((key, row[key]) for key in choices))
        truth[point] = Seen(**{key: row[key] for key in vars(over) if key in row})
    start = Point(8, tuple((key, values[0]) for key, values in choices.items()))
    return Landscape(Space(sizes=sizes, choices=typed(choices), start=start, **ON_GPU), truth, 0.01)


def recommend(landscape, screened, rng):
    """Stands for confirmation: the best of the three leaders, each measured three times."""
    leaders = sorted(
        (p for p, seen in screened.items() if seen.ok), key=lambda p: -screened[p].rate
    )
    means = {p: sum(landscape.measure(p, rng).rate for _ in range(3)) for p in leaders[:3]}
    return max(means, key=means.get, default=None)


def search(landscape, seed, trials=60):
    """The recommended point, and the points that were screened, in order."""
    rng, history, compiled = random.Random(seed), {}, set()
    while len(history) < trials and (points := propose(landscape.space, history, compiled)):
        if landscape.space.compile_scope(points[0].variant):
            compiled.update(points)
        history[points[0]] = landscape.measure(points[0], rng)
    return recommend(landscape, history, rng), list(history)


def tpe(landscape, seed, trials):
    """What Optuna's TPE recommends after as many distinct trials. Repeats cost it nothing."""
    rng, space, screened = random.Random(seed), landscape.space, {}
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed), direction="maximize")
    for _ in range(3 * trials):
        trial = study.ask()
        size = space.sizes[trial.suggest_int("size", 0, len(space.sizes) - 1)]
        variant = tuple(
            (k, trial.suggest_categorical(k, list(v))) for k, v in space.choices.items()
        )
        point = Point(size, variant)
        if point not in screened:
            screened[point] = landscape.measure(point, rng)
        study.tell(trial, screened[point].rate)
        if len(screened) == trials:
            break
    return recommend(landscape, screened, rng)
