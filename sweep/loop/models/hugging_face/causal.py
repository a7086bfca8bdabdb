"""Probe whether a Hugging Face decoder really learns to predict the next token."""

from typing import Any

import torch
import torch.nn.functional as F

from sweep.loop.data.collate import IGNORED
from sweep.speed.structure import is_quantized

_PROBE_ERRORS = (RuntimeError, ValueError, IndexError)  # its kernels may need autocast, or more
_ROUNDING = 1e-2  # as a share of the largest logit


def shifts_its_labels(model: Any) -> bool:
    """One that does has no loss from a first label alone. BART's decoder and its kin do not."""
    ids = torch.ones(1, 2, dtype=torch.long)
    output = _call(model, input_ids=ids, labels=F.pad(ids[:, :1], (0, 1), value=IGNORED))
    return output is None or not output.loss > 0


def hide_later_tokens(model: Any, may_change_attention: bool) -> dict[str, str]:
    """Some models lose their causal mask where a batch has no padding. Gives warnings."""
    if not _sees_later_tokens(model):
        return {}
    seen = f"{type(model).__name__} lets a token see those after it"
    original = model.config._attn_implementation
    if may_change_attention and original != "eager":
        model.set_attn_implementation("eager")
        if not _sees_later_tokens(model):
            return {"sees_ahead": f"With {original} attention, {seen}, so it uses eager attention."}
        model.set_attn_implementation(original)
    return {"sees_ahead": f"{seen}, so it would learn to copy them. Check its config."}


def _sees_later_tokens(model: Any) -> bool:
    output = _call(model, input_ids=torch.tensor([[1, 1], [1, 0]]))
    if output is None or output.logits.is_meta:
        return False
    first, other = output.logits[:, 0]
    return bool((first - other).abs().max() > _ROUNDING * first.abs().max())


@torch.no_grad()
def _call(model: Any, **inputs: torch.Tensor) -> Any:
    """None where the model cannot be probed."""
    if is_quantized(model):  # on a CPU, bitsandbytes would repack its weights for inference
        return None
    try:
        return model.eval()(**{key: each.to(model.device) for key, each in inputs.items()})
    except _PROBE_ERRORS:
        return None
    finally:
        model.train()
