"""A batch with more tokens than a trial saw recomputes the excess, within the trial's peak."""

import collections
import copy
import itertools
import random

import pytest
import torch

from tests.speed.padding.steps import assert_alike, batch_of, model_of, step


@pytest.mark.parametrize("way", ["none", "sorted"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_tokens_beyond_the_limit_are_recomputed(unpad, way, reentrant):
    def kept_and_found(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: sizes.append(each.numel() * (each.ndim > 2)) or each, lambda each: each
        ):
            model.model(batch["input_ids"], batch["attention_mask"])
        return sum(sizes), step(model, batch)

    plain, batch = model_of("llama").train(), batch_of((40, 40, 3, 40, 40))
    if reentrant is not None:
        plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    unpad(whole := copy.deepcopy(plain), f"padding={way}")
    unpad(limited := copy.deepcopy(plain), f"padding={way}", most=45)
    (all_kept, _), (kept, found) = kept_and_found(whole), kept_and_found(limited)
    assert_alike(found, step(plain, batch))
    assert kept < 0.35 * all_kept


def peak_of(model, batch):
    with torch.profiler.profile(profile_memory=True) as profiler:
        model(**batch, use_cache=False).loss.backward()
    events = profiler.profiler.kineto_results.events()
    changes = sorted(
        (each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]"
    )
    return max(itertools.accumulate(size for _, size in changes))


@pytest.mark.parametrize("way", ["none", "sorted"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_trials_peak_covers_a_batch_with_more_tokens(unpad, way, checkpointing):
    plain = model_of("llama", num_hidden_layers=8, hidden_size=256, intermediate_size=512).train()
    if checkpointing:
        plain.gradient_checkpointing_enable({"use_reentrant": False})
    limit = unpad(model := copy.deepcopy(plain), f"padding={way}").token_limit
    limit.seen, batch = collections.Counter(), batch_of((40, 10, 10, 10, 10, 10))
    assert_alike(step(model, batch), step(plain, batch))
    seen = peak_of(model, batch)
    limit.most, limit.seen = limit.seen[True], None
    assert peak_of(model, batch_of((40,) * 6)) < 1.02 * seen


@pytest.mark.parametrize("way", ["none", "sorted"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_peak_on_a_short_batch_still_leaves_room_for_most_batches(unpad, way, side):
    draws, plain = random.Random(0), model_of("llama").train()
    batches = [[min(60, 2 + int(draws.expovariate(0.1))) for _ in range(16)] for _ in range(300)]
    limit = unpad(model := copy.deepcopy(plain), f"padding={way}").token_limit
    for lengths in batches[:4]:
        step(model, batch_of(lengths, side))
    limit.seen, shortest = collections.Counter(), batch_of(min(batches, key=sum), side)
    assert_alike(step(model, shortest), step(plain, shortest))
    assert sum(sum(lengths) <= limit.seen[False] for lengths in batches) >= 0.85 * len(batches)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_recomputed_part_has_the_same_dropout(unpad, device):
    plain, batch = model_of("gpt2", device).train(), batch_of((40, 3, 40, 40), device=device)
    unpad(model := copy.deepcopy(plain), "padding=none", most=45)
    seen, layer = [], model.transformer.h[0].ln_1
    step(model, batch)
    forward = layer.forward
    layer.forward = lambda x: seen.append(x.detach().sum().item()) or forward(x)
    step(model, batch)
    assert len(seen) == 5 and len(set(seen)) == 3
