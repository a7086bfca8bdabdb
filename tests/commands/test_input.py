"""Bad input is named with its remedy, and good input composes as Hydra users expect."""

import subprocess
import sys

import pytest
import yaml

from sweep.base.errors import BadInput
from sweep.cli import main
from sweep.config.request import Request
from tests.command_line import ROOT, sweep, workload

BAD = [
    ("batchsize=4", "Did you mean batch_size?"),
    ("steps=3", "Did you mean measure.steps or train.steps?"),
    ("lr=0.1", "Did you mean optimizer.lr?"),
    ("model=tinny", "Did you mean tiny?"),
    ("compile=ture", "Did you mean true?"),
    ("attention=flsh", "Did you mean flash?"),
    ("model.name=gpt2", "add model=hf"),
    ("tuen", "Did you mean tune?"),
    ("--multirn", "Did you mean --multirun?"),
    ("batch_size=0", "batch_size=0 must be a whole number of at least 1"),
    ("batch_size=-4", "batch_size=-4 must be"),
    ("batch_size=2.5", "batch_size=2.5 must be"),
    ("batch_size=true", "batch_size=true must be"),
    ("seq_len=nan", "seq_len=NaN must be"),
    ("seq_len=513", "use at most 512"),
    ("model.seq_len=513", "use at most 512"),
    ("timeout=0", "timeout=0 must be a number of seconds"),
    ("memory_cap=16", "write 16GiB"),
    ("memory_cap=120%", "at most 100%"),
    ("activation_checkpointing=2", "a share from 0 to 1"),
    ("global_batch_size=100", "not a multiple of batch_size=8; use global_batch_size=96 or 104"),
    ("batch_size=8 accumulation=2 global_batch_size=32", "use accumulation=4"),
    ("batch_size=8 token_budget=512", "only one of them"),
    ("compile=false compile.scope=blocks", "contradicts"),
    ("parallel.world_size=2", "needs parallel=ddp"),
    ("global_batch_size=[8,16]", "for `tune`"),
    ("batch_size=4,8", "add -m"),
    ("-m batch_size=4,0", "batch_size=0 must be"),
    ("-m seed=range(1000000000000)", "the limit is 10,000"),
    ("-m seed=range(101) batch_size=range(1,101)", "the limit is 10,000"),
    ("-m out=a,b", "one value"),
    ("batch_size=1e9", "limit"),
    ("data=jsonl", "data.path needs a value"),
    ("data=jsonl data.path=nowhere.jsonl", "data.path: nowhere.jsonl is not a file"),
    ("model=custom model.factory=nowhere.py:build", "nowhere.py is not a file"),
    ("model=custom model.factory=build", "FILE.py:NAME"),
    ("model=hf", "needs model.name"),
    ("nowhere.yaml", "does not exist"),
    ("--config-dir nowhere", "not a folder"),
    ("seed=${nothing}", "Cannot resolve seed"),
    ("seed=[1", "Cannot read seed=[1"),
    ("hydra.job.chdir=true", "no effect"),
    ("tune model=tiny,llama-50m", "add -m"),
    ("tune global_batch_size=[64,8]", "range [low,high]"),
    ("tune batch_size=7 global_batch_size=64", "global_batch_size=63 or 70"),
    ("tune precision=bf16,fp9", "precision=fp9"),
    ("tune tune.start.batch_size=7 global_batch_size=64", "does not divide"),
    ("tune token_budget=auto", "give global_batch_size"),
    ("train train.steps=5 train.tokens=9", "only one"),
    ("report nowhere", "not a folder"),
    ("compare . . --threshold much", "a percentage"),
]


@pytest.mark.parametrize(("words", "message"), BAD)
def test_bad_input_exits_2_with_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("model=llama-50m", "seq_len=4096"), "use at most 2048"),
        (("model=gpt2-124m", "model.layers=2"), "model.parameters=null"),
        (("model=llama-50m", "model.config.hiden_size=8"), "Did you mean hidden_size?"),
        (("optimizer.momentum=0.9",), "not an argument of torch.optim.AdamW"),
        (("optimizer._target_=torch.optim.Nope",), "cannot be loaded"),
        (("data.min_len=8", "token_budget=64"), "use at least 128"),
        (("compile=true", "compile.options.max_autotun=true"), "Did you mean max_autotune?"),
        (workload("linaer"), "Did you mean linear?"),
        (workload("linear", depth=3), "depth"),
    ],
)
def test_what_needs_the_model_is_checked_before_any_trial(launcher, overrides, message):
    (trial,) = Request(overrides).grid()
    with pytest.raises(BadInput) as refusal:
        launcher.check([trial.spec], [trial.config])
    assert message in str(refusal.value)


