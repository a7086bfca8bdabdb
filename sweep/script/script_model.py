"""The script's model once it is found: change it as the settings say, and report what it is."""

import contextlib
import dataclasses
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence, Sized
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import IterableDataset

from sweep.base.checking import spell
from sweep.base.errors import BadInput, Unsupported
from sweep.base.fingerprint import fingerprint
from sweep.catalog.settings import SETTINGS
from sweep.records.record import Facts, ScriptFacts
from sweep.script import link
from sweep.script import trainer as trainers
from sweep.script.finding import Found
from sweep.script.guard.opening import configs_read
from sweep.script.loaders.settings import loader_settings
from sweep.script.loaders.watching import LOADER_KEYS, LOADERS
from sweep.script.own import OwnSettings
from sweep.script.patching import around, is_first_to
from sweep.script.replay.applying import replay_models, why_nothing_replays
from sweep.script.replay.replayer import Replayer
from sweep.script.saving import noting_changes
from sweep.script.seeing.counting import (
    STATE_IT,
    check_batch,
    notice_growth,
    warn_if_unsure,
    why_loader_is_held,
)
from sweep.script.seeing.totals import Totals, counted_in, padding_share
from sweep.script.seeing.watcher import Step, Watcher
from sweep.script.waits.copies import copy_without_waiting
from sweep.script.waits.losses import read_losses_early
from sweep.speed.applying import prepare_process, speed_up, verify
from sweep.speed.attention import facts_behind, uses_attention
from sweep.speed.padding.backbones import find_backbones
from sweep.speed.precision import (
    apply_precision,
    computing_in,
    faster_than_fp32,
    resolve_precision,
    widen_weights,
)
from sweep.speed.structure import facts_of, find_layers, wrap_forward
from sweep.speed.target import Target, TokenLimit
from sweep.trial.environment import describe_environment, package_files
from sweep.trial.memory.loader_room import worker_counts
from sweep.trial.memory.meters import CpuMeter, GpuMeter, Meter
from sweep.trial.state.user_code import code_files
from sweep.trial.stopwatch import compiled_graphs

# An observer is a generator that is sent each step. `ScriptEnded` is thrown into it at the end.
# It returns whether it has sent a result.
Observing = Generator[None, Step, bool]
_NO_TRAINER = "the script uses neither transformers' Trainer nor Lightning"
_LOADER_NEEDS = {
    "data.prefetch": "workers",
    "data.persistent_workers": "workers, and an indexed data set that reading leaves as it is",
}


class ScriptEnded(Exception):
    """The script is exiting while it is still observed."""


