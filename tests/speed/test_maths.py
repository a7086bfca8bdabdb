"""Settings that should keep the maths do keep it: each is held to a plain eager reference."""

import pytest
import torch
import torch.nn.functional as F

from sweep.base.errors import Unsupported
from sweep.loop.runner import Runner
from sweep.speed.fused_loss import fuse_head, fused_calls
from sweep.speed.kernels.linear_cross_entropy import linear_cross_entropy
from tests.command_line import LLAMA, SENTENCES, workload

GPT = ("seq_len=32",)
GPU = ("device=cuda", "precision=bf16")
gpu = pytest.mark.gpu


def gradients(training, steps=1):
    """The last step's loss and gradients, as the optimizer is about to see them."""
    seen = []

    def mark(phase):
        if phase == "optimizer":
            grads = [p.grad for p in training.caller.parameters() if p.grad is not None]
            seen.append(torch.cat([grad.flatten().float() for grad in grads]))

    runner, micros = Runner(training), training.feed.steps()
    runner.first_step(micros, mark)
    for _ in range(steps - 1):
        runner.block(micros, 1, mark)
    return runner.values["loss"], seen[-1]


def assert_same(actual, expected, tolerance=1e-4):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance / 5)
    assert expected[1].norm() > 0
    assert (actual[1] - expected[1]).norm() / expected[1].norm() < tolerance


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_every_split_of_a_batch_gives_the_same_step(build, model):
    whole = gradients(build(*model, "batch_size=8"))
    for size in (4, 1):
        assert_same(gradients(build(*model, f"batch_size={size}", "global_batch_size=8")), whole)


def test_the_step_agrees_with_a_loop_written_by_hand(build):
    ours, theirs = build(*GPT, "batch_size=4", "accumulation=2"), build(*GPT, "batch_size=8")
    model = theirs.caller.model
    matrices = [p for p in model.parameters() if p.ndim == 2]
    vectors = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95))
    ids = next(theirs.feed.steps()).batch.data["input_ids"]
    for _ in range(3):
        loss = F.cross_entropy(model(ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert gradients(ours, steps=3)[0] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize(
    "data",
    [SENTENCES, (*LLAMA, "seq_len=256", *SENTENCES), workload("sequences")],
    ids=["gpt", "llama", "custom"],
)
def test_splits_of_unequal_examples_give_the_same_step(build, data):
    whole = gradients(build(*data, "batch_size=12"))
    budget = 24 if "model=custom" in data else 300
    for split in ("batch_size=3", "batch_size=1", f"token_budget={budget}"):
        assert_same(gradients(build(*data, split, "global_batch_size=12")), whole)


@pytest.mark.parametrize("device", [(), pytest.param(GPU, marks=gpu)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
def test_packed_documents_train_as_if_each_were_alone(build, model, device):
    overrides = (*model, *device, "seq_len=256", *SENTENCES, "batch_size=2")
    packed, plain = build(*overrides, "data.batching=pack"), build(*overrides)
    batch = next(packed.feed.steps()).batch.data
    cuts = batch["cu_seq_lens_q"].tolist()
    ids, labels = batch["input_ids"].flatten(), batch["labels"].flatten()
    spans = [(a, b) for a, b in zip(cuts, cuts[1:]) if (labels[a:b] >= 0).any()]  # noqa: B905, RUF007
    assert len(spans) > 2
    predicted, total = sum(b - a - 1 for a, b in spans), 0
    for a, b in spans:
        alone = {"input_ids": ids[None, a:b], "labels": ids[None, a:b]}
        with plain.step.setup.forward():
            total += plain.built.workload.loss(plain.caller.model, alone) * (b - a - 1) / predicted
    total.backward()
    expected = torch.cat([p.grad.flatten() for p in plain.caller.parameters()])
    assert_same(gradients(packed), (total.item(), expected), 2e-2 if device else 1e-4)


def test_a_model_that_mixes_packed_documents_is_refused(build):
    mamba = "model.config={model_type:mamba,num_hidden_layers:1,hidden_size:16,vocab_size:300}"
    with pytest.raises(Unsupported, match="see each other"):
        build("model=hf", mamba, "seq_len=256", *SENTENCES, "data.batching=pack")


@pytest.mark.parametrize("model", [GPT, LLAMA], ids=["gpt", "llama"])
@pytest.mark.parametrize(
    "settings",
    [
        "fused_loss=true",
        "activation_checkpointing=true",
        "activation_checkpointing=0.5",
        "attention=math",
        "attention=flash",
        "optimizer=adamw-plain",
    ],
)
def test_an_eager_setting_keeps_loss_and_gradients(build, model, settings):
    base = (*model, "batch_size=2", "accumulation=2")
    expected = gradients(build(*base), steps=2)
    assert_same(gradients(build(*base, settings), steps=2), expected)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        pytest.param(GPT, "compile=true activation_checkpointing=0.5", marks=pytest.mark.slow),
        (GPT, "compile=blocks fused_loss=true activation_checkpointing=true"),
        (LLAMA, "compile=blocks-lean fused_loss=true"),
        pytest.param(LLAMA, "compile=true fused_loss=true", marks=pytest.mark.slow),
    ],
)
def test_compiling_keeps_loss_and_gradients(build, model, settings):
    base = (*model, "batch_size=2", "accumulation=2")
    assert_same(gradients(build(*base, *settings.split())), gradients(build(*base)))


@gpu
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (GPT, "compile=reduce-overhead"),
        (GPT, "compile=blocks-reduce-overhead fused_loss=true"),
        (LLAMA, "compile=blocks-reduce-overhead fused_loss=true"),
        (LLAMA, "compile=reduce-overhead"),
        (LLAMA, "fused_loss=true attention=cudnn"),
        (GPT, "attention=flash allocator=expandable"),
        (GPT, "attention=efficient"),
        (GPT, "cuda_graph=true fused_loss=true"),
        (GPT, "cuda_graph=true compile=blocks activation_checkpointing=0.5"),
    ],
)
def test_a_gpu_setting_keeps_loss_and_gradients(build, model, settings):
    # The fourth step replays its graphs, and accumulates over three replays.
    base = (*model, *GPU, "batch_size=2", "accumulation=3", "optimizer.lr=0")
    expected = gradients(build(*base), steps=4)
    assert_same(gradients(build(*base, *settings.split()), steps=4), expected, 2e-2)


