"""Trials of the user's own script: what is counted, what is changed, and what goes wrong."""

import os
import subprocess
import sys

import pytest

from sweep.analysis.findings.diagnosis import diagnose
from sweep.analysis.table import row_of
from sweep.base.sizes import MIB
from tests.command_line import script, sweep

OPTIMIZER = "import torch; w = torch.nn.Linear(2, 1); o = torch.optim.SGD(w.parameters())\n"
STEP = "w(torch.ones(3, 2)).sum().backward(); o.step()\n"
NO_BACKWARD = STEP.replace(".backward()", "")
BY_HAND = """import torch; w = torch.nn.Linear(2, 1); print('last words')
while True:
    w.zero_grad(); w(torch.ones(3, 2)).sum().backward()
    for p in w.parameters(): p.data.add_(p.grad, alpha=-0.1)
"""


def per_step(record):
    assert record.ok, record.message + record.traceback
    return tuple(record.per_step(count) for count in ("samples", "micro_batches", "tokens"))


@pytest.mark.parametrize("slow", ["data", "other"])
def test_only_the_wait_for_a_loader_counts_as_data(measure_script, tmp_path, slow):
    pauses = {"data": 0, "other": 0, slow: 0.03}
    (tmp_path / "train.py").write_text(
        f"{OPTIMIZER}import time\n"
        f"collate = lambda rows: time.sleep({pauses['data']}) or torch.stack(rows)\n"
        "for x in torch.utils.data.DataLoader(torch.ones(9999, 2), 3, collate_fn=collate):\n"
        f"    w(x).sum().backward(); o.step(); time.sleep({pauses['other']})\n"
    )
    record = measure_script([sys.executable, str(tmp_path / "train.py")])
    assert max(record.phase_seconds, key=record.phase_seconds.get) == slow
    assert diagnose(record)[0].startswith("Bound by data") == (slow == "data")


def test_a_loader_that_almost_keeps_pace_is_the_limit_and_loses_no_batch(measure_script, tmp_path):
    (tmp_path / "train.py").write_text(
        f"{OPTIMIZER}import time\n"
        "collate = lambda rows: time.sleep(0.1) or torch.stack(rows)\n"
        "loader = torch.utils.data.DataLoader(torch.arange(180.0).view(-1, 2), 3,\n"
        "    collate_fn=collate, num_workers=2, prefetch_factor=4, persistent_workers=True)\n"
        "while True:\n"
        "    seen = []\n"
        "    for x in loader:\n"
        "        w(x).sum().backward(); o.step(); time.sleep(0.04 if seen else 0.5)\n"
        "        seen += x.flatten().tolist()\n"
        "    assert sorted(seen) == list(range(180))\n"
    )
    record = measure_script([sys.executable, str(tmp_path / "train.py")])
    assert per_step(record) == (3, 1, None)
    assert record.rate < 3 / 0.05 * 1.08


def test_the_loader_is_known_even_if_the_first_step_runs_out_of_memory(measure_script, tmp_path):
    (tmp_path / "train.py").write_text(
        f"{OPTIMIZER}def fail(*_): raise torch.OutOfMemoryError('CUDA out of memory.')\n"
        "w.register_forward_hook(fail)\n"
        "for x in torch.utils.data.DataLoader(torch.ones(99, 2), 3):\n"
        "    w(x)\n"
    )
    record = measure_script([sys.executable, str(tmp_path / "train.py")])
    assert record.status == "oom"
    assert record.facts.worker_counts[:2] == (0, 1)
    assert (record.facts.script.own["data.workers"], record.facts.script.examples) == ("0", 99)


