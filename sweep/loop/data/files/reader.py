"""The `data` group's files as documents, checked against what the model can take."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from sweep.base.errors import BadInput
from sweep.catalog.data_files import data_files
from sweep.catalog.groups import ExampleData, JsonlData, SyntheticData, TokenData
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.files.columns import Column, RandomTokens, flat_file, likely_type
from sweep.loop.data.files.documents import Documents
from sweep.loop.data.files.forms import Reading
from sweep.loop.data.files.scan import NO_TARGET, Scanned, Summary, scan
from sweep.loop.data.tokenizer import BYTES, Tokenizer

UNBOUNDED = 2**31 - 1  # stands for no limit on length: the most that 32 bits can count
_WITH_OWN_LABELS = ("seq2seq-lm", "sequence-classification")


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    """What a model asks of its data. A field is None where unknown, as for the user's own model."""

    size: int | None = None
    context: int | None = None
    seq_len: int | None = None  # the model's default
    pad_id: int = 0
    end_id: int | None = None
    classes: int = 2
    needs_mask: bool = False  # although it is causal; a router's loss would count the padding
    class_ids: Mapping[str, int] = field(default_factory=dict)  # by the names in the files
    tokenizer: str | None = None
    trust_remote_code: bool = False


def files_of(spec: TrialSpec) -> list[list[Path]]:
    """The files to train on and, if there are any, those to evaluate on."""
    return list(filter(None, (data_files(spec.data, key) for key in ("path", "eval_path"))))


def class_names(spec: TrialSpec, tokenizer: Tokenizer) -> set[str]:
    """The labels in a classifier's files."""
    if not isinstance(spec.data, ExampleData):
        return set()
    scans = (_scan(files, spec, "sequence-classification", tokenizer) for files in files_of(spec))
    return {name for scanned in scans for name in scanned.classes}


def tokenizer_for(spec: TrialSpec, own: str | None, trust_remote_code: bool) -> Tokenizer:
    return Tokenizer(getattr(spec.data, "tokenizer", None) or own or BYTES, trust_remote_code)


def _scan(files: list[Path], spec: TrialSpec, task: str, tokenizer: Tokenizer) -> Scanned:
    data = spec.data
    assert isinstance(data, ExampleData)
    if data.label_field and task == "masked-lm":
        raise BadInput("data.label_field has no use for a masked language model.")
    if data.train_on and task != "causal-lm":
        raise BadInput(f"data.train_on is for causal language models, not for {task}.")
    reading = Reading(
        task=task,
        tokenizer=tokenizer,
        field=data.field,
        label_field=data.label_field,
        train_on=data.train_on,
    )
    return scan(files, reading, always_jsonl=isinstance(data, JsonlData))


def _seq_len(spec: TrialSpec, task: str, vocabulary: Vocabulary) -> int:
    context = vocabulary.context or UNBOUNDED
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
    if isinstance(spec.data, ExampleData) and spec.data.batching == "pad":
        return context
    if vocabulary.seq_len is None:
        raise BadInput("seq_len needs a value: the length of each row.")
    return min(vocabulary.seq_len, context)


