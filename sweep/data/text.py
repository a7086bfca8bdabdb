"""The `data` group's token data, checked against a model and made ready for batching."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch.nn.functional as F

from sweep.base.errors import BadInput
from sweep.catalog.groups import JsonlData, SyntheticData, TokenData
from sweep.catalog.spec import TrialSpec
from sweep.data import jsonl
from sweep.data.collate import Example, collate_packed, collate_padded, padded_length
from sweep.data.columns import Column, RandomTokens, flat_file
from sweep.data.documents import Documents
from sweep.data.examples import Examples, held_out_count
from sweep.data.packing import PackedRows, pack
from sweep.data.tokenizer import BYTES, Tokenizer

_UNBOUNDED = 2**31 - 1  # stands for no limit on length: the most that 32 bits can count


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What a model asks of its data. A field is None where unknown, as for the user's own model."""

    size: int | None = None
    context: int | None = None
    seq_len: int | None = None  # the model's default
    pad_id: int = 0
    end_id: int | None = None
    classes: int = 2
    tokenizer: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True, kw_only=True)
class TextData:
    examples: Examples
    held_out: Examples | None
    seq_len: int
    decode: Callable[[list[int]], str]
    files: tuple[str, ...]
    warnings: dict[str, str]


def text_data(
    spec: TrialSpec,
    task: str,
    vocabulary: Vocabulary,
    hold_out: bool,
    collate: Callable[[list[Any]], Any] | None = None,
) -> TextData:
    reader = _Reader(spec, task, vocabulary)
    if isinstance(spec.data, SyntheticData):
        files = []
    else:
        paths = (spec.data.path, spec.data.eval_path)
        files = [Path(path).expanduser().resolve() for path in paths if path]
    # The first set is for training. The second, if there is one, is for evaluation.
    sets = [reader.read(file) for file in files] if files else [reader.synthesize()]
    if hold_out and len(files) == 1:
        sets = _hold_out(sets[0], spec)
    batching = _packed if spec.data.batching == "pack" else _padded
    examples = [batching(spec, documents, vocabulary, collate) for documents in sets]
    if examples[0].truncated:
        reader.warnings["truncated"] = (
            f"{examples[0].truncated:,} of {len(sets[0]):,} examples are longer than "
            f"{reader.seq_len} tokens and were truncated; raise seq_len to keep them whole."
        )
    longest = int(sets[0].lengths(sets[0].inputs).max())
    return TextData(
        examples=examples[0],
        held_out=examples[1] if len(examples) > 1 else None,
        seq_len=longest if reader.seq_len == _UNBOUNDED else reader.seq_len,
        decode=reader.decode,
        files=tuple(map(str, files)),
        warnings=reader.warnings,
    )


def _hold_out(documents: Documents, spec: TrialSpec) -> list[Documents]:
    """The documents to train on and, if there are enough, the last few to evaluate on."""
    count = held_out_count(len(documents), spec)
    if not count:
        return [documents]
    return [
        dataclasses.replace(documents, kept=documents.kept[:-count]),
        dataclasses.replace(documents, kept=documents.kept[-count:]),
    ]


def _seq_len(spec: TrialSpec, task: str, vocabulary: Vocabulary) -> int:
    context = vocabulary.context or _UNBOUNDED
    if (spec.seq_len or 0) > context:
        raise BadInput(
            f"seq_len={spec.seq_len} is beyond the model's context; use at most {context}."
        )
    if spec.seq_len == 1 and task == "causal-lm":
        raise BadInput("seq_len=1 leaves no next token to predict; use at least 2.")
    if spec.data.batching == "pack" and task != "causal-lm":
        raise BadInput(f"data.batching=pack is for causal language models, not for {task}.")
    if spec.seq_len:
        return spec.seq_len
    if isinstance(spec.data, JsonlData) and spec.data.batching == "pad":
        return context
    if vocabulary.seq_len is None:
        raise BadInput("seq_len needs a value: the length of each row.")
    return min(vocabulary.seq_len, context)


