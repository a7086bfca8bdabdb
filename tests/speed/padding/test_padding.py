"""Taking the padding out keeps every loss and gradient, or is refused."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from sweep.base.errors import Unsupported
from sweep.speed.applying import verify
from sweep.speed.padding.backbones import find_backbones
from sweep.speed.padding.trying import Exact, exact_method
from sweep.trial.sketch import _sketch
from sweep.trial.stopwatch import compiled_graphs
from tests import architectures as models
from tests.speed.padding.steps import LENGTHS, assert_alike, batch_of, is_refused, model_of, step

WITH_WINDOWS = {"mistral", "gemma2", "gemma3_text", "gpt_oss"}
# These must not be refused, or the tests below would pass without having tried anything.
PACKED = {"llama", "qwen2", "qwen3", "phi3", "olmo2", "gpt2", "gpt_neox", "granite", "cohere"}
PACKED |= {"qwen3_moe", "olmoe", "deepseek_v3", "bert", "roberta"}


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_an_architecture_trains_alike_or_is_refused(unpad, name):
    plain = model_of(name)
    for side in ("right", "left"):
        batch = batch_of(side=side)
        expected = step(plain, batch)
        for way in ("none", "sorted"):
            target = unpad(model := copy.deepcopy(plain), f"padding={way}")
            found = step(model, batch)
            if not is_refused(target):
                assert_alike(found, expected)
            elif side == "right" or name not in models.ENCODERS:
                assert name not in PACKED
                assert way == "none" or side == "left" or name == "mixtral"
            if way == "none" and name in {*WITH_WINDOWS, *models.HYBRIDS, "mixtral"}:
                assert is_refused(target)


@pytest.mark.parametrize("name", models.ARCHITECTURES)
def test_no_example_notices_another(unpad, name):
    unpad(model := model_of(name), "padding=none")
    batch = batch_of((5, 3, 6, 4))  # short enough for every window
    other = batch | {"input_ids": batch["input_ids"].clone()}
    other["input_ids"][1, :3] = torch.tensor([9, 8, 7])
    before, after = (
        F.cross_entropy(model(**each).logits.mT, batch["labels"], reduction="none").sum(1)
        for each in (batch, other)
    )
    assert before[1] != after[1]
    torch.testing.assert_close(after[[0, 2, 3]], before[[0, 2, 3]], rtol=1e-6, atol=0)


class BadIndices(TorchDispatchMode):
    """A CPU raises for these. A GPU asserts, and cannot be used any more."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        try:
            return function(*args, **kwargs or {})
        except (IndexError, RuntimeError) as error:
            self.found += re.findall(".*out of (?:range|bounds).*", str(error))
            raise


@pytest.mark.parametrize("name", ["gpt2", "opt", "bert", "distilbert", "llama"])
@pytest.mark.parametrize("pad", [-1, 130])
def test_finding_the_exact_method_reads_no_index_outside_a_table(unpad, name, pad):
    unpad(model := model_of(name, max_position_embeddings=64), "padding=none")
    model.config.pad_token_id = pad
    (backbone,) = find_backbones(model)
    with BadIndices() as bad:
        found = [exact_method(backbone, type(backbone).forward, packs) for packs in (True, False)]
    assert bad.found == []
    assert isinstance(found[1], Exact)


@pytest.mark.parametrize("name", ["bert", "roberta", "distilbert", "gpt2", "opt"])
def test_a_packed_row_may_be_longer_than_the_table_of_positions(unpad, name):
    plain, batch = model_of(name, max_position_embeddings=80), batch_of()
    target = unpad(model := copy.deepcopy(plain), "padding=none")
    assert_alike(step(model, batch), step(plain, batch))
    assert name not in PACKED or not is_refused(target)


@pytest.mark.parametrize("name", ["bert", "roberta", "bloom"])
def test_a_wide_tolerance_does_not_pass_off_the_token_before_a_row(unpad, name):
    """In 16 bits, a small model's outputs for it may be within rounding, and still be others."""
    unpad(model := model_of(name), "padding=none")
    (backbone,) = find_backbones(model)
    find = functools.partial(exact_method, backbone, type(backbone).forward, name != "bloom")
    with torch.autocast("cpu", torch.bfloat16):
        assert not find().keeps_token_before


def tokens_read(model):
    """It grows by the tokens of each call of the first layer's MLP, without a hook."""
    counts, layer = [], model.model.layers[0].mlp
    forward = layer.forward
    layer.forward = lambda x: counts.append(x.shape[:2].numel()) or forward(x)
    return counts


@pytest.mark.parametrize("way", ["none", "sorted"])
def test_only_training_loses_its_padding(unpad, way):
    model, batch = model_of("llama").train(), batch_of()
    unpad(model, f"padding={way}")
    step(model, batch)
    counts = tokens_read(model)
    step(model, batch)
    assert sum(counts) == 167 if way == "none" else 167 < sum(counts) < 220
    counts.clear()
    with torch.no_grad():
        model(**batch)
    assert model.eval()(**batch).past_key_values is not None
    assert counts == [6 * 70] * 2


@pytest.mark.parametrize("way", ["none", "sorted"])
def test_a_script_may_have_another_default_device(unpad, way):
    plain, batch = model_of("llama"), batch_of()
    target = unpad(model := copy.deepcopy(plain), f"padding={way}")
    with torch.device("meta"):
        found, sketch = step(model, batch), _sketch(each.grad for each in model.parameters())
    verify(target)
    assert_alike(found, step(plain, batch))
    assert sketch == pytest.approx(_sketch(each.grad for each in plain.parameters()), abs=1e-5)