def test_every_preset_composes_and_has_the_size_that_it_states(launcher):
    trials = Request(["model=tiny,gpt2-124m,llama-50m,llama-1b"]).grid()
    launcher.check([trial.spec for trial in trials], [trial.config for trial in trials])
    for group in ("optimizer", "precision", "compile", "scheduler", "parallel"):
        names = {trial.config[group]["preset"] for trial in Request([f"{group}=glob(*)"]).grid()}
        assert names == {path.stem for path in ROOT.glob(f"conf/{group}/*.yaml")}


def test_a_check_by_a_worker_exits_2_and_leaves_no_folder(tmp_path):
    output = sweep("-m", "model=llama-50m", "seq_len=8,4096", f"out={tmp_path}/run", status=2)
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


def config(*overrides, **options):
    request = Request(overrides, **options)
    return request.trial(request.first).config


def test_values_keep_their_spelling():
    grid = Request(["optimizer.lr=3e-4,1E-3", "compile=true,false", "+tag='a,b',c"]).grid()
    assert grid[0].varied == {"optimizer.lr": "3e-4", "compile": "true", "tag": "a,b"}
    assert [trial.config["optimizer"]["lr"] for trial in grid[::4]] == [3e-4, 1e-3]
    assert [t.spec.batch_size for t in Request(["batch_size=range(2,7,2)"]).grid()] == [2, 4, 6]


@pytest.mark.parametrize(
    ("overrides", "label"),
    [
        ("compile.scope=blocks", "blocks"),
        ("compile.mode=max-autotune", "max-autotune"),
        ("compile=blocks compile.mode=reduce-overhead", "blocks-reduce-overhead"),
        ("compile=true compile.scope=null compile.mode=null", "false"),
    ],
)
def test_the_compile_column_says_what_runs(overrides, label):
    assert config(*overrides.split())["compile"]["preset"] == label


def test_interpolation_and_odd_paths_work():
    composed = config("+base=4", "batch_size=${base}", "out=runs/(é) a=1", "memory_cap=16 GB")
    assert (composed["batch_size"], composed["out"]) == (4, "runs/(é) a=1")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_yaml_as_people_save_it_composes_alike(tmp_path, encoding):
    def save(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n\r\n").encode(encoding))

    save("optimizer/mine.yaml", "_target_: torch.optim.RAdam\nlr: 3e-4\n")
    save("plain.yaml", "optimizer: mine\nbatch_size: 2\nmeasure:\n  steps: 1e1\n")
    save("main.yaml", "defaults:\n- config\n- override optimizer: mine\n- _self_\nbatch_size: 2\n")
    expected = {"preset": "mine", "_target_": "torch.optim.RAdam", "lr": 0.0003}
    assert config("optimizer=mine", config_dirs=[str(tmp_path)])["optimizer"] == expected
    for name in ("plain.yaml", "main.yaml"):
        composed = config(config_file=str(tmp_path / name))
        assert (composed["optimizer"], composed["batch_size"]) == (expected, 2)


def test_the_command_line_beats_a_saved_config(tmp_path):
    saved = config("compile=blocks", "batch_size=16", "global_batch_size=64", "optimizer=sgd")
    (tmp_path / "best.yaml").write_text(yaml.safe_dump(saved))
    path = str(tmp_path / "best.yaml")
    assert config(config_file=path) == saved
    changed = config("compile=false", "batch_size=8", config_file=path)
    assert (changed["compile"]["scope"], changed["accumulation"]) == (None, 8)
    assert changed["optimizer"] == saved["optimizer"]


def test_nothing_is_ignored_in_silence(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/tiny.yaml").write_text("layers: 9")
    (tmp_path / "main.yaml").write_text("defaults: [config, _self_]\nfused_los: true")
    request = Request(["+sead=1", "seed=1", "seed=2"], config_file=str(tmp_path / "main.yaml"))
    warnings = "\n".join(request.warnings)
    for words in (
        "tiny.yaml is ignored",
        "fused_loss?",
        "Did you mean seed?",
        "seed is given twice",
    ):
        assert words in warnings


def test_help_and_cfg_need_no_heavy_import():
    code = (
        "import sys; from sweep.cli import main\n"
        "main(['--help']); main(['compile=true', '--cfg', 'job']); main(['tune', 'seed=x'])\n"
        "assert not {'torch', 'pandas', 'optuna', 'scipy', 'matplotlib'} & set(sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert "llama-50m" in result.stdout
    assert "scope: model" in result.stdout