class ScriptModel:
    def __init__(
        self,
        found: Found,
        optimizers: Sequence[Any],
        watcher: Watcher,
        *,
        compiles_a_function: bool,
        is_first: bool,
    ) -> None:
        self.found, self.optimizers, self.watcher = found, optimizers, watcher
        self.spec, self.channel, self.device = link.spec(), link.channel(), found.device
        self.trainer = trainers.running[-1] if trainers.running else None
        is_distributed = dist.is_available() and dist.is_initialized()
        self.rank = dist.get_rank() if is_distributed else 0
        ranks = dist.get_world_size() if is_distributed else 1
        classes = " ".join({type(module).__name__ for module in found.model.modules()})
        self.totals = Totals(
            ranks=ranks,
            stated_samples=self._stated_samples(),
            reads_tokens=any(isinstance(each, nn.Embedding) for each in found.model.modules()),
            is_causal="CausalLM" in classes or "LMHeadModel" in classes,
            trainers_batch_size=self.trainer.batch_size if self.trainer else None,
        )
        self.channel.send(rank=self.rank, environment=describe_environment(self.device))
        if self.spec.device.startswith("cuda") and self.device.type != "cuda":
            raise BadInput(
                f"device={self.spec.device}, but the script trains on {self.device.type}."
            )
        self._removes_waits = bool(link.given("data.non_blocking")) and self.device.type == "cuda"
        # A trainer logs copies of its losses, and a sum over ranks leaves no sign on a tensor.
        self._reads_losses_early = self._removes_waits and not self.trainer and ranks == 1
        self._own = OwnSettings(found, optimizers, self.spec, compiles_a_function)
        self.facts = self._first_facts()
        self._compare_with_the_study(is_first)
        self._target = Target(
            model=found.model,
            spec=self.spec,
            device=self.device,
            layers=find_layers(found.model),
            head=found.head,
            entries=found.entries,
            facts=self.facts,
            is_foreign=True,
            is_real_run=link.order().kind == "train",
            token_limit=TokenLimit(link.order().token_limit),
            undo=link.undo_of_settings(),
        )
        if self.trainer or not link.order().number:  # or the loader is still an earlier trial's
            self._note_loader()  # now, since the first step may run out of memory
        self.report()
        if link.order().kind != "train":  # it would be printed only when the run has ended
            names = " and ".join(dict.fromkeys(type(each).__name__ for each in optimizers))
            self.channel.send(about=f"The script trains {found.name}, with {names}.")
        self._graphs, self._replayers = compiled_graphs(), list[Replayer]()

    def _stated_samples(self) -> int | None:
        assert self.spec.script is not None
        stated = self.spec.script.samples_per_batch
        return self.spec.batch_size if isinstance(stated, str) else stated

    def _first_facts(self) -> Facts:
        model, files, trainer = self.found.model, self.found.source_files(), self.trainer
        script = ScriptFacts(
            world_size=self.totals.ranks,
            batch_held_by=_NO_TRAINER,
            model_signature=self.found.signature(),
        )
        if trainer:
            script = dataclasses.replace(
                script,
                trainer=trainer.name,
                batch_size=trainer.batch_size,
                accumulation=trainer.accumulation,
                batch_held_by=trainer.batch_held_by,
                split_matters=trainer.split_matters(),
                own_global_batch=trainer.own_global_batch,
            )
        return dataclasses.replace(
            facts_of(model, find_layers(model), self.found.head),
            has_backbone=bool(find_backbones(model)),
            has_attention=uses_attention(model, files),
            source_files={path: fingerprint(path) for path in (*files, *package_files())},
            script=script,
        )

    def _compare_with_the_study(self, is_first: bool) -> None:
        """Its files are as they were, but a config or a variable may have changed the script."""
        order, script = link.order(), self.facts.script
        assert script is not None
        if is_first and order.model_signature not in (None, script.model_signature):
            raise BadInput(
                "The script builds another model than the one that these settings were checked "
                "for; run `sweep tune` again."
            )
        if trainers.is_another_training(script.own_global_batch):
            message = (
                f"The script now has a global batch of {script.own_global_batch}, and was tuned "
                f"with {order.own_global_batch}. It keeps its own batch size and accumulation."
            )
            self.channel.warn("own_batch", message)
            print(f"stepsweep: {message}", file=sys.stderr)

    def report(self, **script_facts: Any) -> None:
        assert self.facts.script is not None
        script_facts |= {"own": self._own.values, "fixed": tuple(sorted(self._own.fixed))}
        script = dataclasses.replace(self.facts.script, **script_facts)
        self.facts = dataclasses.replace(self.facts, script=script)
        self.channel.send(facts=self.facts)

    def change(self) -> None:
        spec, undo = self.spec, self._target.undo
        if "compile" in self._own.values and any(
            SETTINGS[k].changes_graph for k in spec.turned_on if k in SETTINGS
        ):
            if link.order().number:  # what it has compiled so far would not notice our changes
                torch._dynamo.reset()
            undo.callback(torch._dynamo.reset)
        with noting_changes(self.found.modules(), undo):
            self._own.turn_off(undo)
            prepare_process(spec, self.device, undo)
            if not spec.leaves("precision"):
                self._set_precision()
            speed_up(self._target)
            if "cuda_graph" in spec.turned_on:
                self._replayers = replay_models(self._target, self.optimizers)
            if self._removes_waits and is_first_to("remove waits", undo):
                own_copies = copy_without_waiting(self.device, undo)
                if self._reads_losses_early:
                    read_losses_early(self.device, own_copies, undo)
            self._own.hide_from_its_compiler()
            self.watcher.watch(self.found.watched, eager_evaluation=spec.compile.enabled)
        self.watcher.restart(self.device)

    def _set_precision(self) -> None:
        numerics = resolve_precision(self.spec.precision, self.device)
        self.channel.send(precision=numerics.name)
        widen_weights(self.found.model, numerics)
        apply_precision(numerics, self._target)
        if self.trainer:  # it was told, and it also scales an fp16 loss
            return
        if numerics.compute is torch.float16:
            raise Unsupported("fp16 needs a loss scaler in the script's own loop; use bf16.")
        for entry in self.found.entries:
            wrap_forward(entry, computing_in(numerics.compute, self.device))

    def verify(self, losses: Any) -> None:
        """After the first forward pass, so that no row names a setting that did nothing."""
        self.channel.enter("the first step")
        self.facts = dataclasses.replace(self.facts, **facts_behind(losses))
        if self.facts.attends_in_fp32 and self.spec.leaves("precision"):
            self.report(other_precisions=faster_than_fp32(self.found.model, self.device))
        self._own.verify()
        verify(self._target)
        if self.spec.compile.enabled and compiled_graphs() == self._graphs:
            raise Unsupported(
                "Nothing was compiled, so the script would run eagerly. It must call the model "
                "or its layers, and TORCHDYNAMO_DISABLE must not be set."
            )

    def why_nothing_replays(self) -> str | None:
        return why_nothing_replays(self._replayers) if "cuda_graph" in self.spec.turned_on else None

    @contextlib.contextmanager
    def limiting_tokens(self) -> Iterator[None]:
        """Later calls keep no more tokens than those within, which show the peak."""
        limit = self._target.token_limit
        seen = limit.seen = Counter()
        yield
        limit.most, limit.seen = seen[True] or seen[False] or None, None
        self.report(token_limit=limit.most)

    def make_meter(self) -> Meter:
        if self.device.type != "cuda":
            return CpuMeter(self.spec, self.channel)
        before, makes_streams = link.asked().gpus_before, self._reads_losses_early
        meter = GpuMeter(self.spec, self.device, self.channel, before, makes_streams=makes_streams)

        def reset(original: Callable[..., None], *args: Any) -> None:
            meter.keep_peaks()  # a script may reset them to log peaks of its own
            original(*args)

        for name in ("_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"):
            if hasattr(torch._C, name):  # older versions lack the second
                link.undo.callback(around(torch._C, name, reset))
        return meter

    def watching(self, meter: Meter) -> contextlib.AbstractContextManager[None]:
        """Count the next steps towards the peak. A GPU's meter sees them unasked."""
        if not isinstance(meter, CpuMeter):
            return contextlib.nullcontext()
        gradients = (each.grad for each in self.found.model.parameters())
        return meter.watching(each for each in gradients if each is not None)

    def learn_batch(self, steps: Sequence[Step]) -> None:
        """Report the batch of the first steps, and check it against the settings."""
        totals, script = self.totals, self.facts.script
        assert script is not None and self.spec.script is not None
        # The first step may hold batches that the script only looked at. An epoch's last is short.
        usual = [step for step in steps[1:] if step.is_usual] or steps[-1:]
        fullest = max(usual, key=lambda step: totals.samples(step) or 0)
        samples, count = totals.samples(fullest), totals.micro_batches(fullest)
        if not (samples and count):
            cause = "Its optimizer steps without a call of `backward`; use that for the gradients."
            cause = STATE_IT if fullest.backward_passes else cause
            raise BadInput(f"The samples in the script's batches cannot be counted. {cause}")
        verify(self._target)  # some things show only in a backward pass
        notice_growth(self.watcher.rhythm, totals, [fullest])
        size = round(samples / count / totals.ranks)
        counted = [each for step in steps for each in counted_in(step)]
        tokens = [each for each in counted if each.tokens is not None and len(each.shape) == 2]
        self.facts = dataclasses.replace(
            self.facts,
            samples_per_step=samples,
            seq_len=max((each.shape[1] for each in tokens if totals.reads_tokens), default=None),
            padding_share=padding_share(counted),
            varied_shapes=len({each.shape[1:] for each in counted}) > 1,
        )
        self.report(
            batch_size=script.batch_size or size,
            accumulation=script.accumulation or count,
            code_files=code_files([*self.spec.script.named_files(), *configs_read(link.SCRATCH)])
            | {path: fingerprint(path) for path in package_files()},
            # After an earlier trial, a schedule may have moved on.
            learning_rates=() if link.order().number else tuple(s.learning_rate for s in steps),
        )
        if not (fullest.batches or totals.stated_samples):
            warn_if_unsure(self.found, fullest, size, len(self.optimizers))
        if not (self.trainer and self.trainer.batch_size):  # or its adapter has set them
            check_batch(size, count, samples)
        elif reason := why_loader_is_held(self.trainer, size, totals.has_larger_batches(fullest)):
            self.report(batch_held_by=reason)
        try:
            self._check_loader()
        except Unsupported as error:
            if link.order().kind != "train":
                raise
            self.channel.warn("unused_setting", f"{error} The loader runs as the script made it.")
        self._note_loader()
        self.report()

    def _check_loader(self) -> None:
        stream = LOADERS.training
        workers = link.given("data.workers")
        is_held = stream and (
            stream.is_steered or workers not in (None, stream.settings["data.workers"])
        )
        reason = stream and is_held and loader_settings().why_held(stream.dataset, stream.collate)
        if reason:
            raise Unsupported(f"data.workers would change what the script learns from: {reason}.")
        for key in (key for key in LOADER_KEYS if not self.spec.leaves(key)):
            if stream is None or stream.settings[key] != self.spec.speed[key]:
                needs = _LOADER_NEEDS.get(key) if stream else None
                needs = needs or "a DataLoader to train from"
                raise Unsupported(f"{key} has no effect, because it needs {needs}.")

    def _note_loader(self) -> None:
        if (stream := LOADERS.feeding) is None:
            return
        own = {key: spell(value) for key, value in stream.settings.items() if value is not None}
        self._own.values |= {key: value for key, value in own.items() if self.spec.leaves(key)}
        # An iterable data set may repeat itself in each worker, so its workers stay.
        if not isinstance(stream.dataset, IterableDataset):
            counts = worker_counts(stream.batch_bytes, self.totals.ranks)
            self.facts = dataclasses.replace(self.facts, worker_counts=counts)
        if stream.has_plain_batches and isinstance(stream.dataset, Sized):
            self.report(examples=len(stream.dataset))

    def examine_the_data_set(self) -> None:
        """Tell a study what it may do with the workers."""
        if not (self.facts.worker_counts and (stream := LOADERS.training)):
            return
        parts = stream.dataset, stream.collate, stream.is_batched
        if self.spec.leaves("data.workers"):
            reason = loader_settings().examine(*parts).held_by
            self.facts = dataclasses.replace(self.facts, workers_held_by=reason)
        self.report(can_keep_workers=loader_settings().can_keep_workers(*parts))
