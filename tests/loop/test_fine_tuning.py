"""LoRA and QLoRA: the same gradients as peft's, little memory, and a result that loads."""

import copy
import json
import re
import shlex
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers

from sweep.speed import lora as lora_kernels
from tests.command_line import LLAMA, QUICK, rows, script, workload, write_jsonl
from tests.speed.test_maths import assert_same, gradients
from tests.tokenizing import CHATS, save_tokenizer

LORA = ("model.lora.r=4", "model.lora.target_modules=all-linear")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
FAST = ("compile=blocks", "fused_loss=true", "activation_checkpointing=true")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A saved model with its tokenizer. Its attention has biases."""
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 300}
    config = transformers.LlamaConfig(
        num_hidden_layers=2, num_attention_heads=4, attention_bias=True, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


def in_4_bits(base, device="cpu", **options):
    packing = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", **options
    )
    return transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=packing, device_map={"": device}
    )


def pretrained(folder):
    return ("model=hf", f"model.name={folder}", "model.pretrained=true", "seq_len=64")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("bits", ["dense", "nf4", "nested"])
@pytest.mark.parametrize(
    "adapter",
    [
        {"target_modules": "all-linear"},
        {"lora_dropout": 0.3, "use_rslora": True},
        {"use_dora": True},
    ],
    ids=["all", "dropout", "dora"],
)
def test_an_adapters_gradients_are_those_of_plain_peft(base, device, bits, adapter):
    if bits == "dense":
        model = transformers.AutoModelForCausalLM.from_pretrained(base).to(device)
    else:
        model = in_4_bits(base, device, bnb_4bit_use_double_quant=bits == "nested")
    config = peft.LoraConfig(r=4, lora_alpha=12, init_lora_weights=False, **adapter)
    theirs = peft.get_peft_model(model, config).train()
    ours, ids = copy.deepcopy(theirs), torch.randint(300, (2, 16), device=device)
    lora_kernels.apply(SimpleNamespace(model=ours))

    def step(model, mixed):
        torch.manual_seed(0)
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        return loss.item(), torch.cat(
            [p.grad.flatten() for p in model.parameters() if p.requires_grad]
        )

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert_same(step(ours, False), step(theirs, False))
    ran = any(event.name == "stepsweep::frozen_product" for event in profile.events())
    assert ran == (bits != "dense" or "use_dora" not in adapter)
    if not (device == "cuda" and "lora_dropout" in adapter):  # its mask there depends on the type
        exact = step(theirs, False)[1]
        our_error, their_error = ((step(each, True)[1] - exact).norm() for each in (ours, theirs))
        assert our_error < 1.5 * their_error


@pytest.mark.parametrize(
    ("device", "quantize"),
    [("cpu", "nf4"), *(pytest.param("cuda", q, marks=pytest.mark.gpu) for q in ("null", "nf4"))],
)
def test_the_speed_settings_keep_an_adapters_gradients(build, device, quantize):
    model = (*LLAMA, *LORA, "model.lora.init_lora_weights=false", f"model.quantize={quantize}")
    plain, fast = (build(*model, f"device={device}", *more) for more in ((), FAST))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
        ours = gradients(fast)
    assert_same(ours, gradients(plain))
    assert (8 * 32, 128) not in kept  # the MLP's activations are recomputed


@pytest.mark.parametrize("loaded", [False, True])
def test_frozen_weights_take_the_compute_type_or_4_bits(measure, base, loaded):
    model = (*pretrained(base), f"model.pretrained={loaded}", "precision=bf16")
    whole, lora, packed = (
        measure(*model, *more) for more in ((), LORA, (*LORA, "model.quantize=nf4"))
    )
    assert packed.ok, packed.message + packed.traceback
    frozen, adapter = whole.facts.parameters, lora.facts.trainable_parameters
    assert lora.facts.parameters == packed.facts.parameters == frozen + adapter
    assert lora.memory.weights_bytes == pytest.approx(2 * frozen + 4 * adapter, rel=0.01)
    matrices = 2 * (4 * 64 * 64 + 3 * 64 * 128)
    saved = lora.memory.weights_bytes - packed.memory.weights_bytes
    assert saved == pytest.approx(matrices * (2 - 0.5 - 4 / 64), rel=0.01)
    assert packed.first_loss == pytest.approx(whole.first_loss, rel=0.01)


def test_adapters_do_not_count_against_a_presets_parameters(measure):
    count = measure(*LLAMA).facts.parameters
    assert measure(*LLAMA, *LORA, f"model.parameters={count}").ok


def test_a_checkpoint_that_is_already_quantized_loads(measure, base, tmp_path):
    in_4_bits(base, bnb_4bit_use_double_quant=True).save_pretrained(tmp_path / "packed")
    model = pretrained(tmp_path / "packed")
    assert "needs an adapter" in measure(*model).message
    expected = measure(*pretrained(base)).first_loss
    assert measure(*model, *LORA).first_loss == pytest.approx(expected, rel=0.002)
    assert measure(*model, *LORA, "model.pretrained=false").ok


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "model.quantize=nf4",
        pytest.param("model.quantize=nf4 parallel=ddp", marks=pytest.mark.slow),
        pytest.param("parallel=fsdp precision=bf16", marks=pytest.mark.slow),
    ],
)
def test_a_checkpoint_holds_only_the_adapter_and_resumes(measure, tmp_path, settings):
    def train(name, steps, *more):
        overrides = (*LLAMA, *LORA, *settings.split(), f"train.steps={steps}", *more)
        return measure(*overrides, "optimizer.lr=0.01", role="train", folder=tmp_path / name)

    first = train("broken", 3)
    assert first.ok, first.message + first.traceback
    files = [each for each in (tmp_path / "broken/checkpoints").rglob("*") if each.is_file()]
    assert not any(b"embed_tokens" in each.read_bytes() for each in files)
    assert train("broken", 6).last_loss == train("whole", 6).last_loss
    assert "frozen weights are not those" in train("broken", 9, "seed=1").message


def test_an_adapter_is_saved_whole_and_works_as_a_models_name(command, measure, base, tmp_path):
    data = (*write_jsonl(tmp_path / "chats.jsonl", CHATS * 5), "batch_size=5")
    training = ("train.epochs=10.2", "train.eval_every=null", "train.save_pretrained=true")
    words = (*QUICK, *pretrained(base), *LORA, *data, *training, "optimizer.lr=0.02")
    output = command("train", *words, f"out={tmp_path}/run")
    assert f"The weights are loaded from {base}" in output
    assert "Trained: 21 steps" in output
    folder = tmp_path / "run/pretrained"
    assert json.loads((folder / "adapter_config.json").read_text())["task_type"] == "CAUSAL_LM"
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    (row,) = rows(tmp_path / "run").itertuples()
    again = measure(*pretrained(folder), *data)
    assert again.facts.trainable_parameters == row.trainable_parameters
    assert again.first_loss < row.first_loss - 0.3


def test_a_saved_model_keeps_its_cache(measure, base, tmp_path):
    training = ("train.steps=1", "train.save_pretrained=true")
    assert measure(*pretrained(base), *training, role="train", folder=tmp_path / "run").ok
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run/pretrained")
    assert saved.config.use_cache and saved.generation_config.use_cache


def test_lora_on_random_weights_gets_a_warning(command, tmp_path):
    output = command("train", *QUICK, *LLAMA, *LORA, "train.steps=1", f"out={tmp_path}")
    assert output.index("weights are random") < output.index("model.pretrained=true")
    assert "random_base" in rows(tmp_path).warnings[0]


def test_when_nothing_fits_the_mildest_fallback_is_measured_and_printed(command, tmp_path):
    model = (*LLAMA, "model.config.intermediate_size=4096", "seq_len=8", "compile=false")
    adam = "optimizer._target_=torch.optim.Adam"  # the 8-bit AdamW compiles for a minute on a CPU
    study = ("tune", *QUICK, *model, adam, "global_batch_size=2", "memory_cap=11MiB")
    output = command(*study, f"out={tmp_path}/run", status=1)
    assert "Nothing fits" in output
    assert re.search(
        r"fits is model.lora.r=16 \S+ model.quantize=nf4\. .* changes the maths", output
    )
    assert "bf16-true" in set(rows(tmp_path / "run").precision)
    again = shlex.split(re.search(r"python -m sweep (tune .*)", output)[1])
    quick = ("tune.finalists=1", "tune.repeats=1", "tune.max_trials=4")
    assert "Recommended" in command(*again, *quick, f"out={tmp_path}/again")


def test_a_fallback_that_keeps_the_maths_comes_first(command, tmp_path):
    hungry = (*workload("paced", mib_each=8), "batch_size=4", "memory_cap=20MiB", "compile=false")
    output = command("tune", *QUICK, *hungry, "accumulation=2", f"out={tmp_path}", status=1)
    assert "fallback that fits is batch_size=1. It needs 8.0 MiB, and keeps the maths" in output
    assert "global_batch_size=8" in output
    assert "batch_size=1 accumulation=8" in output  # the real one, though two were measured


def test_a_dpo_script_over_4_bits_counts_pairs_and_gets_the_cheaper_product(measure_script, base):
    changes = (
        "batch_size=4",
        "global_batch_size=4",
        "activation_checkpointing=0.5",
        "profile=true",
    )
    record = measure_script(script("with_trl", base, "dpo"), *changes)
    assert record.ok, record.message + record.traceback
    # A pair has the prompt twice, its two answers, and an end for each.
    assert (record.per_step("samples"), record.per_step("tokens")) == (4, 4 * (8 + 5 + 2))
    assert record.first_loss == pytest.approx(0.6931, abs=1e-3)
    assert any("frozen_product" in kernel.name for kernel in record.kernels)
