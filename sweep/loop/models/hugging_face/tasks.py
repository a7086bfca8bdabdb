"""Find the task and the class that a Hugging Face config stands for."""

from typing import Any

from sweep.base.errors import BadInput, optional_import
from sweep.catalog.models import HfModel

TUNE_THE_SCRIPT = "tune your own training script instead, with `sweep tune -- python train.py`."
# Each task's auto classes. Where a config fits several tasks and names none, the first counts.
_TASKS = {
    "speech-recognition": ("AutoModelForSpeechSeq2Seq", "AutoModelForCTC"),
    "causal-lm": ("AutoModelForCausalLM", "AutoModelForImageTextToText"),
    "masked-lm": ("AutoModelForMaskedLM",),
    "seq2seq-lm": ("AutoModelForSeq2SeqLM",),
    "sequence-classification": ("AutoModelForSequenceClassification",),
    "image-classification": ("AutoModelForImageClassification",),
    "token-classification": ("AutoModelForTokenClassification",),
    "audio-classification": ("AutoModelForAudioClassification",),
}
# For a name that transformers has no class of, as with a model's own code, its ending tells.
_ENDINGS = {
    "causal-lm": ("ForCausalLM", "LMHeadModel"),
    "masked-lm": ("ForMaskedLM", "ForPreTraining"),
    "seq2seq-lm": ("ForConditionalGeneration", "WithLMHeadModel"),
    "sequence-classification": ("ForSequenceClassification",),
    "image-classification": ("ForImageClassification",),
    "token-classification": ("ForTokenClassification",),
}


def find_task(model: HfModel, config: Any) -> tuple[str, Any]:
    """The task, and the auto class that builds the model for it."""
    given, ways = _true_task(model.task, config), _ways(config)
    possible = list(dict.fromkeys(task for task, _, _ in ways))
    if not possible:
        raise BadInput(
            f"The built-in loop has no task for a {config.model_type} model; {TUNE_THE_SCRIPT}"
        )
    if given not in ("auto", *possible):
        raise BadInput(
            f"model.task={model.task} does not fit a {config.model_type} model; "
            f"use {' or '.join(possible)}."
        )
    architecture = config.architectures[0] if config.architectures else ""
    exact = [way for way in ways if architecture in way[2] and given in ("auto", way[0])]
    if exact:
        return exact[0][:2]
    task = given if given != "auto" else _likeliest(possible, architecture, config)
    chosen = [way for way in ways if way[0] == task]
    if given == "auto":
        _refuse_another_class(architecture, task, config)
        if hasattr(config, "vision_config"):  # with its tower, although that gets no images
            chosen.reverse()
    return chosen[0][:2]


def _true_task(task: str, config: Any) -> str:
    """transformers lists decoders with an audio tower among its sequence-to-sequence models."""
    is_decoder = hasattr(config, "text_config") and not getattr(config, "is_encoder_decoder", False)
    return "causal-lm" if task == "seq2seq-lm" and is_decoder else task


def _ways(config: Any) -> list[tuple[str, Any, list[str]]]:
    """Each task and auto class that takes this config, with the names of the classes it builds."""
    transformers = optional_import("transformers", "hf")
    remote, ways = getattr(config, "auto_map", None) or {}, []
    for listed, names in _TASKS.items():
        task = _true_task(listed, config)
        for name in names:
            auto_class = getattr(transformers, name)
            if name in remote:
                ways.append((task, auto_class, [str(remote[name]).rpartition(".")[2]]))
            elif type(config) in auto_class._model_mapping:
                built = auto_class._model_mapping._model_mapping.get(config.model_type, ())
                ways.append((task, auto_class, [built] if isinstance(built, str) else list(built)))
    return ways


def _likeliest(possible: list[str], architecture: str, config: Any) -> str:
    named = [task for task in possible if architecture.endswith(_ENDINGS.get(task, ()))]
    choices = named or possible
    if "speech-recognition" in choices:
        return "speech-recognition"
    if "seq2seq-lm" in choices and getattr(config, "is_encoder_decoder", False):
        return "seq2seq-lm"
    if "masked-lm" in choices and not getattr(config, "is_decoder", False):
        return "masked-lm"
    return choices[0]


def _refuse_another_class(architecture: str, task: str, config: Any) -> None:
    """A bare encoder or decoder may get a head. Another head, or a second tower, would be lost."""
    is_bare = architecture.endswith("Model") and "For" not in architecture
    is_one_tower = not config.sub_configs or task == "causal-lm"
    is_renamed = architecture.endswith(_ENDINGS.get(task, ()))
    if is_one_tower and (not architecture or is_bare or is_renamed):
        return
    raise BadInput(
        f"The built-in loop cannot train {architecture or config.model_type} whole; "
        f"{TUNE_THE_SCRIPT} To measure it for {task}, add model.task={task}."
    )
