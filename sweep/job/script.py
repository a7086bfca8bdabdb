"""The user's own script as a job."""

import dataclasses
import os
import shlex
import textwrap
from collections.abc import Collection, Sequence
from typing import Any

from sweep.base.secrets import masked
from sweep.catalog.declaration import Situation, label_of
from sweep.catalog.script import BATCH_KEYS, Checked, Script, split_variables
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.job.protocol import Job
from sweep.records.defaults import SCRIPT
from sweep.records.record import Facts, Record, ScriptFacts, waits_for_host

# A probe follows the script for about this long. A trainer's steps are all alike, but a loop of the
# user's own may do something only in every few of them.
_PROBE_SECONDS, _TRAINER_STEPS, _LOOP_STEPS, _MOST_STEPS = 2.0, 3, 8, 24
_STEPS_WITH_REPLAYS = 10  # where CUDA graphs may win; their first replay is in the sixth step
_TITLE_WIDTH = 60
# What a script has that does not turn it on.
_OFF_LABELS = dict.fromkeys(("optimizer.fused", "data.non_blocking", "cuda_graph"), "false")
_OFF_LABELS["padding"] = "kept"


def script_facts(facts: Facts | None) -> ScriptFacts:
    return (facts and facts.script) or ScriptFacts()


class ScriptJob(Job):
    driver, settings = "sweep.script.parent.host", SCRIPT_SETTINGS
    has_our_loop, is_command = False, True

    @property
    def _script(self) -> Script:
        assert self.spec.script is not None
        return self.spec.script

    @property
    def name(self) -> str:
        return self._own_words()[0]

    @property
    def title(self) -> str:
        return textwrap.shorten(" ".join(self._own_words()), _TITLE_WIDTH, placeholder=" ...")

    def _own_words(self) -> list[str]:
        """The script's name and its flags, without the Python or the launcher before them."""
        _, words = split_variables(self._script.command)
        for place, word in enumerate(words):
            if word.endswith((".py", ".sh")):
                return [os.path.basename(word), *words[place + 1 :]]
        if "-m" in words[:-1]:
            return words[words.index("-m") + 1 :]
        return ["the script"] if "-c" in words else [os.path.basename(words[0]), *words[1:]]

    def label(self) -> str:
        return _spelt(self._given() | self._script.values) or self.title

    def changes_from(self, start: Record, best: Record) -> dict[str, tuple[str, str]]:
        old, new = script_facts(start.facts), script_facts(best.facts)
        changes = {
            key: (str(getattr(old, key) or start.config[key]), str(getattr(new, key)))
            for key in BATCH_KEYS[:2]
        }
        for key, setting in SCRIPT_SETTINGS.items():
            if not self.spec.leaves(key):
                unasked = _OFF_LABELS.get(key) or (
                    setting.default_label if setting.stage else SCRIPT
                )
                before = old.own.get(key, "" if unasked == SCRIPT else unasked)
                changes[key] = before, label_of(self.spec.speed[key])
        values = start.config["script"]["values"]
        return changes | {key: (values[key], now) for key, now in self._script.values.items()}

    def planned_steps(self, facts: Facts | None) -> int | None:
        return script_facts(facts).planned_steps

    def _given(self) -> dict[str, Any]:
        spec = self.spec
        given = {key: label_of(spec.speed[key]) for key in spec.speed if not spec.leaves(key)}
        return given | {key: getattr(spec, key) for key in BATCH_KEYS[:2]}

    def workload(self) -> str:
        return repr(masked(dataclasses.asdict(self._script)))

    def start_key(self) -> tuple[object, ...] | None:
        spec, script = self.spec, self._script
        if script.restart or spec.precision.fp8_width:  # float8 replaces the script's modules
            return None
        return script.command, script.given(vars(spec)), spec.device, *self._read_at_start()

    def batch_size_in(self, record: Record) -> int | None:
        return self.spec.batch_size or script_facts(record.facts).batch_size

    def world_size_in(self, record: Record) -> int:
        has_run = record.facts and record.facts.script
        return script_facts(record.facts).world_size if has_run else self.spec.parallel.world_size

    def padding_remedy(self) -> str:
        return "padding=none, grouping examples by length, or packing them"

    def can_begin_again(self, facts: Facts | None) -> bool:
        return script_facts(facts).trainer is not None

    def situation(self, facts: Facts | None, on_gpu: bool) -> Situation:
        has_trainer = script_facts(facts).trainer is not None
        return dataclasses.replace(super().situation(facts, on_gpu), has_trainer=has_trainer)

    def own_settings(self, facts: Facts | None) -> dict[str, str]:
        return script_facts(facts).own

    def fixed_settings(self, facts: Facts | None) -> Collection[str]:
        return script_facts(facts).fixed

    def order_after(self, record: Record) -> dict[str, Any]:
        facts, script = record.facts, script_facts(record.facts)
        assert facts is not None
        parts = {"longest_index": script.longest_index, "keeps_streams": bool(facts.worker_counts)}
        if script.untimed_steps is None or not (samples := facts.samples_per_step):
            return parts
        return parts | {"timed_samples": (script.untimed_steps * samples, record.steps * samples)}

    def run_seconds(self, attempts: Sequence[Record], seconds_per_step: float) -> float | None:
        facts = attempts[0].facts
        script = script_facts(facts)
        if not (facts and script.planned_steps):
            return None
        starts = filter(None, (script_facts(each.facts).start_seconds for each in attempts))
        seconds = (
            min(starts, default=seconds_per_step) + (script.planned_steps - 1) * seconds_per_step
        )
        ends = next(filter(None, (each.study and each.study.epoch_ends for each in attempts)), ())
        if ends and script.examples and facts.samples_per_step:
            epochs = round(script.planned_steps / max(1, script.examples / facts.samples_per_step))
            seconds += sum(ends[: max(1, epochs)]) + max(0, epochs - len(ends)) * ends[-1]
        return seconds

    def times_the_baselines_steps(self, facts: Facts | None) -> bool:
        return script_facts(facts).untimed_steps is not None

    def has_epochs_of_its_own(self, record: Record) -> bool:
        script = script_facts(record.facts)
        return bool(not script.trainer and script.world_size == 1 and script.examples)

    def other_precisions(self, facts: Facts | None) -> Sequence[str]:
        return script_facts(facts).other_precisions if self.spec.leaves("precision") else ()

    def probe_order(self, example: Record, samples: int | None = None) -> dict[str, Any]:
        script, parts = script_facts(example.facts), super().probe_order(example)
        has_one_shape = example.facts and not example.facts.varied_shapes
        if has_one_shape and waits_for_host(example.host_share) and not self.spec.tune.proof_steps:
            parts["proof_steps"] = max(parts["proof_steps"], _STEPS_WITH_REPLAYS)
        fitting = round(_PROBE_SECONDS / (example.seconds_per_step or _PROBE_SECONDS))
        if script.trainer:  # how it ends an epoch is known
            return parts | {"probe_steps": min(_LOOP_STEPS, max(_TRAINER_STEPS, fitting))}
        parts["probe_steps"] = min(_MOST_STEPS, max(_LOOP_STEPS, fitting))
        own = example.facts and example.facts.samples_per_step
        if script.examples and own and script.examples % own:
            parts["ragged_epoch"] = script.examples, own
        return parts

    def checked(self, best: Record, start: Record, has_own_sizes: bool) -> Checked | None:
        assert best.facts is not None
        script, samples = script_facts(best.facts), start.facts and start.facts.samples_per_step
        is_freed = has_own_sizes or samples not in (None, best.facts.samples_per_step)
        return Checked(
            files=script.code_files,
            model=script.model_signature,
            own_global_batch=script.own_global_batch,
            has_indexed_data=bool(best.facts.worker_counts),
            token_limit=script.token_limit,
            own=tuple(script.own),
            probe=self.probe_order(best),
            start_batch=None if is_freed else {key: start.config[key] for key in BATCH_KEYS},
        )

    def remarks(self, record: Record) -> list[str]:
        if record.role == "train":
            return self._about_the_real_run(record)
        if not (record.facts and (script := record.facts.script)):
            return []
        batch = f"{script.batch_size} x {script.accumulation}"
        ranks = f" on each of {script.world_size} ranks" if script.world_size > 1 else ""
        remarks = [f"A step has {record.facts.samples_per_step:,} samples, as {batch}{ranks}."]
        has_evaluated = record.study and record.study.has_evaluated
        if unseen := [
            each for each in script.unseen if not (has_evaluated and each == "evaluation")
        ]:
            remarks.append(
                f"Not seen: {' and '.join(unseen)}. The real run may need more memory there."
            )
        return remarks

    def _about_the_real_run(self, record: Record) -> list[str]:
        given = self._given() | {"memory_cap": self.spec.memory_cap}
        given = {
            key: value for key, value in given.items() if value and not self._script.takes(key)
        }
        remarks = []
        if given and record.status in ("error", "oom", "unsupported"):
            first = next(iter(given))
            remarks.append(
                f"These settings were in place: {_spelt(given)}. To go on without one, add it to "
                f"the command as in {first}={'null' if first == 'memory_cap' else SCRIPT}. "
                "To go on without any, run the script by itself: "
                f"{shlex.join(self._script.words(record.config))}"
            )
        if record.peak_bytes and not record.on_gpu:
            remarks.append("On a CPU, the peak is that of one early step, without evaluation.")
        return remarks


def _spelt(settings: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items() if value is not None)