def test_a_plain_loop_is_counted_at_its_model_s_input(measure_script):
    record = measure_script(script("language"), "profile=true")
    assert per_step(record) == (8, 2, 8 * 16)
    assert record.first_loss == pytest.approx(6.4, abs=0.2)  # about the logarithm of 512 words
    assert record.phase_seconds.keys() == {"data", "forward", "backward", "optimizer"}
    assert record.kernels
    assert record.memory.optimizer_bytes >= 2 * record.memory.weights_bytes
    row = row_of(record)
    assert [row[key] for key in ("batch_size", "precision", "global_batch_size")] == [
        *("script", "script", 8)
    ]
    assert record.facts.script.unseen == ("evaluation", "the longest batch")


def test_settings_reach_the_model_and_the_cap_holds(measure_script):
    command = script("language", "--bs", "{batch_size}", "--accum", "{accumulation}")
    plain = measure_script(command, "batch_size=256", "memory_cap=20MiB")
    assert plain.status == "oom"
    settings = ("fused_loss=true", "activation_checkpointing=true", "precision=bf16")
    lean = measure_script(command, "batch_size=256", *settings)
    assert per_step(lean) == (256, 1, 256 * 16)
    assert lean.peak_bytes < plain.peak_bytes * 0.7
    assert lean.first_loss == pytest.approx(plain.first_loss, rel=0.01)


def test_a_script_that_compiles_is_left_to_it_unless_told(measure_script):
    command = script("language", "--compile", "True")
    own = measure_script(command)
    assert per_step(own) == (8, 2, 8 * 16)
    assert (own.facts.script.own["compile"], own.compile_cache) == ("true", None)
    ours = measure_script(command, "compile=blocks", "fused_loss=true")
    assert per_step(ours) == (8, 2, 8 * 16)
    assert ours.first_loss == pytest.approx(own.first_loss, rel=1e-5)


def test_a_gan_s_batch_is_counted_once(measure_script):
    record = measure_script(script("gan"), "optimizer.fused=true", "data.workers=2")
    assert per_step(record) == (6, 1, None)
    assert record.facts.parameters == 40 + 72 + 9


def test_steps_that_evaluate_or_save_are_not_timed(measure_script, tmp_path):
    command = script("images", "--bs", 80, "--out", tmp_path / "out")
    record = measure_script(command, "channels_last=true", "measure.steps=6")
    assert per_step(record) == (80, 1, None)
    assert record.seconds < 0.3  # one evaluation sleeps for as long
    assert "evaluation" not in record.facts.script.unseen


