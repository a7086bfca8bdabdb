"""Hugging Face models as workloads."""

import contextlib
import dataclasses
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sweep.base.errors import BadInput
from sweep.catalog.models import HfModel
from sweep.catalog.spec import TrialSpec
from sweep.loop.data import images
from sweep.loop.data.collate import IGNORED, labelled_tokens, predicted_tokens
from sweep.loop.data.files.reader import Vocabulary, class_names, tokenizer_for
from sweep.loop.data.text import TextData, text_data
from sweep.loop.data.tokenizer import BYTES, Tokenizer
from sweep.loop.models.built import Built, Saver, decoder_flops_per_token
from sweep.loop.models.generate import sampler
from sweep.loop.models.hugging_face.causal import hide_later_tokens, shifts_its_labels
from sweep.loop.models.hugging_face.classes import fit_classes
from sweep.loop.models.hugging_face.config import ATTENTION_KEYS, config_file, load_config
from sweep.loop.models.hugging_face.images import image_input
from sweep.loop.models.hugging_face.packing import allow_packing
from sweep.loop.models.hugging_face.shards import instantiate_in_parts
from sweep.loop.models.hugging_face.tasks import TUNE_THE_SCRIPT, find_task
from sweep.loop.models.hugging_face.weights import base_of, instantiate, with_adapter
from sweep.loop.models.in_parts import is_sharded
from sweep.loop.models.speech import speech_examples
from sweep.loop.models.workload import Workload
from sweep.speed.precision import resolve_precision
from sweep.speed.structure import count_parameters, find_layers, named_head

_WITHOUT_TEXT = ("image-classification", "speech-recognition", "audio-classification")
_TOWERS = ("vision_config", "audio_config")
# For each task that predicts tokens, the function that counts what its loss is a mean over.
_WEIGHTS = {
    "causal-lm": predicted_tokens,
    "masked-lm": labelled_tokens,
    "seq2seq-lm": labelled_tokens,
    "token-classification": labelled_tokens,
}


def build(spec: TrialSpec, given: HfModel, device: torch.device, hold_out: bool) -> Built:
    named = base_of(given)
    config = load_config(named)
    task, auto_class = find_task(named, config)
    text = config.get_text_config()
    used_cache, text.use_cache = getattr(text, "use_cache", None), False
    _prepare_config(config, task, spec, given)
    own_tokenizer = _own_tokenizer(given) if task not in _WITHOUT_TEXT else None
    tokenizer = tokenizer_for(spec, own_tokenizer, named.trust_remote_code)
    class_ids = {}
    if task == "sequence-classification":
        class_ids = fit_classes(config, named, class_names(spec, tokenizer))
    elif task == "image-classification":
        class_ids = fit_classes(config, named, set(images.class_names(spec)))
    dtype, fill = torch.float32, None
    is_lean, is_real = given.has_adapter, device.type != "meta"
    if is_lean and is_real:
        dtype = resolve_precision(spec.precision, device).compute
    if is_sharded(spec) and is_real:
        trained = resolve_precision(spec.precision, device).weights
        base, fill = instantiate_in_parts(named, config, auto_class, device, dtype, trained)
    else:
        home = torch.device("cpu") if is_sharded(spec) and is_real else device
        base = instantiate(named, config, auto_class, home, dtype)
    base_parameters = count_parameters(base) if is_lean else None
    is_real_decoder = task == "causal-lm" and is_real
    must_shift, warnings = False, {}
    if is_real_decoder:
        must_shift = not shifts_its_labels(base)
        warnings = hide_later_tokens(base, not given.config.keys() & ATTENTION_KEYS)
    if spec.data.batching == "pack" and is_real_decoder:
        allow_packing(base)
    model = with_adapter(base, given, task, base.device) if given.has_adapter else base
    path = config_file(named)
    built = Built(
        workload=Workload(
            model=model,
            loss=_loss_of_next_tokens if must_shift else _own_loss,
            weight=_WEIGHTS.get(task),
            layers=find_layers(model),
            head=named_head(base),
        ),
        task=task,
        class_name=type(base).__name__,
        files=(str(path),) if path else (),
        base_parameters=base_parameters,
        save_pretrained=_saver(model, base, used_cache, tokenizer),
        fill=fill,
        warnings=warnings,
    )
    if task == "image-classification":
        taken = image_input(named, config, spec)
        examples, held_out = images.image_examples(spec, taken, hold_out, class_ids=class_ids)
        return dataclasses.replace(built, examples=examples, held_out=held_out, sides=taken.sides)
    if task in _WITHOUT_TEXT:
        examples, seq_len = speech_examples(spec, base, task)
        return dataclasses.replace(built, examples=examples, seq_len=seq_len)
    if base.main_input_name != "input_ids":
        raise BadInput(f"{built.class_name} needs {base.main_input_name}; {TUNE_THE_SCRIPT}")
    vocabulary = dataclasses.replace(
        _vocabulary(named, base, text, task), tokenizer=own_tokenizer, class_ids=class_ids
    )
    return _on_text(built, text_data(spec, task, vocabulary, hold_out), base)


