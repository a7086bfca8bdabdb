"""metrics.jsonl, and TensorBoard if it is asked for. Only rank 0 writes."""

import json
import os
from pathlib import Path
from typing import Any

from torch import Tensor

from sweep.base.errors import optional_import
from sweep.base.files import writing
from sweep.records.format import to_json


class MetricsLog:
    def __init__(self, folder: Path, steps_done: int, *, tensorboard: bool) -> None:
        self._path = folder / "metrics.jsonl"
        self._board = None
        if tensorboard:
            optional_import("tensorboard", "tensorboard")
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(folder / "tensorboard"), purge_step=steps_done + 1)
        self._forget_after(steps_done)

    def _forget_after(self, step: int) -> None:
        """The steps after the checkpoint will be run again, and each is logged once."""
        with writing(self._path), self._path.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
            file.truncate(kept)

    def write(self, lines: list[dict[str, Any]], *, durably: bool = False) -> None:
        with writing(self._path), self._path.open("a", encoding="utf-8") as file:
            file.writelines(to_json(line) + "\n" for line in lines)
            if durably:
                file.flush()
                os.fsync(file.fileno())
        if self._board is None:
            return
        for line in lines:
            for name, value in line.items():
                if isinstance(value, str):
                    self._board.add_text(name, value, line["step"])
                elif value is not None and name != "step":
                    self._board.add_scalar(name, value, line["step"])
        if durably:
            self._board.flush()

    def histogram(self, name: str, values: Tensor, step: int) -> None:
        if self._board is not None:
            self._board.add_histogram(name, values.detach().float().cpu(), step)

    def close(self) -> None:
        if self._board is not None:
            self._board.close()