def test_ranks_under_torchrun_add_up(measure_script, tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    record = measure_script([*launch, *script("images", "--out", tmp_path / "out")[1:]])
    assert per_step(record) == (16, 1, None)
    assert row_of(record)["world_size"] == 2


def test_a_trainer_s_candidates_time_the_same_examples_and_see_the_longest(measure_script):
    pytest.importorskip("transformers")
    command = script("with_trainer", "--longest", 600, "--checkpointing")
    own = measure_script(command)
    other = measure_script(command, "batch_size=8", "global_batch_size=8", "fused_loss=true")
    assert (per_step(own)[:2], per_step(other)[:2]) == ((8, 4), (8, 1))
    assert own.total("tokens") == other.total("tokens") < other.total("padded_tokens")
    assert own.memory.evaluation_bytes
    assert own.peak_bytes > 2 * 600 * 500 * 4  # the logits of a batch with the longest example
    assert own.facts.script.own["activation_checkpointing"] == "true"
    assert own.facts.script.unseen == ()
    assert own.facts.attention_kernels == ("flash",)


def test_lightning_gets_its_batch_and_shows_its_validation_s_peak(measure_script):
    pytest.importorskip("lightning")
    record = measure_script(script("with_lightning"), "batch_size=6", "global_batch_size=12")
    assert per_step(record) == (12, 2, None)
    assert record.peak_bytes > 64 * MIB
    held = measure_script(script("with_lightning", "--batches", 900), "batch_size=6")
    assert held.status == "unsupported"
    assert "limit_train_batches=900" in held.message


def test_a_batch_size_out_of_reach_names_the_flag_that_would_help(measure_script):
    record = measure_script(script("language"), "batch_size=8")
    assert record.status == "unsupported"
    assert "{batch_size}" in record.message


def test_an_unsure_count_says_so_and_can_be_stated(measure_script):
    code = (
        "import torch; m = torch.nn.LSTM(2, 2); o = torch.optim.SGD(m.parameters())\n"
        "while True: m(torch.ones(7, 3, 2))[0].sum().backward(); o.step()"
    )
    assert "unsure_count" in measure_script([sys.executable, "-c", code]).warnings
    stated = measure_script([sys.executable, "-c", code], "script.samples_per_batch=3")
    assert per_step(stated) == (3, 1, None)
    assert not stated.warnings.keys() & {"unsure_count"}


def test_a_short_script_is_measured_on_the_steps_that_it_has(measure_script):
    record = measure_script(script("language", "--steps", 6), "measure.block_seconds=60")
    assert per_step(record) == (8, 2, 8 * 16)
    assert (record.steps, "short_script" in record.warnings) == (3, True)


def test_skipped_fp16_updates_are_steps_but_not_timed(measure_script):
    code = OPTIMIZER + (
        "s = torch.amp.GradScaler('cpu', init_scale=2.0**127)\n"
        "while True:\n"
        "  o.zero_grad(); s.scale(w(torch.ones(3, 2)).sum()).backward(); s.step(o); s.update()"
    )
    record = measure_script([sys.executable, "-c", code])
    assert per_step(record) == (3, 1, None)
    assert abs(record.first_loss) < 100


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("print('last words'); 1 / 0", "exit status 1: ZeroDivisionError"),
        ("print('last words'); input()", "waits for input"),
        ("print('last words')", "without stepping a torch optimizer"),
        (
            f"{OPTIMIZER}print('last words')\nwhile True: {NO_BACKWARD}",
            "without a call of `backward`",
        ),
        (BY_HAND, "changes its weights without a torch optimizer"),
        (OPTIMIZER + "print('last words')", "without calling its step"),
        (OPTIMIZER + STEP + "print('last words')", "after 1 optimizer step,"),
    ],
)
def test_a_script_that_does_not_train_is_bad_input(measure_script, code, cause):
    record = measure_script([sys.executable, "-c", code])
    assert (record.status, record.bad_input) == ("error", True)
    assert cause in record.message
    assert "last words" in record.traceback


@pytest.mark.parametrize(
    "model",
    [
        "torch.jit.script(nn.Sequential(OrderedDict(head=nn.Linear(2, 1))))",
        "torch.jit.trace(nn.Linear(2, 1), torch.ones(3, 2))",
        "nn.Sequential(torch.jit.script(nn.Linear(2, 1)))",
    ],
)
def test_torchscript_is_measured(measure_script, model):
    start = "from collections import OrderedDict; from torch import nn\n"
    start += OPTIMIZER.replace("torch.nn.Linear(2, 1)", model)
    step = f"w.code; {STEP}" if model.startswith("torch.jit") else STEP
    record = measure_script([sys.executable, "-c", f"{start}while True: {step}"], "profile=true")
    assert per_step(record) == (3, 1, None)


@pytest.mark.parametrize("compiling", ["", "w = torch.compile(w, backend='aot_eager')\n"])
def test_lazy_layers_are_measured_and_trained(measure_script, tmp_path, compiling):
    model = "torch.nn.Sequential(torch.nn.LazyConv1d(4, 1), torch.nn.LazyLinear(1))"
    start = OPTIMIZER.replace("torch.nn.Linear(2, 1)", model) + compiling
    step = STEP.replace("ones(3, 2)", "ones(3, 2, 5)")
    record = measure_script(
        [sys.executable, "-c", f"{start}while True: {step}"], "channels_last=true"
    )
    assert (per_step(record), record.facts.parameters) == ((3, 1, None), 18)
    command = [sys.executable, "-c", f"{start}for _ in range(9): {step}"]
    assert "Trained: 9 steps" in sweep("train", "channels_last=true", "--", *command, cwd=tmp_path)


