"""The exported files, run by the trainers that they are for."""

import itertools
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sweep
from sweep.analysis.export import exports
from sweep.records.record import Block
from sweep.speed.fused_loss import fused_calls
from tests.command_line import workload
from tests.runs import CPU, attempt, command, write_run
from tests.workloads import grouped

HF, LIGHTNING, LOOP = "training_arguments.py", "lightning_trainer.py", "plain_loop.py"


def exported(folder, settings, **fields):
    record = attempt(settings, fixed="device=cpu optimizer.lr=0.05", environment=CPU, **fields)
    assert command("report", write_run(folder, [record])) == 0
    return {name: runpy.run_path(folder / "export" / name) for name in (HF, LIGHTNING, LOOP)}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("run"), "batch_size=4 global_batch_size=12")


class Regression(nn.Module):
    """Notes each micro-batch's size and type."""

    def __init__(self):
        super().__init__()
        self.layer, self.seen = nn.Linear(3, 1), []
        nn.init.zeros_(self.layer.weight)
        nn.init.zeros_(self.layer.bias)

    def forward(self, x):
        y = self.layer(x)
        self.seen.append((len(x), y.dtype))
        return {"loss": F.mse_loss(y.float(), x.sum(1, keepdim=True))}


def examples(count):
    return [{"x": x} for x in torch.randn(count, 3, generator=torch.Generator().manual_seed(0))]


def test_a_transformers_trainer_takes_the_global_batch(files, tmp_path):
    transformers = pytest.importorskip("transformers")
    arguments = transformers.TrainingArguments(
        output_dir=tmp_path, num_train_epochs=1, save_strategy="no", **files[HF]["ARGUMENTS"]
    )
    model = Regression()
    trainer = transformers.Trainer(model=model, args=arguments, train_dataset=examples(60))
    assert trainer.train().global_step == 60 // 12
    assert model.seen == [(4, torch.bfloat16)] * 15
    group = trainer.optimizer.param_groups[0]
    assert (group["lr"], group["betas"], group["fused"]) == (0.05, (0.9, 0.95), True)