@pytest.mark.parametrize(
    "config",
    [
        "{model_type:gpt2,n_layer:1,n_embd:32,n_head:2,vocab_size:301}",
        "{model_type:bert,num_hidden_layers:1,hidden_size:32,num_attention_heads:2,vocab_size:99}",
        "{model_type:t5,num_layers:1,d_model:32,d_ff:32,d_kv:8,num_heads:2,vocab_size:99}",
    ],
    ids=["gpt2", "bert", "t5"],
)
def test_the_fused_loss_serves_other_architectures(build, config):
    base = ("model=hf", f"model.config={config}", "seq_len=16")
    assert_same(gradients(build(*base, "fused_loss=true")), gradients(build(*base)))


def test_a_model_that_caps_its_logits_cannot_fuse_its_loss(build):
    gemma = (
        "model.config={model_type:gemma2,num_hidden_layers:1,hidden_size:32,intermediate_size:32,"
        "head_dim:8,vocab_size:99}"
    )
    with pytest.raises(Unsupported, match="straight into"):
        gradients(build("model=hf", gemma, "seq_len=16", "fused_loss=true"))


USES = {
    "plain": (True, lambda x, y: F.cross_entropy(x.flatten(0, 1), y.flatten())),
    "shifted": (
        True,
        lambda x, y: F.cross_entropy(
            x[..., :-1, :].contiguous().float().view(-1, x.size(-1)), y[:, 1:].reshape(-1)
        ),
    ),
    "selected": (True, lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0], reduction="sum")),
    "module": (True, lambda x, y: torch.nn.CrossEntropyLoss()(x[:, 0], y[:, 0])),
    "with metric": (True, lambda x, y: F.cross_entropy(x[0], y[0]) + x.argmax(-1).max() * 0),
    "with z-loss": (
        True,
        lambda x, y: (
            F.cross_entropy(x[0], y[0])
            + torch.no_grad()(x.argmax)(-1).max() * 0
            + x.float().logsumexp(-1).square().mean() / 10
        ),
    ),
    "smoothed": (False, lambda x, y: F.cross_entropy(x[0], y[0], label_smoothing=0.1)),
    "tempered": (False, lambda x, y: F.cross_entropy(x[0] / 2, y[0])),
    "in place": (False, lambda x, y: (x.mul_(2), F.cross_entropy(x[0], y[0]))[1]),
    "fewer classes": (False, lambda x, y: F.cross_entropy(x[0, :, :-1], y[0].clamp(max=5))),
    "transposed": (False, lambda x, y: F.cross_entropy(x.transpose(1, 2), y)),
}