def test_a_model_may_refuse_to_name_its_head(measure_script):
    refusal = "def refuse(): raise NotImplementedError\nw.get_output_embeddings = refuse\n"
    record = measure_script([sys.executable, "-c", f"{OPTIMIZER}{refusal}while True: {STEP}"])
    assert per_step(record) == (3, 1, None)


def test_the_fused_loss_works_beside_channels_last(measure_script):
    code = """
import torch
from torch import nn
class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.ear, self.lm_head = nn.Conv1d(2, 4, 1), nn.Linear(4, 2**15)
    def forward(self, sound, words):
        logits = self.lm_head(self.ear(sound).mT)
        return nn.functional.cross_entropy(logits.view(-1, 2**15), words.view(-1)), logits
model = Listener()
optimizer = torch.optim.SGD(model.parameters())
while True:
    model(torch.ones(8, 2, 512), torch.ones(8, 512).long())[0].backward()
    optimizer.step()
"""
    record = measure_script([sys.executable, "-c", code], "fused_loss=true", "channels_last=true")
    assert record.ok, record.message + record.traceback
    assert record.peak_bytes < 8 * 512 * 2**15 * 4  # the logits


def test_backward_passes_before_the_optimizer_are_allowed(measure_script):
    ranking = "import torch; m = torch.nn.Linear(2, 1)\n"
    ranking += "for _ in range(200): m(torch.ones(5, 2)).sum().backward()\n"
    record = measure_script([sys.executable, "-c", f"{ranking}{OPTIMIZER}while True: {STEP}"])
    assert per_step(record) == (3, 1, None)


def test_a_script_that_hangs_ends_with_its_output(measure_script):
    code = "print('last words'); import time; time.sleep(99)"
    record = measure_script([sys.executable, "-c", code], "timeout=2")
    assert record.status == "timeout"
    assert "last words" in record.traceback


def test_a_scripts_python_needs_nothing_but_torch(measure_script, tmp_path):
    absent = ("pydantic", "omegaconf", "hydra", "psutil", "numpy", "yaml", "pynvml", "rich")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys\nassert not sys.modules.keys() & {set(absent)}\n"
        f"sys.modules |= dict.fromkeys({absent})"
    )
    command = ["bash", "-c", f'PYTHONPATH=$PYTHONPATH:{tmp_path} exec "$@"', "-"]
    settings = ("fused_loss=true", "activation_checkpointing=true", "optimizer.fused=false")
    record = measure_script([*command, *script("language")], *settings)
    assert record.ok, record.message + record.traceback


def test_a_python_that_would_run_unguarded_is_stopped(measure_script, tmp_path):
    (tmp_path / "wait.py").write_text("import time; time.sleep(99)")
    record = measure_script(["env", "-u", "PYTHONPATH", sys.executable, f"{tmp_path}/wait.py"])
    assert record.bad_input
    assert "PYTHONPATH" in record.message


def test_torchs_compile_workers_are_not_taken_for_an_unguarded_python(measure_script, tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch._inductor.compile_worker.subproc_pool import SubprocPool
SubprocPool(1).submit(int).result()
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2)).parameters())
while True:
    model(torch.ones(1, 2)).sum().backward()
    optimizer.step()
""")
    record = measure_script([sys.executable, f"{tmp_path}/train.py"])
    assert record.ok, record.message


def test_the_user_s_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    code = "import sitecustomize; print(sitecustomize.MARK)"
    words = [sys.executable, "-m", "sweep", "train", "--", sys.executable, "-c", code]
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.getcwd()}"}
    assert subprocess.check_output(words, cwd=tmp_path, env=variables).startswith(b"theirs\n")