class _Reader:
    def __init__(self, spec: TrialSpec, task: str, vocabulary: Vocabulary) -> None:
        self._spec, self._task, self._vocabulary = spec, task, vocabulary
        self.seq_len = _seq_len(spec, task, vocabulary)
        self._shortest = 2 if task == "causal-lm" else 1
        self._chosen = getattr(spec.data, "tokenizer", None) or vocabulary.tokenizer
        self._tokenizer = Tokenizer(self._chosen or BYTES, vocabulary.trust_remote_code)
        self._had_text = False
        self.warnings: dict[str, str] = {}

    def decode(self, ids: list[int]) -> str:
        if self._had_text or getattr(self._spec.data, "tokenizer", None):
            return self._tokenizer.decode(ids)
        return " ".join(map(str, ids))

    def synthesize(self) -> Documents:
        min_len = getattr(self._spec.data, "min_len", None) or self.seq_len
        if not self._shortest <= min_len <= self.seq_len:
            raise BadInput(
                f"data.min_len={min_len} must be from {self._shortest} to seq_len={self.seq_len}."
            )
        assert self._vocabulary.size is not None
        tokens = RandomTokens(
            vocab_size=self._vocabulary.size,
            min_len=min_len,
            max_len=self.seq_len,
            seed=self._spec.seed,
            end_id=self._vocabulary.end_id,
        )
        return self._documents(tokens, None, "The data")

    def read(self, path: Path) -> Documents:
        data = self._spec.data
        if isinstance(data, TokenData):
            rows, largest = flat_file(path, data.dtype, self.seq_len)
            self._check_ids(largest, self._vocabulary.size, f"{path}", "check data.dtype")
            return self._documents(rows, None, str(path))
        assert isinstance(data, JsonlData)
        if data.label_field and self._task == "masked-lm":
            raise BadInput("data.label_field has no use for a masked language model.")
        columns = jsonl.scan(path, data.field, data.label_field, self._tokenizer)
        self._had_text |= any(column.had_text for column in columns)
        if self._had_text and not self._chosen:
            self.warnings["byte_tokens"] = (
                "The model has no tokenizer, so each UTF-8 byte of the text is one token; "
                "set data.tokenizer to measure real lengths."
            )
        classifies = self._task == "sequence-classification"
        limits = [self._vocabulary.size, self._vocabulary.classes if classifies else None]
        for scanned, limit in zip(columns, limits, strict=False):
            where = f"{path}, line {scanned.largest_id_line}"
            remedy = "check the tokenizer and the model's config"
            self._check_ids(scanned.largest_id, limit or self._vocabulary.size, where, remedy)
        inputs = columns[0].column
        labels = columns[1].column if data.label_field else None
        if labels is not None and self._task != "seq2seq-lm":
            wrong = labels.lengths != (1 if classifies else inputs.lengths)
            if wrong.any() or columns[1].had_text:
                need = "one class number" if classifies else "one label for each input id"
                raise BadInput(
                    f"{path}, example {wrong.argmax() + 1}: {data.label_field} must hold {need}."
                )
        return self._documents(inputs, labels, str(path))

    @staticmethod
    def _check_ids(largest: int, limit: int | None, where: str, remedy: str) -> None:
        if limit is not None and largest >= limit:
            raise BadInput(
                f"{where}: the id {largest} is beyond the model's vocabulary of {limit}; {remedy}."
            )

    def _documents(self, inputs: Column, labels: Column | None, name: str) -> Documents:
        usable = inputs.lengths >= self._shortest
        if labels is not None:
            usable &= labels.lengths > 0
        if not usable.any():
            raise BadInput(f"{name} has no example of {self._shortest} or more tokens.")
        if not usable.all():
            self.warnings["short_examples"] = (
                f"{name}: {int((~usable).sum()):,} examples have nothing to predict, "
                "and were left out."
            )
        needs_labels = self._task in ("seq2seq-lm", "sequence-classification")
        if needs_labels and labels is None and not isinstance(self._spec.data, SyntheticData):
            self.warnings["made_up_labels"] = (
                "The labels are made up (for seq2seq, the inputs); set data.label_field."
            )
        masks_text = self._task == "masked-lm" and self._had_text
        mask_id = self._tokenizer.mask_id() if masks_text else None
        if mask_id is None:  # the vocabulary's last id stands in for a mask token
            mask_id = (self._vocabulary.size or 1) - 1
        return Documents(
            task=self._task,
            inputs=inputs,
            labels=labels,
            kept=np.flatnonzero(usable),
            seq_len=self.seq_len,
            seed=self._spec.seed,
            classes=self._vocabulary.classes,
            mask_id=mask_id,
        )