def _prepare_config(config: Any, task: str, spec: TrialSpec, given: HfModel) -> None:
    text = config.get_text_config()
    if task in ("sequence-classification", "seq2seq-lm"):
        if getattr(text, "pad_token_id", None) is None:
            text.pad_token_id = 0
        if task == "seq2seq-lm" and getattr(text, "decoder_start_token_id", None) is None:
            text.decoder_start_token_id = text.pad_token_id
    if spec.data.batching == "pack" and given.config.keys() & ATTENTION_KEYS:
        raise BadInput(
            "Packed rows have an attention of their own; leave _attn_implementation out."
        )
    if getattr(config, "quantization_config", None) and not given.has_adapter:
        raise BadInput(f"{given.name} is quantized, so it needs an adapter; add model.lora.r=16.")


def _on_text(built: Built, data: TextData, base: Any) -> Built:
    workload, text, flops = built.workload, base.config.get_text_config(), None
    warnings = built.warnings | data.warnings
    parts = [name for name in _TOWERS if getattr(base.config, name, None)]
    if not parts and "text_config" in base.config.sub_configs:
        parts = [name for name in base.config.sub_configs if name != "text_config"]
    towers = [name.removesuffix("_config") for name in parts]
    if towers:
        warnings["idle_part"] = (
            f"{built.class_name} gets only text here, so its {' and '.join(towers)} part does no "
            f"work. To measure it with that, {TUNE_THE_SCRIPT}"
        )
    if getattr(text, "output_router_logits", False):
        warnings["split_changes_loss"] = (
            "The router's loss balances each micro-batch, so another batch_size changes the maths."
        )
    if built.task == "causal-lm":
        sample = sampler(data, lambda model, ids: model(input_ids=ids).logits)
        workload = dataclasses.replace(workload, sample=sample)
        if not towers and _is_plain_decoder(workload.model, text):
            heads, layers = text.num_attention_heads, text.num_hidden_layers
            width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
            flops = decoder_flops_per_token(
                workload.model, layers=layers, attention_width=width, examples=data.examples
            )
    return dataclasses.replace(
        built,
        workload=workload,
        examples=data.examples,
        held_out=data.held_out,
        seq_len=data.seq_len,
        flops_per_token=flops,
        files=built.files + data.files,
        warnings=warnings,
    )


def _own_loss(model: Any, batch: dict[str, Any]) -> Any:
    if (loss := getattr(model(**batch), "loss", None)) is None:
        raise BadInput(f"This class of model computes no loss; {TUNE_THE_SCRIPT}")
    return loss


def _loss_of_next_tokens(model: Any, batch: dict[str, Any]) -> Any:
    return model(**batch | {"labels": F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)}).loss


def _saver(model: Any, base: Any, used_cache: bool | None, tokenizer: Tokenizer) -> Saver:
    def save(folder: str, state: dict[str, Any]) -> None:
        if used_cache is not None:  # it was turned off for training
            base.config.get_text_config().use_cache = used_cache
            if generation := getattr(base, "generation_config", None):
                generation.use_cache = used_cache
        model.save_pretrained(folder, state_dict=state)
        # A model that trained on ids may have no tokenizer, and its weights are saved by now.
        with contextlib.suppress(BadInput):
            if tokenizer.name != BYTES:
                tokenizer.loaded.save_pretrained(folder)

    return save


def _vocabulary(named: HfModel, model: Any, text: Any, task: str) -> Vocabulary:
    context = getattr(text, "max_position_embeddings", None)
    for name, module in model.named_modules():
        # RoBERTa and its kin start counting positions after the padding index.
        skipped = getattr(module, "padding_idx", None)
        if context and name.endswith("position_embeddings") and skipped is not None:
            context -= skipped + 1
    end = getattr(text, "eos_token_id", None)
    return Vocabulary(
        size=text.vocab_size,
        context=context if context and context > 0 else None,
        seq_len=named.seq_len,
        pad_id=getattr(text, "pad_token_id", None) or 0,
        end_id=end if isinstance(end, int) and task == "sequence-classification" else None,
        classes=text.num_labels,
        needs_mask=bool(getattr(text, "output_router_logits", False)),
        trust_remote_code=named.trust_remote_code,
    )


def _own_tokenizer(named: HfModel) -> str | None:
    """Where the model's tokenizer is: under its Hub name, or beside its local config, if at all."""
    if named.adapter and any(named.adapter.glob("tokenizer*")):
        return str(named.adapter)
    named = base_of(named)
    path = config_file(named)
    if path is None:
        return named.name
    if any(path.parent.glob("tokenizer*")):
        return str(path.parent)
    return None


def _is_plain_decoder(model: nn.Module, text: Any) -> bool:
    """Whether every matrix trains and sees every token, and every layer has full attention."""
    return (
        hasattr(text, "num_attention_heads")
        and set(getattr(text, "layer_types", None) or ()) <= {"full_attention"}
        and all(p.requires_grad and p.ndim <= 2 for p in model.parameters())
        and not any("expert" in name for name, _ in model.named_modules())
    )
