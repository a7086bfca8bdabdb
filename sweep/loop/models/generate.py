"""A short greedy continuation, to see what a language model has learnt."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from sweep.loop.data.text import TextData

_PROMPT_TOKENS = 8  # taken from the start of the first example
_SAMPLE_TOKENS = 40  # with the prompt; few, because each new token costs a whole forward pass


def sampler(
    data: TextData, logits_of: Callable[[nn.Module, Tensor], Tensor]
) -> Callable[[nn.Module], str]:
    def sample(model: nn.Module) -> str:
        first = (data.held_out or data.examples).dataset[0]
        if isinstance(first, list):  # a packed row is a list of documents
            first = first[0]
        prompt = first["input_ids"][:_PROMPT_TOKENS]
        # Every pass gets the full length, so that the shape never changes. The model is causal,
        # so the zeros after a position do not affect its prediction.
        length = max(len(prompt), min(_SAMPLE_TOKENS, data.seq_len))
        ids = torch.zeros(1, length, dtype=torch.long, device=next(model.parameters()).device)
        ids[0, : len(prompt)] = prompt
        for position in range(len(prompt), length):
            ids[0, position] = logits_of(model, ids)[0, position - 1].argmax()
        return data.decode(ids[0].tolist())

    return sample
