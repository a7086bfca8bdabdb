"""Taking the padding out keeps every loss and gradient, or is refused."""

import collections
import copy
import functools
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from sweep.base.errors import Unsupported
from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.speed.applying import speed_up, verify
from sweep.speed.padding.backbones import find_backbones
from sweep.speed.padding.trying import Exact, exact_method
from sweep.speed.structure import find_head, find_layers
from sweep.speed.target import Target, TokenLimit
from sweep.trial.sketch import _sketch
from sweep.trial.stopwatch import compiled_graphs
from tests import architectures as models
from tests.command_line import script

LENGTHS = (70, 2, 9, 17, 5, 64)
WITH_WINDOWS = {"mistral", "gemma2", "gemma3_text", "gpt_oss"}
# These must not be refused, or the tests below would pass without having tried anything.
PACKED = {"llama", "qwen2", "qwen3", "phi3", "olmo2", "gpt2", "gpt_neox", "granite", "cohere"}
PACKED |= {"qwen3_moe", "olmoe", "deepseek_v3", "bert", "roberta"}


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


@pytest.fixture
def unpad():
    with Undo() as undo:

        def unpad(model, *settings, most=None, **fields):
            request = Request(settings, script_command=script("language"))
            target = Target(
                model=model,
                spec=request.trial(request.first).spec,
                device=model.device,
                layers=find_layers(model),
                head=find_head(model),
                entries=[model],
                is_foreign=True,
                token_limit=TokenLimit(most),
                undo=undo,
                **fields,
            )
            speed_up(target)
            return target

        yield unpad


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


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
@pytest.mark.parametrize("way", ["none", "sorted"])
def test_the_built_in_loop_takes_the_padding_out_too(name, way):
    outcome = models.compare(name, f"padding={way}")
    assert outcome == "unsupported" if (name, way) == ("t5", "none") else outcome < 2e-4
