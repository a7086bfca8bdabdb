"""Tiny models, padded batches, and one step to compare."""

import torch
import transformers

from sweep.base.errors import Unsupported
from sweep.speed.applying import verify
from tests import architectures as models

LENGTHS = (70, 2, 9, 17, 5, 64)


def model_of(name, device="cpu", **changes):
    kind = transformers.AutoModelForCausalLM
    if name in models.ENCODERS:
        kind = transformers.AutoModelForMaskedLM
    elif name in models.ENCODER_DECODERS:
        kind, changes = transformers.AutoModelForSeq2SeqLM, {"decoder_start_token_id": 0}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **models.config_of(name) | changes)
    return kind.from_config(config).to(device).eval()  # which turns dropout off


def batch_of(lengths=LENGTHS, side="right", device="cpu"):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 131, (length,), generator=generator) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def step(model, batch):
    """The logits of the real tokens, the loss and the gradients."""
    model.zero_grad()
    outputs = model(**batch)
    outputs.loss.backward()
    gradients = torch.cat(
        [each.grad.flatten() for each in model.parameters() if each.grad is not None]
    )
    return outputs.logits[batch["attention_mask"].bool()], outputs.loss, gradients


def assert_alike(ours, theirs, share=2e-4):
    for first, second in zip(ours, theirs, strict=True):
        assert (first.float() - second.float()).norm() <= share * second.float().norm()


def is_refused(target):
    try:
        verify(target)
    except Unsupported:
        return True
    return False
