"""What transformers' Trainer and Lightning do by the batch size, beside their steps."""

import re
import subprocess

import pytest
import yaml

from sweep.script.trainers import transformers_trainer
from tests.command_line import ROOT, SCRIPT_PYTHON, sweep
from tests.script.test_real_run import results


@pytest.fixture
def edited(tmp_path):
    """The command for one of the scripts in tests/scripts, with some of its text replaced."""

    def edited(name, *replacements):
        source = (ROOT / f"tests/scripts/{name}.py").read_text()
        for old, new in zip(replacements[::2], replacements[1::2], strict=True):
            assert old in source
            source = source.replace(old, new)
        (tmp_path / "train.py").write_text(source)
        return [SCRIPT_PYTHON, str(tmp_path / "train.py")]

    return edited


OPTIMIZER = "        return torch.optim.AdamW(self.parameters())\n"
EVERY_FOURTH = """        optimizer = torch.optim.AdamW(self.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        return [optimizer], [{"scheduler": schedule, "interval": "step", "frequency": 400}]
"""
WITH_HOOKS = """    def on_validation_start(self):
        self.seen = []

    def on_validation_epoch_start(self):
        self.seen.append(None)

    def validation_step(self, batch):
        batch = self.seen.pop() or batch["second"]
"""
COMBINED = """lightning.pytorch.utilities.CombinedLoader(
    {"first": DataLoader(data, 8), "second": DataLoader(data, 8)}, "max_size"
)"""


def test_lightning_counts_a_schedulers_frequency_in_micro_batches(measure_script, edited):
    record = measure_script(edited("with_lightning", OPTIMIZER, EVERY_FOURTH))
    assert "frequency=400" in record.facts.script.split_matters


def test_lightning_keeps_an_accumulation_that_the_script_sets_later(measure_script, edited):
    later = "    def on_train_epoch_end(self):\n        self.trainer.accumulate_grad_batches *= 2\n"
    record = measure_script(edited("with_lightning", OPTIMIZER, OPTIMIZER + later))
    assert "assigns to accumulate_grad_batches" in record.facts.script.batch_held_by


def test_lightning_validates_after_its_hooks_and_drops_other_examples(measure_script, edited):
    command = edited(
        "with_lightning",
        *("    def validation_step(self, batch):\n", WITH_HOOKS),
        *("DataLoader(data, 8000)", COMBINED),
        *("24_000", "24_005", "shuffle=True", "drop_last=True"),
    )
    record = measure_script(command)
    assert record.ok, record.message + record.traceback
    assert record.memory.evaluation_bytes
    assert "under drop_last" in record.facts.script.split_matters


@pytest.mark.parametrize("inner", ["model", "torch.compile(model, backend='aot_eager')"])
def test_a_fabric_script_is_measured_and_trains_as_it_does_untouched(
    measure_script, edited, tmp_path, inner
):
    command = edited(
        "language",
        "for _ in range(options.steps):",
        "from lightning.fabric import Fabric\n"
        f"call, optimizer = (fabric := Fabric(accelerator='cpu')).setup({inner}, optimizer)\n"
        "for _ in range(options.steps):",
        *("loss.backward()", "fabric.backward(loss)"),
        *('print("trained")', 'print(f"result loss {loss.item()}")'),
    )
    settings = ["activation_checkpointing=true", *["fused_loss=true"] * (inner == "model")]
    record = measure_script(command, *settings)
    assert record.ok, record.message + record.traceback
    assert (record.facts.samples_per_step, record.facts.has_head) == (8, True)
    command += ["--steps", "30"]
    expected = results(subprocess.check_output(command, text=True))["loss"]
    output = sweep("train", *settings, "--", *command, cwd=tmp_path)
    assert results(output)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_trainer_neither_shrinks_its_batch_nor_keeps_logits_on_the_device(
    measure_script, edited, tmp_path
):
    command = edited(
        "with_trainer",
        *("use_cpu=True,", "use_cpu=True, auto_find_batch_size=True,"),
        *("data_collator=collate,", "data_collator=collate, compute_metrics=lambda _: {},"),
        "trainer.train()",
        "assert arguments.eval_accumulation_steps == 1 and not arguments.auto_find_batch_size\n"
        "trainer.train()",
    )
    record = measure_script(command, "batch_size=8", "global_batch_size=8", "memory_cap=1GiB")
    assert record.ok, record.message + record.traceback
    assert (record.facts.script.split_matters, record.facts.script.own_global_batch) == (None, 8)


def test_a_later_trainer_with_another_loss_keeps_its_batch(edited, tmp_path):
    stages = """
class Other(transformers.Trainer): ...
class Tell(transformers.TrainerCallback):
    def on_train_begin(self, arguments, *_, **__):
        print("rows:", arguments.per_device_train_batch_size)
for kind in (transformers.Trainer, transformers.Trainer, Other):
    kind(trainer.model, arguments, collate, examples, callbacks=[Tell]).train()
"""
    command = edited("with_trainer", "trainer.train()", stages)
    sizes = ("batch_size=8", "accumulation=1")
    output = sweep("train", *sizes, "--", *command, "--steps=5", cwd=tmp_path)
    assert re.findall(r"rows: (\d)", output) == ["8", "8", "2"]
    assert "keeps its own batch" in output


def test_an_edited_global_batch_stands(edited, tmp_path):
    command = edited(
        "with_trainer",
        *("accumulation_steps=4", "accumulation_steps=16"),
        "trainer.save_model()",
        'print("global", arguments.train_batch_size * arguments.gradient_accumulation_steps)',
    )
    checked = {"model": None, "files": {"absent.py": "missing"}, "own_global_batch": 8}
    answer = {"script": {"command": [*command, "--steps", "4"], "checked": checked}}
    batch = {"batch_size": 8, "accumulation": 1, "global_batch_size": 8}
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(answer | batch))
    output = sweep("train", "best.yaml", cwd=tmp_path)
    assert "global 32" in output
    assert "now has a global batch of 32, and was tuned with 8" in output


def test_trls_kto_pairs_its_examples_by_the_batch_size():
    kto = pytest.importorskip("trl").KTOTrainer
    assert "compares the examples" in transformers_trainer._split_matters(kto.__new__(kto))


GRPO = """
import datasets, tokenizers, transformers, trl
words = tokenizers.models.WordLevel({word: place for place, word in enumerate("abcdefgh")}, "a")
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=tokenizers.Tokenizer(words), pad_token="a", eos_token="b"
)
sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 8}
config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
arguments = trl.GRPOConfig(
    "out", per_device_train_batch_size=4, gradient_accumulation_steps=3, num_generations=2,
    max_completion_length=3, use_cpu=True, bf16=False, report_to="none",
)
trl.GRPOTrainer(
    transformers.LlamaForCausalLM(config),
    lambda completions, **_: list(map(len, completions)),
    arguments,
    datasets.Dataset.from_dict({"prompt": ["c"] * 6000}),
    processing_class=tokenizer,
).train()
"""


def test_a_trainer_that_generates_ahead_counts_what_it_trains_on(measure_script):
    pytest.importorskip("trl")
    record = measure_script([SCRIPT_PYTHON, "-c", GRPO])
    assert record.ok, record.message + record.traceback
    assert record.facts.samples_per_step == 12
    assert "a way of its own" in record.facts.script.batch_held_by