def test_a_lightning_trainer_takes_the_global_batch(files, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Regression()

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    module, given = Module(), files[LIGHTNING]
    trainer = lightning.Trainer(
        default_root_dir=tmp_path, max_epochs=1, barebones=True, **given["ARGUMENTS"]
    )
    trainer.fit(module, torch.utils.data.DataLoader(examples(60), given["BATCH_SIZE"]))
    assert trainer.global_step == 60 // 12
    assert module.model.seen == [(4, torch.bfloat16)] * 15


def batches(size):
    return itertools.cycle(torch.utils.data.DataLoader(examples(48), size))


def loss_of(model, batch):
    return model(**batch)["loss"]


def test_the_plain_loop_trains_a_model(files):
    model = Regression()
    assert files[LOOP]["train"](model, loss_of, batches, steps=60) < 0.1
    assert [size for size, _ in model.seen] == [4] * 3 * 60


def test_the_plain_loop_runs_under_a_token_budget(tmp_path):
    blocks = (Block(steps=2, seconds=1, samples=128, micro_batches=10, tokens=160),)
    files = exported(tmp_path, "token_budget=16 global_batch_size=64", blocks=blocks)
    model = Regression()
    files[LOOP]["train"](model, loss_of, batches, steps=2)
    assert [size for size, _ in model.seen] == [16] * 5 * 2


@pytest.mark.parametrize(
    ("settings", "named", "lost_by"),
    [
        ("parallel=fsdp fused_loss=true", "fused_loss=true", {HF, LIGHTNING}),
        ("parallel=fsdp", "FSDP's wrapping", {LIGHTNING}),
        ("compile=reduce-overhead accumulation=2", "CUDA graphs", {HF, LIGHTNING}),
        ("model=llama-50m model.lora.r=4", "model.lora", {HF, LIGHTNING, LOOP}),
        ("train.tokens=1000", "train.tokens", {HF, LIGHTNING, LOOP}),
        ("data.pin_memory=true", "data.pin_memory", {LIGHTNING, LOOP}),
        ("optimizer=muon", "optimizer=muon", {HF}),
        ("+optimizer.amsgrad=true", "optimizer.amsgrad", {HF}),
        ("precision=bf16", "optimizer.fused", {LIGHTNING}),
        ("data.workers=4", "data.workers=4", {LIGHTNING, LOOP}),
        ("token_budget=512", "token_budget=512", {HF, LIGHTNING, LOOP}),
        ("parallel=ddp", "parallel=ddp", {HF, LOOP}),
        ("parallel=fsdp", "grad_clip", {LIGHTNING}),
    ],
)
def test_each_file_names_what_it_cannot_carry(settings, named, lost_by):
    files = exports(attempt(settings))
    assert {name for name, text in files.items() if f"#   {named}" in text} == lost_by
    assert all("do not hold without them" in files[name] for name in lost_by)


@pytest.mark.parametrize(
    ("settings", "applied_by"),
    [
        ("batch_size=8", set()),
        ("fused_loss=true", {HF, LIGHTNING}),
        ("compile=blocks", {HF, LIGHTNING}),
        ("compile=true", {LIGHTNING}),
        ("compile=true compile.memory_budget=0.5", {HF, LIGHTNING}),
        ("precision=fp8", {HF, LIGHTNING}),
        ("attention=cudnn", {HF, LIGHTNING}),
        ("allocator=expandable", {HF, LIGHTNING}),
        ("activation_checkpointing=0.5", {HF, LIGHTNING}),
        ("activation_checkpointing=true", {LIGHTNING}),
    ],
)
def test_a_file_calls_apply_where_arguments_are_not_enough(settings, applied_by):
    files = exports(attempt(settings))
    assert {name for name in (HF, LIGHTNING) if "sweep.apply(" in files[name]} == applied_by
    assert "Every setting is carried over" in files[HF]
    by_argument = settings == "activation_checkpointing=true"
    assert f"'gradient_checkpointing': {by_argument}" in files[HF]
    assert ("torch_compile" in files[HF]) == (settings == "compile=true")


def llama(dtype):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        num_hidden_layers=2, hidden_size=32, intermediate_size=32, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def test_a_trainer_gets_the_fused_loss_and_fp32_weights_from_its_export(tmp_path):
    transformers = pytest.importorskip("transformers")
    settings = "batch_size=2 fused_loss=true activation_checkpointing=0.5 train.steps=3"
    given = exported(tmp_path / "run", settings)[HF]
    model = given["prepare"](llama(torch.bfloat16))
    assert {each.dtype for each in model.parameters()} == {torch.float32}
    arguments = transformers.TrainingArguments(
        output_dir=tmp_path, max_steps=given["STEPS"], save_strategy="no", **given["ARGUMENTS"]
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(99, (8, 5))]
    assert transformers.Trainer(model, arguments, train_dataset=rows).train().global_step == 3
    assert fused_calls(model.lm_head) == 3


def test_apply_keeps_the_cache_out_of_training_but_not_out_of_generation(tmp_path):
    (tmp_path / "best.yaml").write_text("device: cpu\nactivation_checkpointing: true\n")
    model, ids = llama(torch.float32), torch.randint(99, (2, 5))
    sweep.apply(tmp_path / "best.yaml", model)
    output = model(input_ids=ids, labels=ids)
    output.loss.backward()
    assert output.past_key_values is None
    with torch.no_grad():
        assert model(input_ids=ids).past_key_values is not None


def test_apply_does_not_drop_lora(tmp_path):
    peft = pytest.importorskip("peft")
    path = tmp_path / "best.yaml"
    lora = exported(tmp_path / "run", "model=llama-50m model.lora.r=4")
    path.write_text((tmp_path / "run/export/settings.yaml").read_text())
    with pytest.raises(sweep.BadInput, match=r"peft.LoraConfig\(\*\*\{'r': 4"):
        sweep.apply(path, llama(torch.float32))
    model = peft.get_peft_model(llama(torch.float32), peft.LoraConfig(r=4))
    assert sweep.apply(path, model).optimizer.param_groups[0]["params"][0].shape[0] == 4
    assert lora[HF]["STEPS"] == 1000


def test_another_optimizer_s_learning_rate_is_not_handed_to_adamw():
    assert "learning_rate" not in exports(attempt("optimizer=sgd"))[HF]


def test_parameter_groups_are_named_as_lost_and_apply_takes_them(measure, tmp_path):
    record = measure(*workload("grouped"))
    files = exports(record)
    assert all("Workload.param_groups" in files[name] for name in (HF, LOOP))
    (tmp_path / "settings.yaml").write_text("device: cpu\n")
    made = grouped()
    setup = sweep.apply(tmp_path / "settings.yaml", made.model, param_groups=made.param_groups)
    assert {group["lr"] for group in setup.optimizer.param_groups} == {1e-6}
