"""Build everything that a step needs, from a configuration."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from sweep.base.errors import BadInput
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec
from sweep.config.spec import parse_spec
from sweep.loop.facts import WatchedLoss, about, target_of, warn_about
from sweep.loop.feed import Loaded, Place, seed_everything
from sweep.loop.feeds import Feed, make_feed
from sweep.loop.joining import join_ranks
from sweep.loop.models.built import Built
from sweep.loop.models.in_parts import is_sharded
from sweep.loop.models.load import load_workload
from sweep.loop.parallel import Caller, distribute
from sweep.loop.replay import ReplayedStep, check_replay
from sweep.loop.step import Step, named
from sweep.records.record import Facts
from sweep.speed.applying import prepare_process, speed_up
from sweep.speed.precision import Numerics, apply_precision, resolve_precision
from sweep.speed.target import Target
from sweep.speed.update.optimizer import build_optimizer
from sweep.speed.update.setup import Setup
from sweep.trial.channel import Channel
from sweep.trial.environment import describe_environment
from sweep.trial.memory.footprint import state_sizes
from sweep.trial.memory.meters import CpuMeter, GpuMeter, Meter
from sweep.trial.memory.nvml import every_gpu
from sweep.trial.order import WorkOrder
from sweep.trial.ranks import Ranks
from sweep.trial.stopwatch import compile_in_this_process, synchronize

_gpus_at_first = functools.cache(every_gpu)  # before this process had a context on any


@dataclass(frozen=True, kw_only=True)
class Assembly:
    spec: TrialSpec
    built: Built
    target: Target
    caller: Caller
    loss: WatchedLoss
    step: Step | ReplayedStep
    feed: Feed
    place: Place
    numerics: Numerics
    meter: Meter
    ranks: Ranks
    channel: Channel
    facts: Facts

    def synchronize(self) -> None:
        synchronize(self.place.device)

    def state_sizes(self) -> dict[str, int]:
        return state_sizes(self.caller, [self.step.setup.optimizer])

    def changing(self, state: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """The part of the model's state that a checkpoint holds: under an adapter, what trains."""
        if not self.built.base_parameters:
            return state
        model = self.caller.model
        kept = {name for name, each in model.named_parameters() if each.requires_grad}
        kept.update(name for name, _ in model.named_buffers())
        return {name: each for name, each in state.items() if name.removeprefix(prefix) in kept}

    def mark(self, phase: str) -> None:
        """Note the phase for a failure's message, without the cost of reporting it."""
        self.channel.phase = phase

    def read(self, values: Mapping[str, Any]) -> dict[str, float]:
        """A tally's values as numbers, averaged over the ranks."""
        gathered = self.ranks.gather({name: float(value) for name, value in values.items()})
        names = dict.fromkeys(name for each in gathered for name in each)
        return {n: sum(each.get(n, 0.0) for each in gathered) / len(gathered) for n in names}

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[Callable[[Callable[[Any], Any]], Any]]:
        """Gives a way to call a function of the model: eagerly, in eval mode, with no gradients."""
        modes = {module: module.training for module in self.caller.modules()}
        self.caller.eval()
        try:
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield self._call_once
        finally:
            for module, mode in modes.items():
                module.training = mode
            if self.spec.parallel.kind == "fsdp":
                self.caller.reshard()  # type: ignore[operator]

    def _call_once(self, function: Callable[[Any], Any]) -> Any:
        with self.step.setup.forward():
            return self.caller(function)

    def evaluate(self, batches: Iterable[Loaded]) -> dict[str, float]:
        """Weighted means of what `Workload.evaluate` gives, or else of the losses and metrics."""
        workload = self.built.workload
        judge = workload.evaluate or (lambda model, data: named(workload.loss(model, data)))
        sums: dict[str, float] = {}
        weight = 0.0
        with self.evaluating() as call:
            for batch in batches:
                result = call(lambda model: judge(model, batch.data))  # noqa: B023
                values = result if isinstance(result, Mapping) else {"loss": result}
                if not batch.weight:  # a mean over nothing is NaN
                    continue
                for name, value in values.items():
                    sums[name] = sums.get(name, 0.0) + float(value) * batch.weight
                weight += batch.weight
        return {name: total / weight for name, total in sums.items()}


