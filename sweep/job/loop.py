"""The built-in loop as a job."""

import dataclasses

from sweep.base.checking import spell
from sweep.base.tree import lookup
from sweep.catalog.settings import SETTINGS
from sweep.job.protocol import Job
from sweep.records.record import Record


class LoopJob(Job):
    driver, settings, has_our_loop, is_command = "sweep.loop.work", SETTINGS, True, False

    @property
    def name(self) -> str:
        return self.spec.model.preset

    def label(self) -> str:
        key = "batch_size" if self.spec.batch_size else "token_budget"
        return f"model={self.name} {key}={getattr(self.spec, key)}"

    def changes_from(self, start: Record, best: Record) -> dict[str, tuple[str, str]]:
        def label(record: Record, key: str) -> str:
            value = lookup(record.config, key)
            return str(value.get("preset")) if isinstance(value, dict) else spell(value)

        return {key: (label(start, key), label(best, key)) for key in best.varied | start.varied}

    def workload(self) -> str:
        return repr(dataclasses.asdict(self.spec.model) | {"args": None})

    def start_key(self) -> tuple[object, ...] | None:
        """Each trial builds its model anew, but the user's code may keep state of its own."""
        if self.spec.model.runs_user_code or self.spec.parallel.kind != "none":
            return None
        return self.spec.device, *self._read_at_start()

    def batch_size_in(self, record: Record) -> int | None:
        return self.spec.batch_size

    def world_size_in(self, record: Record) -> int:
        return self.spec.parallel.world_size

    def padding_remedy(self) -> str:
        if self.spec.data.batching == "pack":
            return "a longer seq_len, whose rows fill more evenly"
        budget = "a smaller token_budget" if self.spec.token_budget else "token_budget"
        return f"{budget}, or data.batching=pack for a causal model"

    def libraries(self) -> list[str]:
        sharding = ["torch.distributed.fsdp"] * (self.spec.parallel.kind == "fsdp")
        return [self.driver, "torch._dynamo", *self.spec.model.libraries(), *sharding]
