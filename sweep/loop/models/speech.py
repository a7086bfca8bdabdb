"""Synthetic audio, with its transcript or its class."""

from typing import Any

import torch
from torch import Tensor

from sweep.base.errors import BadInput
from sweep.catalog.groups import SyntheticData
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.examples import Examples, made_up, refuse_text_settings
from sweep.loop.models.hugging_face.tasks import TUNE_THE_SCRIPT

_WAVE_SAMPLES = 160_000  # ten seconds at 16 kHz
_TRANSCRIPT_TOKENS = 128  # where seq_len is not given


def speech_examples(spec: TrialSpec, model: Any, task: str) -> tuple[Examples, int | None]:
    """The examples, and the length of their transcripts."""
    config, transcribes = model.config, task == "speech-recognition"
    if not isinstance(spec.data, SyntheticData):
        raise BadInput(f"The built-in loop has only synthetic audio; {TUNE_THE_SCRIPT}")
    refuse_text_settings(spec, "audio", has_seq_len=transcribes)
    if config.model_type == "whisper":  # its encoder halves 30 seconds of frames
        shape: tuple[int, ...] = (config.num_mel_bins, 2 * config.max_source_positions)
    elif model.main_input_name == "input_values" and not hasattr(config, "num_mel_bins"):
        shape = (_WAVE_SAMPLES,)
    else:
        raise BadInput(
            f"The audio features of {config.model_type} are not known; {TUNE_THE_SCRIPT}"
        )
    context = getattr(config, "max_target_positions", None) or spec.seq_len or _TRANSCRIPT_TOKENS
    if transcribes and hasattr(config, "ctc_loss_reduction"):  # a repeated token takes two frames
        context = int(model._get_feat_extract_output_lengths(_WAVE_SAMPLES)) // 2
    if (spec.seq_len or 0) > context:
        raise BadInput(
            f"seq_len={spec.seq_len} is beyond the model's context; use at most {context}."
        )
    length = spec.seq_len or min(_TRANSCRIPT_TOKENS, context)
    name = model.main_input_name

    def example(generator: torch.Generator) -> dict[str, Tensor]:
        if transcribes:  # 0 is usually CTC's blank
            labels = torch.randint(1, config.vocab_size, (length,), generator=generator)
        else:
            labels = torch.randint(config.num_labels, (), generator=generator)
        return {name: torch.randn(shape, generator=generator), "labels": labels}

    return made_up(example, spec.seed), length if transcribes else None
