"""Make a Hugging Face decoder keep packed documents apart, and prove that it does."""

from typing import Any

import torch
from torch import Tensor, nn

from sweep.base.errors import Unsupported, optional_import
from sweep.loop.data.collate import collate_packed
from sweep.speed.kernels.packed_attention import packed_attention

_NAME = "stepsweep_packed"  # under which our attention is registered with transformers
# How far a document's logits may move, as a share of the largest logit. Another neighbour leaves
# its arithmetic as it was. Another place in the row may change the rounding, so that gets more.
_NEIGHBOUR_TOLERANCE = 1e-5
_PLACE_TOLERANCE = 1e-2


def allow_packing(model: Any) -> None:
    """Route attention through the variable-length kernel, where that computes the same thing.

    Otherwise the model keeps its own attention, which transformers masks by `position_ids`.
    """
    text = model.config.get_text_config()
    if getattr(text, "output_router_logits", False):
        raise Unsupported("The router's loss would count a packed row's padding; use token_budget.")
    has_extras = any(
        getattr(text, name, None)
        for name in ("sliding_window", "attn_logit_softcapping", "attention_chunk_size")
    )
    original = model.config._attn_implementation
    if original == "sdpa" and not has_extras:
        optional_import("transformers", "hf").AttentionInterface.register(_NAME, _attend)
        model.set_attn_implementation(_NAME)
        if _keeps_documents_apart(model):
            return
        model.set_attn_implementation(original)
    if not _keeps_documents_apart(model):
        raise Unsupported(
            f"A {text.model_type} model lets packed documents see each other; "
            "use data.batching=pad or token_budget."
        )


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    cu_seq_lens_q: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:  # the model makes a sparse or a learnt one by itself
        raise TypeError("the packed kernel takes no mask")
    offsets = cu_seq_lens_q
    if offsets is None:  # not packed: each row is one document
        rows, length = query.shape[0], query.shape[2]
        offsets = torch.arange(rows + 1, device=query.device, dtype=torch.int32) * length
    mixed = packed_attention(query, key, value, offsets, scale=scaling, dropout=dropout)
    return mixed.transpose(1, 2).contiguous(), None


@torch.no_grad()
def _keeps_documents_apart(model: Any) -> bool:
    """Whether a packed document's logits ignore both its neighbour and its place in the row."""

    def logits(*documents: list[int]) -> Tensor:
        row = [{"input_ids": torch.tensor(ids)} for ids in documents]
        batch = collate_packed([row], length=8, most_documents=2, pad_id=0)
        del batch["labels"]
        moved = {k: v.to(model.device) if torch.is_tensor(v) else v for k, v in batch.items()}
        return model(**moved).logits[0]

    model.eval()
    try:
        second = [4, 2, 7, 5]
        after_one, after_another = logits([1, 2, 3, 4], second), logits([7, 6, 5, 3], second)
        alone = logits(second)
    except (TypeError, ValueError, RuntimeError) as error:  # it cannot take a packed batch
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return False
    finally:
        model.train()
    scale = alone.abs().max()
    start = len(second)  # all three documents have this length
    moved_by_neighbour = (after_one[start:] - after_another[start:]).abs().max()
    moved_by_place = (after_one[start:] - alone[:start]).abs().max()
    return bool(
        moved_by_neighbour <= _NEIGHBOUR_TOLERANCE * scale
        and moved_by_place <= _PLACE_TOLERANCE * scale
    )