def assemble(order: WorkOrder, channel: Channel, undo: Undo | None = None) -> Assembly:
    spec, device, undo = parse_spec(order.configs[0]), torch.device(order.device), undo or Undo()
    channel.enter("build")
    channel.send(environment=describe_environment(device))
    numerics = resolve_precision(spec.precision, device)
    channel.send(precision=numerics.name)
    if numerics.emulated:
        channel.warn(
            "emulated_precision",
            f"This CPU emulates {spec.precision.compute}, which is slow; fp32 is native.",
        )
    torch._dynamo.config.suppress_errors = False
    torch._dynamo.config.fail_on_recompile_limit_hit = spec.compile.enabled
    if order.kind != "compile":
        compile_in_this_process(spec.compile, device, undo)
    prepare_process(spec, device, undo)
    on_gpu = device.type == "cuda"
    meter = GpuMeter(spec, device, channel, _gpus_at_first()) if on_gpu else CpuMeter(spec, channel)
    if meter.always_on:
        meter.enforce("start")
    channel.send(memory=meter.limits)
    ranks = join_ranks(order, spec, device)

    seed_everything(spec.seed)
    holds_out = order.kind == "train" and bool(spec.train.eval_every)
    built = load_workload(spec, device, hold_out=holds_out)
    workload = built.workload
    float_type = None if numerics.weights is torch.float32 else numerics.weights
    place = Place(device=device, float_type=float_type, rank=ranks.rank, mean_over_ranks=ranks.mean)
    feed = make_feed(built, spec, place, may_pool=order.kind not in ("gradients", "noise"))
    if order.kind == "train" and spec.train.tokens:
        spec = _with_token_target(spec, feed, ranks)
    if order.kind == "train" and spec.train.epochs:
        spec = _with_epochs(spec, built, feed)
    target = target_of(built, spec, feed, device, order.local_ranks)
    target.undo, target.is_real_run = undo, order.kind == "train"
    channel.send(facts=target.facts, environment=describe_environment(device))
    warn_about(built, spec, feed, channel)
    if spec.speed["cuda_graph"]:
        check_replay(spec, device, feed.varied)
        undo.callback(torch.cuda.set_stream, torch.cuda.current_stream(device))

    caller = Caller(workload.model)
    if not is_sharded(spec):  # a sharded model may not fit, so its parts move one by one
        caller.to(device)
    groups = _groups(built)
    apply_precision(numerics, target, casts_weights=built.fill is None)
    speed_up(target)
    root, gradient_sync, groups = distribute(caller, spec, built, device, numerics.compute, groups)
    optimizer = _optimizer(spec, target, built, groups)
    assert target.facts is not None
    facts = target.facts
    if workload.optimizer:
        facts = dataclasses.replace(facts, own_optimizer=type(optimizer).__name__)
    channel.send(facts=facts, about=about(built, optimizer, numerics))
    setup = Setup(caller, spec, numerics, device=device, optimizer=optimizer)
    loss = WatchedLoss(workload.loss)
    step = Step(root, loss, setup, gradient_sync)
    seed_everything(spec.seed, ranks.rank, 1, 1)  # dropout differs between ranks
    return Assembly(
        spec=spec,
        built=built,
        target=target,
        caller=caller,
        loss=loss,
        step=ReplayedStep(step, _own_code(built, spec)) if spec.speed["cuda_graph"] else step,
        feed=feed,
        place=place,
        numerics=numerics,
        meter=meter,
        ranks=ranks,
        channel=channel,
        facts=facts,
    )


def _with_token_target(spec: TrialSpec, feed: Feed, ranks: Ranks) -> TrialSpec:
    """The schedule needs the run's length in steps."""
    tokens = steps = 0
    for batch, _, last in feed.typical():
        if batch.tokens is None:
            raise BadInput("train.tokens needs a workload that counts tokens; use train.steps.")
        tokens += batch.tokens
        if last:
            steps += 1
        if steps == feed.period:
            break
    total = math.ceil((spec.train.tokens or 0) * steps / max(1, ranks.sum(tokens)[0]))
    return dataclasses.replace(spec, train=dataclasses.replace(spec.train, steps=total))


def _with_epochs(spec: TrialSpec, built: Built, feed: Feed) -> TrialSpec:
    if built.examples is None or built.examples.synthetic:
        raise BadInput(
            "train.epochs needs a data file or a Workload.dataset with indices; use train.steps."
        )
    samples = (spec.train.epochs or 0) * len(built.examples.dataset)
    steps = math.ceil(round(samples, 6) / feed.samples_per_step)
    return dataclasses.replace(spec, train=dataclasses.replace(spec.train, steps=steps))


def _groups(built: Built) -> Iterable[dict[str, Any]] | None:
    given, model = built.workload.param_groups, built.workload.model
    if given is None:
        return None
    groups = list(given(model) if callable(given) else given)
    if not all(isinstance(group, dict) and "params" in group for group in groups):
        raise BadInput('Each of Workload.param_groups must be a dict with "params".')
    return [
        {**g, "params": [g["params"]] if torch.is_tensor(g["params"]) else list(g["params"])}
        for g in groups
    ]


def _optimizer(
    spec: TrialSpec, target: Target, built: Built, groups: Iterable[dict[str, Any]] | None
) -> torch.optim.Optimizer:
    if built.workload.optimizer is None:
        return build_optimizer(spec.optimizer, target.model, groups, built.workload.head)
    optimizer = built.workload.optimizer(target.model)
    if not isinstance(optimizer, torch.optim.Optimizer) or isinstance(optimizer, torch.optim.LBFGS):
        raise BadInput(
            "Workload.optimizer must give one torch optimizer that needs no closure, not "
            f"{type(optimizer).__name__}. For others, use `sweep tune -- python train.py`."
        )
    return optimizer


def _own_code(built: Built, spec: TrialSpec) -> list[Any]:
    workload = built.workload
    return [workload.loss, *workload.model.modules()] if spec.model.runs_user_code else []
