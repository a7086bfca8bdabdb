"""How other trainers are told a setting, where that takes more than a line."""

from sweep.catalog.declaration import Export, Trainer
from sweep.catalog.groups import Compile


def compile_export(value: Compile, trainer: Trainer) -> Export | None:
    if trainer != "transformers" or value.scope != "model" or value.wants_cuda_graphs:
        return None
    lost = ["compile.options"] if value.options else []
    if value.memory_budget is not None:
        lost.append("compile.memory_budget")
    return Export({"torch_compile": True, "torch_compile_mode": value.mode}, lost)


def checkpointing_export(share: float, trainer: Trainer) -> Export | None:
    if trainer != "transformers":
        return None
    lost = [f"activation_checkpointing={share} (all layers)"] if share < 1 else []
    return Export({"gradient_checkpointing": True}, lost)
