"""Make a Hugging Face model's weights: loaded or random, in 4 bits or not, and with an adapter."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from sweep.base.errors import BadInput, Unsupported, optional_import
from sweep.base.text import read_text
from sweep.catalog.models import HfModel
from sweep.loop.models.hugging_face.config import config_file
from sweep.speed.structure import find_layers

_PEFT_TASKS = {
    "causal-lm": "CAUSAL_LM",
    "seq2seq-lm": "SEQ_2_SEQ_LM",
    "sequence-classification": "SEQ_CLS",
    "token-classification": "TOKEN_CLS",
}
_RANDOM_STD = 0.02  # transformers' usual one, for a config that states none


def base_of(named: HfModel) -> HfModel:
    """The model under an adapter's folder. Any other model is its own base."""
    if named.adapter is None:
        return named
    path = named.adapter / "adapter_config.json"
    try:
        saved = json.loads(read_text(path))
    except ValueError as error:
        raise BadInput(f"{path} is not valid JSON: {error}") from None
    if not (name := saved.get("base_model_name_or_path")):
        raise BadInput(f"{path} names no base model; set its base_model_name_or_path.")
    tasks = {kind: task for task, kind in _PEFT_TASKS.items()}
    task: Any = tasks.get(saved.get("task_type"), "auto") if named.task == "auto" else named.task
    return dataclasses.replace(named, name=name, task=task)


def instantiate(
    named: HfModel, config: Any, auto_class: Any, device: torch.device, dtype: Any
) -> Any:
    """Each weight is made on `device` in `dtype`, whatever type a checkpoint was saved in."""
    transformers = optional_import("transformers", "hf")
    options: dict[str, Any] = {"dtype": dtype, "trust_remote_code": named.trust_remote_code}
    saved = getattr(config, "quantization_config", None)
    if named.pretrained and device.type != "meta":
        if named.quantize and not saved:
            optional_import("bitsandbytes", "qlora")
            options["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        if saved or named.quantize or dtype is not torch.float32:
            options["device_map"] = {"": device}
        # A classifier's head is made anew if the data has another number of classes.
        options["ignore_mismatched_sizes"] = auto_class.__name__.endswith(
            "Classification"
        ) and not (named.config.keys() - {"num_labels"})
        return _load(named, auto_class, config, options)
    if saved and not named.pretrained and not dict(saved).get("load_in_4bit"):
        raise BadInput(f"{named.name} is quantized in a way that needs model.pretrained=true.")
    in_4_bits = bool(named.quantize or saved) and device.type != "meta"
    try:
        with torch.device("meta") if in_4_bits else device:
            model = auto_class.from_config(config, **options)
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise BadInput(
                f"{named.name} runs code of its own. If you trust it, "
                "add model.trust_remote_code=true."
            ) from None
        raise BadInput(f"model.config does not describe a valid model: {error}") from None
    except ImportError as error:  # of the attention that the config names
        raise Unsupported(str(error).strip()) from None
    if in_4_bits:
        _fill_in_4_bits(model, device, dtype)
    return model


def _load(named: HfModel, auto_class: Any, config: Any, options: dict[str, Any]) -> Any:
    path = config_file(named)
    source = str(path.parent.resolve()) if path else named.name
    try:
        return auto_class.from_pretrained(source, config=config, **options).train()
    except OSError as error:
        reason = str(error).strip().splitlines()[0]
        raise BadInput(f"model.pretrained=true, but {named.name}: {reason}") from None
    except ImportError as error:  # of the library for the checkpoint's kind of quantization
        raise Unsupported(str(error).strip()) from None


def _fill_in_4_bits(model: Any, device: torch.device, dtype: torch.dtype) -> None:
    """Give a model on the meta device random weights. Only one at a time is ever unpacked."""
    bitsandbytes = optional_import("bitsandbytes", "qlora")
    inside = {module for layer in find_layers(model) for module in layer.modules()}
    sides = {module: found for module in inside if (found := _sides(module))}
    if not sides:
        raise Unsupported("model.quantize found no linear layers in this model's repeated layers.")
    for module in model.modules():
        if module not in sides:
            module.to_empty(device=device, recurse=False)
    model.initialize_weights()
    model.tie_weights()
    deviation = getattr(model.config, "initializer_range", None) or _RANDOM_STD
    for name, module in list(model.named_modules()):
        if module not in sides:
            continue
        inputs, outputs = sides[module]
        packing = {"quant_type": "nf4", "compress_statistics": False}
        layer = bitsandbytes.nn.Linear4bit(inputs, outputs, False, dtype, device="meta", **packing)
        weight = torch.empty(outputs, inputs, device=device, dtype=dtype).normal_(std=deviation)
        layer.weight = bitsandbytes.nn.Params4bit(weight, module=layer, **packing).to(device)
        if module.bias is not None:
            layer.bias = nn.Parameter(weight.new_zeros(outputs))
        model.set_submodule(name, layer)
    model.is_loaded_in_4bit = True  # peft looks for this


def _sides(module: Any) -> tuple[int, int] | None:
    if type(module) is nn.Linear:
        return module.in_features, module.out_features
    return (module.nx, module.nf) if type(module).__name__ == "Conv1D" else None


def with_adapter(model: Any, named: HfModel, task: str, device: torch.device) -> Any:
    """What trains is in fp32. `named` is the model as the user named it."""
    peft = optional_import("peft", "lora")
    if path := config_file(base_of(named)):  # so that a saved adapter finds it from any folder
        model.name_or_path = str((path.parent if path.name == "config.json" else path).resolve())
    try:
        if named.adapter and named.pretrained and device.type != "meta":
            adapted = peft.PeftModel.from_pretrained(
                model, named.adapter, is_trainable=True, torch_device=str(device)
            )
        else:
            adapted = peft.get_peft_model(model, _adapter_config(peft, named, task))
    except (TypeError, ValueError, OSError) as error:
        source = named.adapter or "model.lora"
        raise BadInput(f"{source} does not fit this model: {error}") from None
    except ImportError as error:
        raise Unsupported(f"peft cannot run here: {error}") from None
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    return adapted.train()


def _adapter_config(peft: Any, named: HfModel, task: str) -> Any:
    if isinstance(named.adapter, Path):
        return peft.PeftConfig.from_pretrained(str(named.adapter), inference_mode=False)
    # A new classifier has to train along with the adapters.
    heads = ["classifier"] if task in ("image-classification", "audio-classification") else None
    defaults = {"task_type": _PEFT_TASKS.get(task), "modules_to_save": heads}
    return peft.LoraConfig(**defaults | named.lora)