def _described(spec: TrialSpec, documents: Documents) -> dict[str, Any]:
    """The fields of `Examples` that are the same whether documents are padded or packed."""
    lengths = documents.lengths(documents.inputs)
    cut = documents.inputs.lengths > documents.seq_len
    if documents.labels is not None:
        cut |= documents.labels.lengths > documents.seq_len
    return {
        "synthetic": isinstance(spec.data, SyntheticData),
        "truncated": int(cut[documents.kept].sum()),
        "attended_length": float((lengths**2).sum() / lengths.sum()),
    }


def _padded(
    spec: TrialSpec,
    documents: Documents,
    vocabulary: Vocabulary,
    collate: Callable[[list[Any]], Any] | None,
) -> Examples:
    lengths = tokens = sources = documents.lengths(documents.inputs)
    static = lengths.min() == lengths.max()
    two_sided: dict[str, Any] = {}
    if documents.task == "seq2seq-lm":
        targets = documents.lengths(documents.labels or documents.inputs)
        lengths, tokens = np.maximum(sources, targets), sources + targets
        static &= targets.min() == targets.max()
        longest = {"input_ids": int(sources.max()), "labels": int(targets.max())}
        two_sided = {
            "slots": lambda batch: batch["input_ids"].numel() + batch["labels"].numel(),
            "widest": functools.partial(_widest_on_both_sides, longest=longest),
        }
    multiple = 1 if static or collate else spec.data.pad_multiple
    limit = min(documents.seq_len, spec.token_budget or _UNBOUNDED)
    if collate is None:
        pad_id_is_valid = 0 <= vocabulary.pad_id < (vocabulary.size or 1)
        is_users_model = vocabulary.size is None
        sees_padding = not static and documents.task != "causal-lm"
        collate = functools.partial(
            collate_padded,
            multiple=multiple,
            limit=limit,
            pad_id=vocabulary.pad_id if pad_id_is_valid else 0,
            with_mask=is_users_model or sees_padding,
        )
    return Examples(
        dataset=documents,
        collate=collate,
        lengths=padded_length(lengths, multiple, limit),
        tokens=tokens,
        static=bool(static),
        **two_sided,
        **_described(spec, documents),
    )


def _widest_on_both_sides(examples: list[Example], longest: dict[str, int]) -> list[Example]:
    """Lengthen the first example's source and target to the most that this batch could have.

    A batch may pair one example's long source with another's long target.
    """
    width = max(len(ids) for example in examples for ids in example.values())
    first = {"labels": examples[0]["input_ids"], **examples[0]}
    widened = {
        name: F.pad(ids, (0, min(width, longest[name]) - len(ids)), value=int(ids[-1]))
        for name, ids in first.items()
    }
    return [widened, *examples[1:]]


def _packed(
    spec: TrialSpec,
    documents: Documents,
    vocabulary: Vocabulary,
    collate: Callable[[list[Any]], Any] | None,
) -> Examples:
    if collate is not None:
        raise BadInput("data.batching=pack makes its own batches; leave Workload.collate out.")
    lengths = documents.lengths(documents.inputs)
    places = pack(lengths, documents.seq_len)
    rows = PackedRows.of(documents, places)
    return Examples(
        dataset=rows,
        collate=functools.partial(
            collate_packed,
            length=documents.seq_len,
            most_documents=int(np.diff(rows.bounds).max()),
            pad_id=0,
        ),
        lengths=np.full(len(rows), documents.seq_len),
        tokens=np.bincount(places, weights=lengths).astype(np.int64),
        static=True,
        **_described(spec, documents),
    )
