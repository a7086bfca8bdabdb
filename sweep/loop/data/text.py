"""The `data` group's token data, made ready for batching."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.nn.functional as F

from sweep.base.errors import BadInput
from sweep.catalog.groups import ImageData, SyntheticData
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.collate import Example, collate_packed, collate_padded, padded_length
from sweep.loop.data.examples import Examples, split_off
from sweep.loop.data.files.documents import Documents
from sweep.loop.data.files.reader import UNBOUNDED, Reader, Vocabulary, files_of
from sweep.loop.data.packing import PackedRows, pack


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
    if isinstance(spec.data, ImageData):
        raise BadInput("data=images is for an image classifier, and this model reads text.")
    reader = Reader(spec, task, vocabulary)
    files = files_of(spec)
    # The first set is for training. The second, if there is one, is for evaluation.
    sets = [reader.read(each) for each in files] or [reader.synthesize()]
    if hold_out and len(files) == 1:
        kept = sets[0].kept
        sets = [
            dataclasses.replace(sets[0], kept=kept[part]) for part in split_off(len(kept), spec)
        ]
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
        seq_len=longest if reader.seq_len == UNBOUNDED else reader.seq_len,
        decode=reader.decode,
        files=tuple(str(file) for each in files for file in each),
        warnings=reader.warnings,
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
    if unpads := "padding" in spec.turned_on:
        two_sided["widest"] = functools.partial(_all_as_long, first=two_sided.get("widest", list))
    multiple = 1 if static or collate else spec.data.pad_multiple
    limit = min(documents.seq_len, spec.token_budget or UNBOUNDED)
    if collate is None:
        pad_id_is_valid = 0 <= vocabulary.pad_id < (vocabulary.size or 1)
        is_users_model = vocabulary.size is None
        sees_padding = not static and (documents.task != "causal-lm" or vocabulary.needs_mask)
        collate = functools.partial(
            collate_padded,
            multiple=multiple,
            limit=limit,
            pad_id=vocabulary.pad_id if pad_id_is_valid else 0,
            with_mask=is_users_model or sees_padding or unpads,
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


def _all_as_long(examples: list[Example], first: Callable[[Any], list[Example]]) -> list[Example]:
    """Without padding, a batch needs most memory if each example is as long as its longest."""
    examples = first(examples)
    return [max(examples, key=lambda each: len(each["input_ids"]))] * len(examples)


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
