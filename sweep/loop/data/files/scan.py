"""Read a data set once, into memory-mapped columns of token ids."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from sweep.base.errors import BadInput
from sweep.loop.data.collate import IGNORED
from sweep.loop.data.files.cache import cached_folder
from sweep.loop.data.files.chats import after_prompt
from sweep.loop.data.files.columns import Ragged
from sweep.loop.data.files.containers import Container
from sweep.loop.data.files.forms import Draft, Reading

NO_TARGET = 2**31 - 1
_PENDING_SIZE = 2**19  # text is tokenized in batches of about this many characters
_ROW_SIZE = 64  # what a row counts towards that beside its text, so that empty rows add up too
_MOST_CLASSES = 2**16  # a column with more values than this holds no classes
_BAR_CELLS = 20
# Each is given a progress bar while a file is read, and None at the end.
listeners: list[Callable[[str | None], None]] = []


@dataclass
class Summary:
    """What a scan learnt about the inputs, or about the labels."""

    largest_id: int = 0
    largest_id_place: str = ""
    had_text: bool = False
    last_ids: list[int] = field(default_factory=list)  # the first two in which sequences end


@dataclass(frozen=True, kw_only=True)
class Scanned:
    inputs: Ragged
    labels: Ragged  # empty for an example without any; a class is its place in `classes`
    first_targets: np.ndarray  # the place of each example's first token that has a loss
    summaries: tuple[Summary, Summary]
    classes: list[str]
    advice: str | None


def scan(files: Sequence[Path], reading: Reading, *, always_jsonl: bool = False) -> Scanned:
    purpose = [vars(reading) | {"tokenizer": reading.tokenizer.identity()}, always_jsonl]
    folder, found = cached_folder(
        files, purpose, lambda folder: _write(files, reading, always_jsonl, folder)
    )
    sizes = np.memmap(folder / "sizes", dtype=np.int32, mode="r").reshape(-1, 3)

    def column(name: str, lengths: np.ndarray) -> Ragged:
        tokens = np.memmap(folder / name, dtype=np.int32, mode="r") if lengths.any() else lengths
        return Ragged(np.asarray(tokens), lengths.cumsum() - lengths, lengths)

    return Scanned(
        inputs=column("inputs", sizes[:, 0].astype(np.int64)),
        labels=column("labels", sizes[:, 1].astype(np.int64)),
        first_targets=np.asarray(sizes[:, 2]),
        summaries=(Summary(**found["inputs"]), Summary(**found["labels"])),
        classes=found["classes"],
        advice=found["advice"],
    )


def _write(files: Sequence[Path], reading: Reading, always_jsonl: bool, folder: Path) -> Any:
    advice = None
    with contextlib.ExitStack() as held:
        names = ("inputs", "labels", "sizes")
        writer = _Writer(reading, {n: held.enter_context((folder / n).open("wb")) for n in names})
        held.callback(_tell, None)
        for number, file in enumerate(files):
            container = Container(file, reading.known_columns, always_jsonl=always_jsonl)
            for count, (place, row) in enumerate(container.rows()):
                try:
                    writer.add(place, reading.draft(row))
                except BadInput as error:
                    raise BadInput(f"{place}: {error}") from None
                if count == 0:
                    advice = advice or reading.passed_over(row)
                if writer.pending_size > _PENDING_SIZE:
                    writer.flush()
                    _tell(_bar(file, (number + container.share_read()) / len(files)))
        writer.flush()
    if not writer.summaries["inputs"].last_ids:
        raise BadInput(f"{files[0]} has no examples with tokens.")
    summaries = {name: dataclasses.asdict(each) for name, each in writer.summaries.items()}
    return summaries | {"classes": list(writer.classes), "advice": advice}


def _bar(file: Path, share: float) -> str:
    cells = "#" * round(min(share, 1) * _BAR_CELLS)
    return f"reading {file.name} [{cells:<{_BAR_CELLS}}] {min(share, 1):.0%}"


def _tell(bar: str | None) -> None:
    for listener in listeners:
        listener(bar)


class _Writer:
    """Tokenizes examples a batch at a time, and appends them to the cache's files."""

    def __init__(self, reading: Reading, files: dict[str, IO[bytes]]) -> None:
        self._reading, self._files = reading, files
        self._pending: list[tuple[str, Draft]] = []
        self.pending_size = 0
        self.summaries = {"inputs": Summary(), "labels": Summary()}
        self.classes: dict[str, int] = {}

    def add(self, place: str, draft: Draft) -> None:
        if draft.class_name is not None:
            number = self.classes.setdefault(draft.class_name, len(self.classes))
            if number >= _MOST_CLASSES:
                raise BadInput(f"there are over {_MOST_CLASSES:,} classes; check data.label_field.")
            draft = draft._replace(labels=np.array([number]))
        self._pending.append((place, draft))
        self.pending_size += _ROW_SIZE + len(draft.inputs)
        self.summaries["inputs"].had_text |= isinstance(draft.inputs, str) or draft.was_chat
        self.summaries["labels"].had_text |= isinstance(draft.labels, str)

    def flush(self) -> None:
        parts = [(draft.inputs, draft.labels, draft.prompt) for _, draft in self._pending]
        texts = [part for each in parts for part in each if isinstance(part, str)]
        encoded = iter(self._reading.tokenizer.encode(texts) if texts else ())

        def ids(part: np.ndarray | str | None) -> np.ndarray:
            found = next(encoded) if isinstance(part, str) else part
            return np.asarray(() if found is None else found, dtype=np.int32)

        sizes = []
        for (place, draft), each in zip(self._pending, parts, strict=True):
            inputs, labels, prompt = map(ids, each)
            if draft.prompt is not None:
                labels = np.where(after_prompt(inputs, prompt), inputs, IGNORED)
            self._append("inputs", inputs, place)
            self._append("labels", labels, place)
            sizes.append((len(inputs), len(labels), self._first_target(labels)))
        self._files["sizes"].write(np.array(sizes, dtype=np.int32).tobytes())
        self._pending, self.pending_size = [], 0

    def _first_target(self, labels: np.ndarray) -> int:
        """A causal model predicts no first token."""
        first = int(self._reading.task == "causal-lm")
        if not len(labels):
            return first
        targets = np.flatnonzero(labels[first:] != IGNORED)
        return int(targets[0]) + first if len(targets) else NO_TARGET

    def _append(self, name: str, ids: np.ndarray, place: str) -> None:
        if not len(ids):
            return
        summary = self.summaries[name]
        if (largest := int(ids.max())) > summary.largest_id:
            summary.largest_id, summary.largest_id_place = largest, place
        if len(summary.last_ids) < 2 and ids[-1] not in summary.last_ids:
            summary.last_ids.append(int(ids[-1]))
        self._files[name].write(ids.astype(np.int32).tobytes())
