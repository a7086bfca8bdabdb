"""Hydra users' habits, through the command line."""

import inspect
import json
import re
import sys

import pytest
import yaml

from tests.command_line import BRIEF, LLAMA, QUICK, ROOT, records, rows, sweep, workload

GLOBAL = "# @package _global_\n"
SHORT = ("tune.repeats=1", "tune.finalists=1")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Write a file under conf/, in a working folder of its own."""
    monkeypatch.chdir(tmp_path)

    def save(name, text):
        path = tmp_path / "conf" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return save


@pytest.fixture
def config(command):
    return lambda *words: yaml.safe_load(command("--config-dir", "conf", *words, "--cfg", "job"))


def test_a_study_holds_what_an_experiment_sets_even_at_the_default(command, save):
    choice = "defaults:\n  - override /compile: 'false'\n"
    save("experiment/x.yaml", f"{GLOBAL}{choice}batch_size: 8\nfused_loss: true\n"
         "activation_checkpointing: false\n")  # fmt: skip
    words = ("--config-dir", "conf", "tune", "+experiment=x", "global_batch_size=16", "out=run")
    assert "so the study holds them" in command(*words, *QUICK, *SHORT, "seq_len=8")
    ran = {(r["config"]["batch_size"], r["config"]["fused_loss"]) for r in records("run")}
    assert ran == {(8, True)}
    assert list(records("run")[0]["study"]["point"])[:5] == [
        *("batch_size", "attention", "allocator", "channels_last", "cudnn_benchmark")
    ]


def test_a_groups_name_says_what_runs_whatever_a_file_changed(command, config, save):
    changes = "compile: {scope: blocks}\nprecision: {compute: bf16, weights: bf16}\n"
    save("experiment/x.yaml", f"{GLOBAL}{changes}optimizer: {{_target_: torch.optim.SGD}}\n")
    save("experiment/y.yaml", f"{GLOBAL}compile: true\noptimizer: sgd\n")

    def names(*words):
        composed = config(*words)
        return [composed[group]["preset"] for group in ("compile", "optimizer")]

    assert names("+experiment=x") == ["blocks", "custom"]
    assert "betas" not in config("+experiment=x")["optimizer"]
    assert names("+experiment=y") == ["true", "sgd"]
    chosen = ("compile=false", "precision=fp32", "optimizer=adamw")
    for experiment in "xy":
        assert config(f"+experiment={experiment}", *chosen) == config(*chosen)
    command("-cd", "conf", "+experiment=x", *BRIEF, *workload("linear"), "compile=false", "out=run")
    assert list(rows("run").precision) == ["bf16-true"]
    save("saved.yaml", yaml.safe_dump(config("compile=blocks-lean")))
    assert names("conf/saved.yaml")[0] == "blocks-lean"
    assert names("conf/saved.yaml", "compile.scope=model")[0] == "true"


@pytest.mark.parametrize("form", ["+experiment=x", "conf/plain.yaml"])
def test_a_file_asks_for_a_multirun_and_names_its_folder(command, save, form):
    hydra = (
        "hydra:\n  mode: MULTIRUN\n  job: {chdir: true}\n  sweep: {dir: 'runs/${seed}'}\n"
        "  sweeper:\n    params: {batch_size: '2,4', seq_len: 'choice(8,16)'}\n"
    )
    save("experiment/x.yaml", GLOBAL + hydra)
    save("plain.yaml", hydra)
    output = command("-cd", "conf", form, *QUICK, "seq_len=8", "seed=3")
    assert "hydra.job.chdir in your config has no effect" in output
    assert rows("runs/3")[["batch_size", "seq_len"]].to_numpy().tolist() == [[2, 8], [4, 8]]


def test_the_sweepers_parameters_are_a_studys_lists_or_else_get_a_warning(command, save):
    save("plain.yaml", "hydra: {sweeper: {params: {batch_size: '2,4'}}}")
    assert "no effect without -m" in command("conf/plain.yaml", "--cfg", "job")
    study = ("global_batch_size=8", "compile=false", "out=run", *QUICK, *SHORT)
    command("tune", "conf/plain.yaml", *workload("linear"), *study)
    assert set(rows("run").batch_size) == {2, 4}


@pytest.mark.slow
def test_a_launcher_in_a_file_is_used(save, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    launcher = "hydra: {launcher: {timeout_min: '${limit}', submitit_folder: mine}}\nlimit: 7\n"
    save(
        "experiment/x.yaml",
        f"{GLOBAL}defaults:\n  - override /hydra/launcher: submitit_local\n{launcher}",
    )
    output = sweep("-cd", "conf", "+experiment=x", *QUICK, *workload("linear"), "out=run")
    assert "hydra.launcher.submitit_folder in your config has no effect" in output
    assert (tmp_path / "run/cluster").is_dir()
    assert list(rows("run").status) == ["ok"]


def test_hydras_interpolations_resolve_and_a_snapshot_is_left(command, save, tmp_path):
    note = "+note='${hydra:runtime.cwd} ${hydra:runtime.choices.model} ${hydra:runtime.output_dir}'"
    command(*QUICK, "seq_len=8", note, "+job=${hydra:job.name}", "hydra.run.dir=run")
    saved = {p.stem: yaml.safe_load(p.read_text()) for p in tmp_path.glob("run/.hydra/*.yaml")}
    assert saved["config"]["note"] == f"{tmp_path} tiny {tmp_path}/run"
    assert saved["config"]["job"] == saved["hydra"]["hydra"]["job"]["name"] == "sweep"
    assert "seq_len=8" in saved["overrides"]
    assert "give `out`" in command("+note=${hydra:runtime.output_dir}", status=2)


def test_a_custom_model_takes_a_target(command, save, config):
    width = "{_target_: math.isqrt, _args_: [64]}"
    save("model/mine.yaml", f"_target_: tests.workloads.linear\nwidth: {width}\n")
    command("-cd", "conf", "model=mine", *QUICK, "out=run")
    assert list(rows("run").parameters) == [90]
    model = config("model=custom", "model._target_=a.b", "model.width=3")["model"]
    assert (model["factory"], model["args"]) == ("a.b", {"width": 3})


def test_a_label_may_begin_like_a_setting(command, save):
    command("-m", "+output_dim=1,2", *QUICK, "seq_len=8", "out=run")
    assert list(rows("run").output_dim) == [1, 2]
    assert "+output_dim=2" in records("run")[1]["command"]


def test_each_command_has_its_own_help_and_info_lists_the_files(command, save):
    tune, train = command("tune", "--help"), command("train", "--help")
    assert "usage: sweep tune" in tune and "sampler:" in tune and "eval_every" not in tune
    assert "usage: sweep train" in train and "eval_every" in train and "sampler:" not in train
    save("experiment/x.yaml", GLOBAL)
    info = command("-cd", "conf", "+experiment=x", "--info")
    assert re.search(r"user: \S+/conf\n.*  model/tiny\n.*  experiment/x", info, re.DOTALL)


@pytest.mark.parametrize(
    "words",
    ["model=wide", "+experiment=x", "--config-name main", "conf/main.yml", "conf/uses.yaml"],
)
def test_a_yml_file_gets_a_hint(command, save, words):
    for name in ("model/wide.yml", "experiment/x.yml", "main.yml"):
        save(name, "defaults: [config]")
    save("uses.yaml", "defaults: [config, {experiment: x}]")
    assert re.search(r"rename \S+\.yml to", command("-cd", "conf", *words.split(), status=2))


def test_the_attention_of_a_config_takes_effect(build, command):
    eager = (*LLAMA, "model.config._attn_implementation=eager")
    assert build(*eager).caller.model.config._attn_implementation == "eager"
    assert build(*LLAMA).caller.model.config._attn_implementation == "sdpa"
    assert "of their own" in command(*eager, "data.batching=pack", status=2)


def test_a_users_hydra_app_is_tuned_as_a_script(command, save, tmp_path):
    page = (ROOT / "docs/scripts.md").read_text()
    (line,) = re.findall(r"-- python (\S+hydra_app.py .*)", page)
    app, *arguments = line.split()
    study = ("global_batch_size=16", "batch_size=4,16", "compile=false", "optimizer.fused=false")
    script = ("--", sys.executable, ROOT / app, *arguments)
    command("tune", *BRIEF, *study, *SHORT, f"out={tmp_path}/run", *script)
    best = json.loads((tmp_path / "run/best.json").read_text())
    assert best["batch_size"] * best["accumulation"] == best["global_batch_size"] == 16
    assert set(rows("run").micro_batches_per_step) == {1, 4}
    assert [path.name for path in tmp_path.iterdir()] == ["run"]  # the app's outputs/ are gone


def test_what_we_rely_on_beyond_hydras_documented_api_is_still_there():
    from hydra.core.config_loader import ConfigLoader
    from hydra.core.default_element import ResultDefault
    from hydra.core.global_hydra import GlobalHydra
    from hydra.plugins.config_source import ConfigSource

    assert ConfigSource._get_header_dict("# @package _global_\na: 1") == {"package": "_global_"}
    assert "hydra" in vars(GlobalHydra.instance())
    assert {"config_path", "package"} <= vars(ResultDefault()).keys()
    parameters = inspect.signature(ConfigLoader.compute_defaults_list).parameters
    assert list(parameters) == ["self", "config_name", "overrides", "run_mode"]
    assert not [p for p in ROOT.glob("sweep/**/*.py") if "hydra._internal" in p.read_text()]
