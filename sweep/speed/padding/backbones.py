"""Find the models whose padding can be taken out, and say what stands in the way."""

import inspect
import itertools
import re
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

import sweep
from sweep.speed.target import Target

# With such a key in its config, a token may not see every other in a row that is longer.
_WINDOW = re.compile(r"window(_size)?$|attention_chunk|local_attention$|block_size$|index_topk$")
_SCALED_BY_LENGTH = re.compile("'(dynamic|longrope)'")  # kinds of rotary embeddings
# These hooks do not care for a tensor's shape: peft's and transformers'.
_HARMLESS_HOOKS = ("make_inputs_require_grad", "output_capturing_hook")
_OF_A_SHARD = ("to_local", "_fsdp_flattened", "ds_id")  # under FSDP 2, FSDP 1 and DeepSpeed
# Only these are known to have one value for each token of the mask. An encoder's outputs may have
# the same shape by chance.
_BY_TOKEN = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids")
_PASSED_ON = ("labels", "shift_labels")  # by a model's head, and not read
TOO_WIDE = "its rotary embedding changes with a batch's width"
_OTHER_OUTPUTS = ("output_attentions", "output_router_logits")


def _is_pretrained(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def find_backbones(model: nn.Module) -> list[nn.Module]:
    """The innermost of transformers' models that read tokens. They have no head and no loss."""
    found = []
    for module in filter(_is_pretrained, model.modules()):
        takes = inspect.signature(type(module).forward).parameters
        is_innermost = sum(map(_is_pretrained, module.modules())) == 1
        if is_innermost and {"input_ids", "attention_mask"} <= {*takes} and "labels" not in takes:
            found.append(module)
    return found


def why_not_in_parts(target: Target) -> str | None:
    """Each rank must make as many collective calls as the others, whatever its batch."""
    modules: list[Any] = list(target.model.modules())
    is_sharded = target.spec.parallel.kind == "fsdp" or any(
        hasattr(each, mark) for each in target.model.parameters() for mark in _OF_A_SHARD
    )
    if is_sharded:
        return "sharded weights would be gathered more often on some ranks than on others"
    is_reentrant = any(
        getattr(each._gradient_checkpointing_func, "keywords", {}).get("use_reentrant", True)
        for each in modules
        if getattr(each, "gradient_checkpointing", False)
        and hasattr(each, "_gradient_checkpointing_func")
    )
    if is_reentrant and dist.is_available() and dist.is_initialized():
        return "DDP cannot do that under reentrant checkpointing"
    return None


def window_of(config: Any) -> int | None:
    """The length up to which attention is sure to span a whole row. None: any."""
    sizes = [value for key, value in config.to_dict().items() if _WINDOW.search(key)]
    windows = [each for each in sizes if type(each) is int and each > 0]
    if not windows or getattr(config, "use_sliding_window", True) is False:
        return None
    return min(windows) // 2 if hasattr(config, "local_attention") else min(windows)


def unscaled_length(config: Any) -> int | None:
    """In a batch that is wider, every position's embedding depends on the width. None: never."""
    rotary = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if not (rotary and _SCALED_BY_LENGTH.search(str(rotary))):
        return None
    name = "original_max_position_embeddings"
    return int(rotary.get(name) or getattr(config, name, 0) or config.max_position_embeddings)


def why_left_alone(backbone: Any, inputs: dict[str, Any]) -> str | None:
    """Why this call must run as it is."""
    mask, config = inputs.get("attention_mask"), backbone.config
    if not (isinstance(mask, Tensor) and mask.ndim == 2):
        return "its batches have no attention_mask of two axes, and may be packed already"
    if asked := [key for key in _OTHER_OUTPUTS if inputs.get(key) or getattr(config, key, None)]:
        return f"it is called with {asked[0]}"
    if inputs.get("return_dict") is False or inputs.get("use_cache"):
        return "it is asked for a tuple or a cache"
    for key, value in inputs.items():
        is_plain = value is None or isinstance(value, bool | int | float | str)
        if not (is_plain or is_by_token(key, value, mask) or getattr(value, "ndim", None) == 0):
            return f"it is called with {key} in a form that does not match its attention_mask"
    if mask.shape[1] > (unscaled_length(config) or mask.shape[1]):
        return TOO_WIDE
    trained = itertools.chain([inputs.get("inputs_embeds")], backbone.parameters())
    if not any(each is not None and each.requires_grad for each in trained):
        return "it is frozen, so no gradient would show whether the loss reads its padding"
    return "the script has hooks inside it" if _has_hooks(backbone) else None


def is_by_token(key: str, value: Any, mask: Tensor) -> bool:
    shapes, is_known = (mask.shape, (1, mask.shape[1])), key in _BY_TOKEN + _PASSED_ON
    return is_known and isinstance(value, Tensor) and value.shape[:2] in shapes


def _has_hooks(backbone: nn.Module) -> bool:
    """They would see other shapes. NEFTune's, for one, scales its noise by the width."""
    inner = (each for each in backbone.modules() if each is not backbone)
    return any(
        not getattr(hook, "__name__", "").startswith(_HARMLESS_HOOKS)
        and not getattr(hook, "__module__", "").startswith(f"{sweep.__name__}.")
        for module in inner
        if module._forward_hooks or module._forward_pre_hooks
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
