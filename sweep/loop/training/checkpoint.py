"""Checkpoints that appear whole or not at all, and whose loading executes no code."""

import json
import os
import pickle
import random
import shutil
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sweep.base.errors import BadInput
from sweep.base.files import writing
from sweep.loop.assembly import Assembly
from sweep.records.format import FORMAT_VERSION, without_version
from sweep.trial.sketch import local_part

_SUMMED_VALUES = 4096  # enough to tell another model, and few enough that fp32 holds the sum


def saved_checkpoints(folder: Path) -> list[Path]:
    return sorted(
        folder.glob("checkpoints/step-*"), key=lambda path: int(path.name.removeprefix("step-"))
    )


def save_checkpoint(assembly: Assembly, folder: Path, position: dict[str, int]) -> None:
    ranks, setup = assembly.ranks, assembly.step.setup
    final = folder / "checkpoints" / f"step-{position['step']:08d}"
    draft = final.with_name("unfinished")
    with writing(final):
        if ranks.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir(parents=True)
        ranks.barrier()
        own = {
            "scheduler": setup.scheduler.state_dict() if setup.scheduler else None,
            "scaler": setup.scaler.state_dict(),
            "random": _random_state(assembly.place.device),
            "frozen": _frozen_sums(assembly),
        }
        if assembly.spec.parallel.kind == "none":
            own |= {
                "model": assembly.changing(assembly.caller.model.state_dict()),
                "optimizer": setup.optimizer.state_dict(),
            }
        else:
            from sweep.loop.training.sharded import save_sharded  # deferred: slow to import

            own["optimizer"] = save_sharded(assembly, draft / "shards")
        _save(own, draft / f"rank-{ranks.rank}.pt")
        ranks.barrier()
        if ranks.rank == 0:
            state = {
                "format_version": FORMAT_VERSION,
                **position,
                "files": assembly.facts.source_files,
            }
            _save(json.dumps(state), draft / "state.json")
            draft.rename(final)
            for old in saved_checkpoints(folder)[: -assembly.spec.train.keep_checkpoints]:
                shutil.rmtree(old.rename(draft))  # never a half-deleted one under a real name
        ranks.barrier()


def _frozen_sums(assembly: Assembly) -> torch.Tensor:
    """Exact sums over the first bytes of each weight that a checkpoint leaves out."""
    sums = []
    for weight in assembly.caller.parameters():
        if assembly.built.base_parameters and not weight.requires_grad:
            first = local_part(weight.data).flatten()[:_SUMMED_VALUES]
            sums.append(int(first.view(torch.uint8).sum()))
    return torch.tensor(sums, dtype=torch.float32)


def _save(content: Any, path: Path) -> None:
    with path.open("wb") as file:
        if isinstance(content, str):
            file.write(content.encode())
        else:
            try:
                torch.save(content, file)
            except RuntimeError as error:  # torch hides the cause of a failed write
                raise error.__context__ or error from None
        file.flush()
        os.fsync(file.fileno())


def load_checkpoint(assembly: Assembly, path: Path) -> dict[str, int]:
    """Restore everything, and give the position: steps and tokens done."""
    setup = assembly.step.setup
    try:
        position = without_version(json.loads((path / "state.json").read_text()), str(path))
        for name, version in position.pop("files").items():
            if assembly.facts.source_files.get(name, version) != version:
                raise BadInput(f"{name} has changed since {path}; undo that, or use another `out`.")
        with warnings.catch_warnings(action="ignore"):
            own = torch.load(path / f"rank-{assembly.ranks.rank}.pt", "cpu", weights_only=True)
        if not torch.equal(own.get("frozen", torch.zeros(0)), _frozen_sums(assembly)):
            raise BadInput(
                f"The frozen weights are not those that {path} was trained on, and it holds only "
                "the adapter; restore the model that it began with, or use another `out`."
            )
        if assembly.spec.parallel.kind == "none":
            model = assembly.caller.model
            if own["model"].keys() != assembly.changing(model.state_dict()).keys():
                raise ValueError("its weights are those of another model")
            model.load_state_dict(own["model"], strict=False)
            setup.optimizer.load_state_dict(own["optimizer"])
        else:
            from sweep.loop.training.sharded import load_sharded

            load_sharded(assembly, path / "shards", own["optimizer"])
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, RuntimeError, EOFError, KeyError, pickle.UnpicklingError) as error:
        if isinstance(error, BadInput):
            raise
        reason = "it holds more than data" if isinstance(error, pickle.UnpicklingError) else error
        raise BadInput(
            f"Cannot load {path}: {reason}. Delete it to go on from the checkpoint before."
        ) from None
    if setup.scheduler is not None:
        setup.scheduler.load_state_dict(own["scheduler"])
    setup.scaler.load_state_dict(own["scaler"])
    _restore_random_state(own["random"], assembly.place.device)
    return position


def _random_state(device: torch.device) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (kind, keys.tolist(), *rest),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state(device) if device.type == "cuda" else None,
    }


def _restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
