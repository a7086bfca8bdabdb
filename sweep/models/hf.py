"""Hugging Face models as workloads."""

import dataclasses
from typing import Any

import torch
from torch import nn

from sweep.base.errors import BadInput, Unsupported, optional_import
from sweep.catalog.models import HfModel
from sweep.catalog.spec import TrialSpec
from sweep.data.collate import labelled_tokens, predicted_tokens
from sweep.data.text import Vocabulary, text_data
from sweep.models.built import Built, decoder_flops_per_token
from sweep.models.generate import sampler
from sweep.models.hf_config import TASKS, config_file, find_task, load_config
from sweep.models.hf_packing import allow_packing
from sweep.models.images import image_examples
from sweep.models.workload import Workload
from sweep.speed.structure import find_head, find_layers

# The images of a model whose config does not describe them are ImageNet's usual: 224 x 224, RGB.
_DEFAULT_IMAGE_SIZE = 224
_DEFAULT_CHANNELS = 3
# For each task that predicts tokens, the function that counts what its loss is a mean over.
_WEIGHTS = {
    "causal-lm": predicted_tokens,
    "masked-lm": labelled_tokens,
    "seq2seq-lm": labelled_tokens,
}


def build(spec: TrialSpec, named: HfModel, device: torch.device, hold_out: bool) -> Built:
    config = load_config(named)
    task = find_task(named, config)
    text = config.get_text_config()
    text.use_cache = False
    if task in ("sequence-classification", "seq2seq-lm"):
        if getattr(text, "pad_token_id", None) is None:
            text.pad_token_id = 0
        if task == "seq2seq-lm" and getattr(text, "decoder_start_token_id", None) is None:
            text.decoder_start_token_id = text.pad_token_id
    base = _instantiate(named, config, task, device)
    if spec.data.batching == "pack" and task == "causal-lm" and device.type != "meta":
        allow_packing(base)
    model = _with_lora(base, named.lora, task) if named.lora else base
    workload = Workload(
        model=model,
        loss=lambda model, batch: model(**batch).loss,
        weight=_WEIGHTS.get(task),
        layers=find_layers(model),
        head=find_head(base) if task in _WEIGHTS else None,
    )
    path = config_file(named)
    files = (str(path),) if path else ()

    def save(folder: str, state: dict[str, Any]) -> None:
        model.save_pretrained(folder, state_dict=state)

    if task == "image-classification":
        size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
        channels = getattr(config, "num_channels", _DEFAULT_CHANNELS)
        examples = image_examples(spec, channels, size, config.num_labels)
        return Built(workload=workload, examples=examples, files=files, save_pretrained=save)
    data = text_data(spec, task, _vocabulary(named, base, text, task), hold_out)
    flops = None
    if task == "causal-lm":
        sample = sampler(data, lambda model, ids: model(input_ids=ids).logits)
        workload = dataclasses.replace(workload, sample=sample)
        if _is_plain_decoder(model, text):
            heads = text.num_attention_heads
            width = heads * (getattr(text, "head_dim", None) or text.hidden_size // heads)
            flops = decoder_flops_per_token(
                model, layers=text.num_hidden_layers, attention_width=width, examples=data.examples
            )
    return Built(
        workload=workload,
        examples=data.examples,
        held_out=data.held_out,
        seq_len=data.seq_len,
        flops_per_token=flops,
        files=files + data.files,
        warnings=data.warnings,
        save_pretrained=save,
    )


def _instantiate(named: HfModel, config: Any, task: str, device: torch.device) -> Any:
    auto_class = getattr(optional_import("transformers", "hf"), TASKS[task][0])
    # Whatever type a checkpoint was saved in, `precision` decides what trains.
    options = {"dtype": torch.float32, "trust_remote_code": named.trust_remote_code}
    if named.pretrained and device.type != "meta":
        path = config_file(named)
        try:
            source = str(path.parent) if path else named.name
            return auto_class.from_pretrained(source, config=config, **options).train()
        except OSError as error:
            reason = str(error).strip().splitlines()[0]
            raise BadInput(f"model.pretrained=true, but {named.name}: {reason}") from None
    try:
        with device:
            return auto_class.from_config(config, **options)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{named.name} runs code of its own. If you trust it, "
                "add model.trust_remote_code=true."
            ) from None
        raise BadInput(f"model.config does not describe a valid model: {error}") from None


def _with_lora(model: nn.Module, arguments: dict[str, Any], task: str) -> Any:
    peft = optional_import("peft", "lora")
    # A new classifier has to train along with the adapters.
    kind = "SEQ_CLS" if task == "sequence-classification" else None
    heads = ["classifier"] if task == "image-classification" else None
    try:
        config = peft.LoraConfig(**{"task_type": kind, "modules_to_save": heads, **arguments})
        return peft.get_peft_model(model, config)
    except (TypeError, ValueError) as error:
        raise BadInput(f"model.lora does not fit this model: {error}") from None
    except ImportError as error:
        raise Unsupported(f"peft cannot run here: {error}") from None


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
        tokenizer=_own_tokenizer(named),
        trust_remote_code=named.trust_remote_code,
    )


def _own_tokenizer(named: HfModel) -> str | None:
    """Where the model's tokenizer is: under its Hub name, or beside its local config, if at all."""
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
