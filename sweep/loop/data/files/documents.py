"""Sequences of ids as the examples of a Hugging Face task, such as causal-lm."""

from dataclasses import dataclass

import numpy as np
import torch

from sweep.loop.data.collate import IGNORED, Example
from sweep.loop.data.files.columns import Column

_MASKED_SHARE = 0.15  # a masked language model predicts this share of the tokens, as in BERT
_MASK_STREAM = 1  # a third part of the seed, so that masks are drawn apart from random tokens


@dataclass(frozen=True, kw_only=True)
class Documents:
    task: str
    inputs: Column
    labels: Column | None
    kept: np.ndarray  # the indices of the sequences that count as examples
    seq_len: int
    seed: int
    classes: int
    mask_id: int
    class_ids: tuple[int, ...] = ()  # for each class that a file's labels stand for
    # How many tokens at the end of an input, and of its labels, stay when it is cut.
    closing: tuple[int, int] = (0, 0)

    def __len__(self) -> int:
        return len(self.kept)

    def lengths(self, column: Column) -> np.ndarray:
        return np.minimum(column.lengths[self.kept], self.seq_len)

    def _cut(self, ids: np.ndarray, closing: int) -> np.ndarray:
        if len(ids) > self.seq_len:
            closing = min(closing, self.seq_len - 1)
            ids = np.concatenate([ids[: self.seq_len - closing], ids[len(ids) - closing :]])
        return ids.astype(np.int64)

    def __getitem__(self, index: int) -> Example:
        source = int(self.kept[index])
        ids, labels = self._cut(self.inputs[source], self.closing[0]), None
        if self.labels is not None and self.labels.lengths[source]:
            labels = self._cut(self.labels[source], self.closing[1])
        if self.task == "masked-lm" and labels is None:
            count = max(1, round(_MASKED_SHARE * len(ids)))
            generator = np.random.default_rng([self.seed, source, _MASK_STREAM])
            hidden = generator.choice(len(ids), count, replace=False)
            labels = np.full_like(ids, IGNORED)
            labels[hidden], ids[hidden] = ids[hidden], self.mask_id
        elif self.task == "sequence-classification":
            labels = np.array(
                source % self.classes if labels is None else self.class_ids[labels[0]]
            )
        elif self.task == "token-classification" and labels is None:
            labels = ids % self.classes
        example = {"input_ids": torch.from_numpy(ids)}
        if labels is not None:
            example["labels"] = torch.from_numpy(labels)
        return example
