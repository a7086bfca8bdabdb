"""Make batches of token sequences. Labels line up with the inputs, and the model shifts them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

IGNORED = -100  # the label that torch's `cross_entropy` and transformers leave out of the loss
Example = dict[str, Tensor]


def padded_length(length: Any, multiple: int, limit: int) -> Any:
    """Round a length, or an array of them, up to `multiple`. Padding stops at `limit`."""
    rounded_up = (length + multiple - 1) // multiple * multiple
    return np.minimum(rounded_up, np.maximum(limit, length))


def collate_padded(
    examples: list[Example], *, multiple: int, limit: int, pad_id: int, with_mask: bool
) -> dict[str, Tensor]:
    """Pad on the right. A causal model needs no mask then, and is faster without one."""

    def stack(rows: list[Tensor], fill: int) -> Tensor:
        width = int(padded_length(max(len(row) for row in rows), multiple, limit))
        table = np.full((len(rows), width), fill, dtype=np.int64)
        for index, row in enumerate(rows):
            table[index, : len(row)] = row.numpy()
        return torch.from_numpy(table)

    inputs = [example["input_ids"] for example in examples]
    labels = [example.get("labels", example["input_ids"]) for example in examples]
    batch = {
        "input_ids": stack(inputs, pad_id),
        "labels": stack(labels, IGNORED) if labels[0].ndim else torch.stack(labels),
    }
    if with_mask:
        batch["attention_mask"] = stack([torch.ones_like(row) for row in inputs], 0)
    return batch


def collate_packed(
    rows: list[list[Example]], *, length: int, most_documents: int, pad_id: int
) -> dict[str, Any]:
    """Each row holds several documents. The keys are those of transformers' packed batches."""
    inputs = np.full(len(rows) * length, pad_id, dtype=np.int64)
    labels, positions = np.full_like(inputs, IGNORED), np.zeros_like(inputs)
    offsets = [0]
    for number, row in enumerate(rows, start=1):
        for document in row:
            start, end = offsets[-1], offsets[-1] + len(document["input_ids"])
            inputs[start:end] = document["input_ids"].numpy()
            # The document before must not be asked to predict this one's first token.
            labels[start + 1 : end] = document.get("labels", document["input_ids"]).numpy()[1:]
            positions[start:end] = np.arange(end - start)
            offsets.append(end)
        if (rest := number * length - offsets[-1]) > 0:  # padding is a document of its own
            positions[offsets[-1] : number * length] = np.arange(rest)
            offsets.append(number * length)
    # Empty documents at the end give every batch one shape.
    segments = len(rows) * (most_documents + 1)  # each row's documents, and its padding
    offsets += [offsets[-1]] * (segments + 1 - len(offsets))
    cuts = torch.tensor(offsets, dtype=torch.int32)
    return {
        "input_ids": torch.from_numpy(inputs).view(-1, length),
        "labels": torch.from_numpy(labels).view(-1, length),
        "position_ids": torch.from_numpy(positions).view(-1, length),
        "cu_seq_lens_q": cuts,
        "cu_seq_lens_k": cuts,
        "max_length_q": length,
        "max_length_k": length,
    }


def predicted_tokens(batch: dict[str, Tensor]) -> int:
    """What a causal model's loss is a mean over: it predicts every label but each row's first."""
    return int(np.count_nonzero(batch["labels"].numpy()[:, 1:] != IGNORED))


def labelled_tokens(batch: dict[str, Tensor]) -> int:
    return int(np.count_nonzero(batch["labels"].numpy() != IGNORED))