@pytest.mark.parametrize(
    ("device", "dtype", "tolerance"),
    [
        ("cpu", torch.float32, 1e-5),
        pytest.param("cuda", torch.bfloat16, 1e-2, marks=gpu),
        pytest.param("cuda", torch.float16, 2e-3, marks=gpu),
    ],
)
def test_a_fused_head_is_right_whatever_its_logits_are_used_for(
    device, dtype, tolerance, monkeypatch
):
    monkeypatch.setattr(
        "sweep.speed.kernels.linear_cross_entropy._CHUNK_BYTES", {"cpu": 1, "cuda": 1}
    )
    torch.manual_seed(0)
    hidden = torch.randn(3, 150, 24, device=device, requires_grad=True)
    targets = torch.randint(9001, (3, 150), device=device)
    targets[:, 3::4] = -100
    for name, (fuses, use) in USES.items():
        results = []
        for fused in (True, False):
            torch.manual_seed(1)
            head = torch.nn.Linear(24, 9001, device=device)
            if fused:
                fuse_head(head)
            with torch.autocast(device, dtype, enabled=fused and device == "cuda"):
                loss = use(head(hidden), targets)
            # Scaled as fp16 training would, or the unfused gradients underflow.
            grads = torch.autograd.grad(loss * 64, [hidden, *head.parameters()])
            results.append((loss.item(), torch.cat([grad.flatten() for grad in grads])))
            assert bool(fused_calls(head)) == (fused and fuses), name
        assert_same(*results, tolerance)


def head_case(kind, rows, depth, classes, device):
    """Hidden states, weights and targets, in values that bf16 holds exactly."""
    hidden, weight = torch.randn(rows, depth), torch.randn(classes, depth) / depth**0.5
    targets = torch.randint(classes, (rows,))
    targets[1] = classes - 1
    if kind == "wild":  # losses of several hundred, as from tied embeddings with unit variance
        weight *= 60
    elif kind == "offset":  # pretrained GPT-2's logits are all far below zero
        hidden[:, 0], weight[:, 0] = 16, -16
    elif kind == "memorized":
        hidden = 18 * weight[targets] / weight[targets].square().sum(1, keepdim=True)
    targets[::5] = -100
    exact = (each.bfloat16().float().to(device).requires_grad_() for each in (hidden, weight))
    return *exact, targets.to(device)


@gpu
@pytest.mark.parametrize("kind", ["plain", "wild", "offset", "memorized"])
@pytest.mark.parametrize("shape", [(3, 72, 100), (2500, 264, 9001), (11000, 768, 50304)])
def test_a_narrow_head_in_bf16_agrees_with_double_precision(kind, shape):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("other cards round the logits to bf16")
    torch.manual_seed(0)
    hidden, weight, targets = head_case(kind, *shape, "cuda")
    loss = linear_cross_entropy(hidden, weight, None, targets, -100, torch.bfloat16)
    to_hidden, to_weight = torch.autograd.grad(loss, [hidden, weight])
    expected = 0.0
    for part in torch.arange(len(hidden)).split(1024):
        logits = hidden[part].double() @ weight.double().T
        some = F.cross_entropy(logits, targets[part], reduction="sum")
        some.backward()
        expected += some.item()
    assert loss.item() == pytest.approx(expected, rel=2e-3, abs=1e-6 * len(hidden))
    # With an offset, the first column's gradient is a sum that cancels: all rounding.
    for ours, theirs in ((to_hidden[:, 1:], hidden.grad[:, 1:]), (to_weight, weight.grad)):
        assert (ours - theirs).norm() < 6e-3 * theirs.norm()
    assert not to_hidden[::5].any()