class Reader:
    def __init__(self, spec: TrialSpec, task: str, vocabulary: Vocabulary) -> None:
        self._spec, self._task, self._vocabulary = spec, task, vocabulary
        self.seq_len = _seq_len(spec, task, vocabulary)
        self._shortest = 2 if task == "causal-lm" else 1
        self._chosen = getattr(spec.data, "tokenizer", None) or vocabulary.tokenizer
        self._tokenizer = tokenizer_for(spec, vocabulary.tokenizer, vocabulary.trust_remote_code)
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
        return self._documents(tokens, None)

    def read(self, files: list[Path]) -> Documents:
        if isinstance(self._spec.data, TokenData):
            return self._read_flat(files[0], self._spec.data.dtype)
        scanned = _scan(files, self._spec, self._task, self._tokenizer)
        classifies = self._task == "sequence-classification"
        for summary in scanned.summaries[: 1 if classifies else 2]:
            remedy = "check the tokenizer and the model's config"
            self._check_ids(summary.largest_id, summary.largest_id_place, remedy)
        tags = scanned.summaries[1]
        if self._task == "token-classification" and tags.largest_id >= self._vocabulary.classes:
            raise BadInput(
                f"{tags.largest_id_place}: the label {tags.largest_id} is beyond the model's "
                f"classes; add model.config.num_labels={tags.largest_id + 1}."
            )
        self._had_text |= any(summary.had_text for summary in scanned.summaries)
        self._warn_about(scanned)
        closing = [self._closing(summary) for summary in scanned.summaries]
        if self._task != "seq2seq-lm":  # these labels line up with the inputs
            closing[1] = closing[0]
        labels = scanned.labels if scanned.labels.lengths.any() else None
        documents = dataclasses.replace(
            self._documents(scanned.inputs, labels),
            class_ids=tuple(self._vocabulary.class_ids[name] for name in scanned.classes),
            closing=(closing[0], closing[1]),
        )
        name = str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else "")
        return self._with_targets(documents, scanned.first_targets, name)

    def _read_flat(self, path: Path, dtype: str | None) -> Documents:
        size = self._vocabulary.size
        if dtype is None:
            dtype = likely_type(path, size)
        rows, largest = flat_file(path, dtype, self.seq_len)
        self._check_ids(largest, str(path), "check data.dtype")
        if size and (most := np.iinfo(rows.tokens.dtype).max) < size - 1:
            self.warnings["narrow_ids"] = (
                f"{path} is read as {rows.tokens.dtype}, which holds ids up to {most:,}, and the "
                f"model has {size:,}. Check data.dtype, and the tokenizer that wrote the file."
            )
        return self._documents(rows, None)

    def _check_ids(self, largest: int, where: str, remedy: str) -> None:
        if (limit := self._vocabulary.size) is not None and largest >= limit:
            raise BadInput(
                f"{where}: the id {largest} is beyond the model's vocabulary of {limit}; {remedy}."
            )

    def _warn_about(self, scanned: Scanned) -> None:
        tokenizer = self._tokenizer
        if scanned.advice:
            self.warnings["unread_columns"] = scanned.advice
        if self._had_text and not self._chosen:
            self.warnings["byte_tokens"] = (
                "The model has no tokenizer, so each UTF-8 byte of the text is one token; "
                "set data.tokenizer to measure real lengths."
            )
        # A bare tokenizer.json does not say which of its tokens ends a text.
        is_bare = self._had_text and Path(tokenizer.name).expanduser().is_file()
        if is_bare and self._task == "causal-lm" and not tokenizer.closing_tokens:
            self.warnings["no_end_token"] = (
                f"{tokenizer.name} names no end-of-text token, so the model will not learn to "
                "stop; set data.tokenizer to a folder with a tokenizer_config.json."
            )

    def _closing(self, summary: Summary) -> int:
        """A causal model's text is not ended where it is cut, since it did not end there."""
        if self._task == "causal-lm":
            return 0
        if summary.had_text:
            return self._tokenizer.closing_tokens
        return int(len(summary.last_ids) == 1)  # an id that ends every example is a special one

    def _with_targets(self, documents: Documents, firsts: np.ndarray, name: str) -> Documents:
        """Leave out the examples that have nothing to predict."""
        whole = usable = documents.inputs.lengths >= self._shortest
        if documents.labels is not None and self._task in _WITH_OWN_LABELS:
            whole = usable = usable & (documents.labels.lengths > 0)
        else:
            whole = usable & (firsts != NO_TARGET)
            is_short = documents.inputs.lengths <= self.seq_len
            usable = whole & (is_short | (firsts < self.seq_len - documents.closing[0]))
        cut = int((whole & ~usable).sum())
        if not usable.any() and cut:
            raise BadInput(
                f"{name}: truncation to seq_len={self.seq_len} leaves no example with a target; "
                f"the earliest is token {firsts[whole].min() + 1}. Raise seq_len."
            )
        if not usable.any():
            raise BadInput(
                f"{name} has no example of {self._shortest} or more tokens with a target."
            )
        if not usable.all():
            reason = f" Truncation cut off the targets of {cut:,}; raise seq_len." if cut else ""
            self.warnings["short_examples"] = (
                f"{name}: {int((~usable).sum()):,} examples have nothing to predict, "
                f"and were left out.{reason}"
            )
        return dataclasses.replace(documents, kept=np.flatnonzero(usable))

    def _documents(self, inputs: Column, labels: Column | None) -> Documents:
        is_synthetic = isinstance(self._spec.data, SyntheticData)
        needs_labels = self._task in (*_WITH_OWN_LABELS, "token-classification")
        if needs_labels and labels is None and not is_synthetic:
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
            kept=np.arange(len(inputs.lengths)),
            seq_len=self.seq_len,
            seed=self._spec.seed,
            classes=self._vocabulary.classes,
            mask_id=mask_id,
        )