def test_a_row_beyond_the_window_is_sorted_in_mid_run(unpad):
    plain = model_of("mistral", sliding_window=16)
    target = unpad(model := copy.deepcopy(plain), "padding=none")
    for batch in (batch_of((16, 2, 4)), batch_of()):
        assert_alike(step(model, batch), step(plain, batch))
        verify(target)


def test_a_loss_that_reads_padding_is_refused_and_ends_the_setting(unpad):
    plain, batch = model_of("llama"), batch_of()
    target = unpad(model := copy.deepcopy(plain), "padding=none")
    step(model, batch)
    verify(target)
    step(model, unmasked := batch | {"labels": batch["input_ids"]})
    with pytest.raises(Unsupported, match="the loss reads"):
        verify(target)
    with pytest.warns(UserWarning, match="is now off"):
        assert_alike(step(model, unmasked), step(plain, unmasked), share=0)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, batch: batch.pop("attention_mask"), "packed already"),
        (lambda model, batch: batch["attention_mask"][0, 30:].fill_(2), "packed already"),
        (lambda model, batch: model.model.embed_tokens.register_forward_hook(print), "hooks"),
        (lambda model, batch: batch.update(use_cache=True), "a cache"),
        (lambda model, batch: model.model.requires_grad_(False), "frozen"),
    ],
)
def test_what_cannot_be_shown_exact_is_left_alone(unpad, change, reason):
    target, batch = unpad(model := model_of("llama"), "padding=none"), batch_of()
    change(model, batch)
    model(**batch)
    with pytest.raises(Unsupported, match=reason):
        verify(target)


@pytest.mark.parametrize("name", models.ENCODER_DECODERS)
def test_a_target_as_wide_as_its_source_is_not_taken_for_it(unpad, name):
    plain, batch, target = model_of(name), batch_of(), batch_of(LENGTHS[::-1])
    batch |= {"labels": target["labels"], "decoder_attention_mask": target["attention_mask"]}
    unpad(model := copy.deepcopy(plain), "padding=sorted")
    assert_alike(step(model, batch)[1:], step(plain, batch)[1:])


@pytest.mark.parametrize("read", [torch.relu, lambda states: states / states.norm(2, -1, True)])
def test_padding_that_is_read_through_a_relu_or_a_norm_is_noticed(unpad, read):
    target, batch = unpad(model := model_of("llama"), "padding=none"), batch_of()
    states = model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state
    (loss := read(states).mean()).backward()
    assert loss.isfinite() and is_refused(target)


@pytest.mark.parametrize("lengths", [LENGTHS, (9, 0, 3)])
@pytest.mark.filterwarnings("ignore:.*keeps its padding")
def test_a_real_run_goes_on_past_a_first_batch_that_a_trial_would_refuse(unpad, lengths):
    plain, batch = model_of("mistral", sliding_window=16), batch_of(lengths)
    for is_real_run in (False, True):
        target = unpad(model := copy.deepcopy(plain), "padding=none", is_real_run=is_real_run)
        assert_alike(step(model, batch), step(plain, batch))
        assert is_refused(target) != is_real_run


def test_hidden_states_and_a_pooler_have_their_usual_values(unpad):
    config = transformers.AutoConfig.for_model("bert", **models.config_of("bert"))
    plain, batch = transformers.BertModel(config).eval(), batch_of()
    target = unpad(model := copy.deepcopy(plain), "padding=none")
    ids, mask = batch["input_ids"], batch["attention_mask"]
    ours, theirs = (each(ids, mask, ids % 2, output_hidden_states=True) for each in (model, plain))
    verify(target)
    assert_alike(
        *(
            [each.pooler_output, *(s[mask > 0] for s in each.hidden_states)]
            for each in (ours, theirs)
        )
    )


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", "compile=blocks fused_loss=true"),
        pytest.param("cpu", "compile=true", marks=pytest.mark.slow),
        pytest.param("cuda", "compile=blocks fused_loss=true", marks=pytest.mark.gpu),
        pytest.param("cuda", "compile=true", marks=pytest.mark.gpu),
        pytest.param("cuda", "activation_checkpointing=true", marks=pytest.mark.gpu),
    ],
)
def test_other_lengths_are_not_compiled_again(unpad, device, settings):
    plain = model_of("qwen2", device).train()
    target = unpad(model := copy.deepcopy(plain), "padding=none", *settings.split())
    graphs = []
    for lengths in ((70, 3, 9), (12, 9, 2), (9, 8, 200), (33, 41, 7, 5), (5, 100, 60)):
        batch = batch_of(lengths, "left" if len(lengths) == 4 else "right", device)
        if device == "cuda":  # under cuDNN, the padding that predicts a first token sees its row
            batch["labels"][batch["attention_mask"].cumsum(1) == 1] = -100
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            assert_alike(step(model, batch), step(plain, batch), 2e-4 if device == "cpu" else 3e-2)
        graphs.append(compiled_graphs())
    verify(target)
    assert graphs[0] == graphs[-1]


@pytest.mark.gpu
def test_a_batch_far_shorter_than_the_first_is_not_compiled_again(unpad):
    """Inductor fuses a norm's backward pass only above about five million values."""
    model = model_of("qwen2", "cuda").train()
    unpad(model, "padding=none", "compile=blocks")
    graphs = []
    for lengths in ((200, 199) * (6_000_000 // 399 // model.config.hidden_size), (70, 30, 90)):
        with torch.autocast("cuda", torch.bfloat16):
            step(model, batch_of(lengths, "right", "cuda"))
        graphs.append(compiled_graphs())
    assert graphs[0] == graphs[1]


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
@pytest.mark.parametrize("way", ["none", "sorted"])
def test_the_built_in_loop_takes_the_padding_out_too(name, way):
    outcome = models.compare(name, f"padding={way}")
    assert outcome == "unsupported" if (name, way) == ("t5", "none") else outcome < 2e-4
