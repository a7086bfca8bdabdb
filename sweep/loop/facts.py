"""Look at a workload once it is built: what it is made of, and what to warn of."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sweep.base.fingerprint import fingerprint
from sweep.catalog.spec import TrialSpec
from sweep.loop.feeds import Feed, PooledFeed, StreamFeed
from sweep.loop.models.built import Built
from sweep.records.defaults import default_of
from sweep.speed.allocator import environment_asks_for_expandable
from sweep.speed.attention import facts_behind, uses_attention
from sweep.speed.padding.backbones import find_backbones
from sweep.speed.precision import Numerics
from sweep.speed.structure import facts_of, find_head, find_layers, parts_beside
from sweep.speed.target import Target
from sweep.trial.channel import Channel
from sweep.trial.memory.loader_room import worker_counts

_USUAL_LARGEST_BATCH = 256
_IDLE_SHARE = 0.05  # of the parameters; a part without gradients is named from this size on


def target_of(
    built: Built, spec: TrialSpec, feed: Feed, device: torch.device, local_ranks: int
) -> Target:
    workload, examples, model = built.workload, built.examples, built.workload.model
    layers, head, entries = list(workload.layers or ()), workload.head, [model]
    if spec.model.runs_user_code:
        layers = layers if workload.layers is not None else find_layers(model)
        head = find_head(model) if head is None else head
        entries += parts_beside(model, None)  # the loss may call these, and not the model
    lengths = examples.lengths if examples else None
    epoch = examples if examples and not examples.synthetic else None
    tokens = epoch.real_tokens() if epoch and not workload.tokens else None
    streamed = 0 if examples else operator.length_hint(workload.dataset)
    facts = dataclasses.replace(
        facts_of(model, layers, head),
        seq_len=built.seq_len,
        passes=workload.passes,
        samples_per_step=feed.samples_per_step,
        longest_example=None if lengths is None else int(lengths.max()),
        epoch_samples=len(epoch.dataset) if epoch else streamed or None,
        epoch_tokens=None if tokens is None else int(tokens.sum()),
        truncated_examples=examples.truncated if examples else 0,
        varied_shapes=feed.varied,
        padding_share=_padding_share(built, feed),
        has_backbone=bool(find_backbones(model)),
        has_attention=uses_attention(model, built.files),
        worker_counts=room_for_workers(built, spec, feed, local_ranks),
        has_param_groups=workload.param_groups is not None,
        source_files={path: fingerprint(path) for path in built.files},
    )
    return Target(
        model=model,
        spec=spec,
        device=device,
        layers=layers,
        head=head,
        entries=entries,
        static=feed.static,
        facts=facts,
    )


def _padding_share(built: Built, feed: Feed) -> float:
    """Of the first step's batches."""
    examples = built.examples
    if not (examples and isinstance(feed, StreamFeed) and feed.varied):
        return 0.0
    if (lengths := examples.lengths) is None or (real := examples.real_tokens()) is None:
        return 0.0
    batches = [each for each in feed.planner.step(0)[0] if len(each)]
    slots = sum(len(each) * int(lengths[each].max()) for each in batches)
    return max(0.0, 1 - sum(int(real[each].sum()) for each in batches) / slots) if slots else 0.0


class WatchedLoss:
    """A workload's loss, which notes the attention kernels of its first call."""

    def __init__(self, loss: Callable[[Any, Any], Any]) -> None:
        self._loss = loss
        self.facts: dict[str, Any] = {}

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        result = self._loss(model, batch)
        self.facts = self.facts or facts_behind(result)
        return result


def room_for_workers(
    built: Built, spec: TrialSpec, feed: Feed, local_ranks: int
) -> tuple[int, ...]:
    """Batches count once one has been loaded. A study may put a whole step into one."""
    if not (isinstance(feed, StreamFeed) and built.examples and not built.examples.synthetic):
        return ()
    samples = min(feed.samples_per_step // spec.parallel.world_size, _USUAL_LARGEST_BATCH)
    return worker_counts(feed.bytes_per_sample * samples, local_ranks)


def about(built: Built, optimizer: torch.optim.Optimizer, numerics: Numerics) -> str:
    name = built.class_name or type(built.workload.model).__name__
    task = f" for {built.task}" if built.task else ""
    if built.sides:
        task += f" at {' x '.join(map(str, built.sides))} pixels"
    return f"Training {name}{task}, with {type(optimizer).__name__} in {numerics.name}."


def warn_about(built: Built, spec: TrialSpec, feed: Feed, channel: Channel) -> None:
    for name, message in built.warnings.items():
        channel.warn(name, message)
    modules = built.workload.model.modules()
    if any(isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training for m in modules):
        channel.warn(
            "batch_norm",
            "The model has BatchNorm, which sees one micro-batch at a time, so another "
            "batch_size changes the maths. To keep yours, give it as tune.start.batch_size.",
        )
    if isinstance(feed, PooledFeed) and not feed.shows_size:
        channel.warn(
            "batch_size_ignored",
            f"No tensor from batch({spec.batch_size}) has {spec.batch_size} rows. Throughput "
            "counts that many samples; check that `batch` uses its size.",
        )
    if spec.speed["allocator"] == "default" and environment_asks_for_expandable():
        channel.warn(
            "unused_setting",
            "allocator=default runs with expandable segments, because PYTORCH_ALLOC_CONF or "
            "PYTORCH_CUDA_ALLOC_CONF asks for them; unset it to compare the two.",
        )
    if built.workload.batch is not None and spec.data.workers:
        channel.warn(
            "unused_setting", "data.workers has no effect, because the workload has no dataset."
        )
    if spec.data.prefetch != default_of("data.prefetch") and not spec.data.workers:
        channel.warn("unused_setting", "data.prefetch has no effect without data.workers.")


def warn_of_idle_parts(model: nn.Module, channel: Channel) -> None:
    """Call this between the first backward pass and the update."""
    least = _IDLE_SHARE * _trainable(model)
    idle: list[str] = []
    for name, part in model.named_modules():
        is_inside = any(name.startswith(f"{each}.") for each in idle)
        if not is_inside and all(each.grad is None for each in part.parameters()):
            idle += [name] if _trainable(part) >= least else []
    if idle:
        channel.warn(
            "idle_part",
            f"The first step gave no gradient to {', '.join(idle)}. If the real run uses that, it "
            "will be slower and need more memory.",
        )


def _trainable(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters() if each.requires_grad)
