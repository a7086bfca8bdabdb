"""A short greedy continuation, to see what a language model has learnt."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sweep.data.text import TextData

_PROMPT_TOKENS, _SAMPLE_TOKENS = 8, 40


def sampler(
    data: TextData, logits_of: Callable[[nn.Module, Tensor], Tensor]
) -> Callable[[nn.Module], str]:
    def sample(model: nn.Module) -> str:
        first = (data.held_out or data.examples).dataset[0]
        prompt = (first[0] if isinstance(first, list) else first)["input_ids"][:_PROMPT_TOKENS]
        # One shape for every pass: the model is causal, so what follows a position is harmless.
        length = max(len(prompt), min(_SAMPLE_TOKENS, data.seq_len))
        ids = torch.zeros(1, length, dtype=torch.long, device=next(model.parameters()).device)
        ids[0, : len(prompt)] = prompt
        for position in range(len(prompt), length):
            ids[0, position] = logits_of(model, ids)[0, position - 1].argmax()
        return data.decode(ids[0].tolist())

    return sample
