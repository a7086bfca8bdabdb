"""Studies with real workers, on workloads whose best setting is known."""

import json
import time

import optuna
import pytest
import yaml
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from sweep.analysis.findings.headline import headline_of
from sweep.analysis.load import load_runs
from sweep.analysis.terminal import exit_status
from sweep.base.text import number
from sweep.commands.tune import run_studies
from sweep.config.request import Request
from sweep.launch.progress import Progress
from sweep.runs.coordinator import Coordinator
from tests.command_line import QUICK, SENTENCES, records, rows, workload

EAGER = ("compile=false", "tune.repeats=2")


@pytest.fixture
def tune(shared_launcher, undrawn_plots, tmp_path):
    def tune(*overrides, multirun=False):
        request = Request([*QUICK, *EAGER, *overrides, f"out={tmp_path}/run"], multirun=multirun)
        return run_studies(request, Progress(quiet=True))

    return tune


def best_of(folder):
    return json.loads((folder / "best.json").read_text())


def failure(folder):
    runs = load_runs([folder])
    assert exit_status(runs) == 1
    assert not list(folder.glob("best.*"))
    return " ".join(headline_of(runs[0]).sentences)


def test_the_winner_is_the_fastest_that_fits_and_not_the_largest(tune):
    paced = workload("paced", overhead=0.02, each=0.001, cliff=16, mib_each=1)
    folder = tune(*paced, "global_batch_size=128", "memory_cap=100MiB")
    best, table = best_of(folder), rows(folder)
    assert (best["batch_size"], best["accumulation"], best["role"]) == (16, 8, "confirm")
    confirmed = table[table.trial == best["trial"]]
    assert best["samples_per_second"] == pytest.approx(confirmed.samples_per_second.mean())
    assert best["rate_low"] < best["samples_per_second"] < best["rate_high"]
    assert table[table.role == "screen"].batch_size.is_unique
    assert yaml.safe_load((folder / "best.yaml").read_text())["global_batch_size"] == 128

    storage = JournalStorage(JournalFileBackend(str(folder / "optuna.journal")))
    study = optuna.load_study(study_name=None, storage=storage)
    assert (study.best_params["batch_size"], study.best_value) == (16, best["samples_per_second"])
    assert [t.number for t in study.trials if t.user_attrs["winner"]] == [study.best_trial.number]

    with (folder / "optuna.journal").open("a") as journal:
        journal.write('{"op_code": 4, "torn')
    count = len(records(folder))
    tune(*paced, "global_batch_size=128", "memory_cap=100MiB")
    assert (len(records(folder)), best_of(folder)) == (count, best)


def test_the_cap_and_errors_above_a_size_bound_the_winner(tune):
    paced = workload("paced", overhead=0.03, each=0.0001, mib_each=1)
    folder = tune(*paced, "global_batch_size=64", "memory_cap=20MiB", "tune.start.batch_size=4")
    best = best_of(folder)
    assert best["batch_size"] == 16
    assert best["gain"] > 1.5
    larger = load_runs([folder])[0].best.record.study.larger_cap
    assert (larger["size"], larger["bytes"]) == (32, pytest.approx(32 * 2**20, rel=0.05))
    assert larger["gain_high"] > 1.55  # the truth is about 1.9
    assert "would fit the winner at batch_size=32" in (folder / "report.md").read_text()


def test_a_slow_first_process_does_not_end_the_search(tune, tmp_path):
    slow = workload("slow_at_first", flag=tmp_path / "flag")
    folder = tune(*slow, "global_batch_size=32")
    assert best_of(folder)["batch_size"] == 32
    assert "and is not counted" in (folder / "report.md").read_text()
    count = len(records(folder))
    assert len(records(tune(*slow, "global_batch_size=32"))) == count


def test_waiting_for_the_device_leaves_the_time_budget_whole(tune, launcher, monkeypatch):
    real, late = time.monotonic, []
    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(late))
    monkeypatch.setattr(launcher, "hold", lambda devices: late.append(1000))
    folder = tune(*workload("paced"), "global_batch_size=8", "batch_size=8", "time_budget=500")
    assert best_of(folder)["confirmations"] == 2


def test_a_study_says_what_a_file_holds_fixed(shared_launcher, tmp_path, capsys):
    saved = tmp_path / "mine.yaml"
    saved.write_text("batch_size: 4\naccumulation: 1\nglobal_batch_size: 4\n")
    words = [*QUICK, *EAGER, *workload("linear"), "global_batch_size=8", f"out={tmp_path}/run"]
    folder = run_studies(Request(words, config_file=str(saved)), Progress())
    assert best_of(folder)["accumulation"] == 2
    assert "sets batch_size, so the study holds it" in " ".join(capsys.readouterr().err.split())


@pytest.mark.slow
def test_a_size_that_errors_is_not_recommended(tune):
    paced = workload("paced", overhead=0.03, each=0.0001, fails_above=20)
    assert best_of(tune(*paced, "global_batch_size=64"))["batch_size"] == 16


@pytest.mark.slow
def test_when_nothing_fits_the_smallest_need_is_named(tune):
    folder = tune(*workload("paced", mib_each=8), "global_batch_size=16", "memory_cap=4MiB")
    assert "batch_size=1, needs 8.0 MiB" in failure(folder)


def test_a_search_that_a_limit_ended_does_not_say_that_nothing_fits(tune):
    study = (*workload("paced", mib_each=8), "global_batch_size=16", "memory_cap=4MiB")
    said = failure(tune(*study, "tune.max_trials=1"))
    assert said.startswith("A limit ended the search before anything fitted")


def test_a_leak_gets_no_winner(tune):
    assert "Memory grew" in failure(tune(*workload("leaky"), "global_batch_size=8"))


@pytest.mark.slow
def test_memory_savers_are_found_when_nothing_else_fits(tune):
    model = ("model.vocab_size=16384", "model.width=16", "seq_len=512", "measure.steps=1")
    best = best_of(tune(*model, "global_batch_size=2", "memory_cap=50MiB"))
    assert best["fused_loss"] == "true"
    assert best["peak_memory_gib"] <= 50 / 1024


def test_given_settings_stay_and_the_maths_changes_only_on_request(tune):
    table = rows(tune(*workload("paced"), "batch_size=4", "accumulation=2", "optimizer=adamw,sgd"))
    assert set(zip(table.batch_size, table.accumulation, table.precision, strict=True)) == {
        (4, 2, "fp32")
    }
    assert set(table.optimizer) == {"adamw", "sgd"}


def test_a_switch_that_the_start_has_on_is_also_tried_off(tune):
    start = ("batch_size=2", "accumulation=1", "tune.start.activation_checkpointing=true")
    folder = tune(*workload("unnamed_parts"), *start, "fused_loss=false", "tune.repeats=1")
    assert False in {record["config"]["activation_checkpointing"] for record in records(folder)}


@pytest.mark.slow
def test_an_open_global_batch_is_kept_small(tune):
    paced = workload("paced", overhead=0.1, each=0.0001)
    best = best_of(tune(*paced, "tune.max_batch_size=16", "tune.max_accumulation=16"))
    assert best["batch_size"] == 16
    assert best["accumulation"] < 16  # the update is about a hundredth of one micro-batch


@pytest.mark.slow
def test_a_range_for_the_global_batch_allows_sizes_that_divide_neither_end(tune):
    paced = workload("paced", overhead=0.03, each=0.0001, mib_each=1)
    best = best_of(tune(*paced, "global_batch_size=[40,50]", "memory_cap=26MiB"))
    assert (best["batch_size"], best["global_batch_size"]) == (24, 48)


@pytest.mark.slow
def test_a_token_budget_is_searched(tune):
    fixed = ("fused_loss=false", "activation_checkpointing=false", "measure.steps=2")
    folder = tune(*SENTENCES, *fixed, "token_budget=auto", "global_batch_size=16")
    table = rows(folder)
    assert table.token_budget.nunique() > 1
    assert set(table.global_batch_size) == {16}
    assert best_of(folder)["batch_size"] is None


def test_a_time_budget_cuts_the_search_and_still_confirms(tune, monkeypatch):
    monkeypatch.setattr("sweep.search.study._Study._screening_ends", lambda _: 0.0)
    folder = tune(*workload("paced"), "global_batch_size=64", "time_budget=600")
    assert set(rows(folder).role) == {"baseline", "confirm"}
    assert best_of(folder)["batch_size"] == 8
    report = (folder / "report.md").read_text()
    assert "ended the search early, before it had tried anything" in report
    assert not any(words in report for words in ("Recommended", "the best that it found"))


def test_a_search_that_is_resumed_to_its_end_no_longer_says_it_was_cut_short(tune):
    study = (*workload("paced"), "global_batch_size=8")
    report = tune(*study, "tune.max_trials=1") / "report.md"
    assert "ended the search early" in report.read_text()
    assert "max_trials" not in best_of(tune(*study))["command"]
    assert "ended the search early" not in report.read_text()


def test_after_ctrl_c_before_the_check_nothing_is_recommended(tune, monkeypatch, tmp_path):
    def finished(self, label, record):
        if record.role == "confirm" and record.attempt == 2:
            interrupt.append(True)

    def running(self, label, phase):
        if interrupt and interrupt.pop():
            raise KeyboardInterrupt

    interrupt, folder = [], tmp_path / "run"
    monkeypatch.setattr(Progress, "finished", finished)
    monkeypatch.setattr(Progress, "running", running)
    words = (*workload("paced"), "global_batch_size=16", "tune.repeats=3", "tune.finalists=1")
    with pytest.raises(KeyboardInterrupt):
        tune(*words)
    (run,) = load_runs([folder])
    said, confirmed = headline_of(run), next(e for e in run.entries if e.record.role == "confirm")
    assert said.title == "Best so far, unconfirmed"
    assert said.figures[0][1] == f"{number(confirmed.rate.value)} samples/s"
    assert not (folder / "best.yaml").exists()

    monkeypatch.setattr(Progress, "finished", lambda *_: None)
    storage = JournalStorage(JournalFileBackend(str(tune(*words) / "optuna.journal")))
    study = optuna.load_study(study_name=None, storage=storage)
    assert study.best_value == best_of(folder)["samples_per_second"]


@pytest.mark.parametrize(
    ("model", "start"), [("towers", ()), ("batch_norm", ("tune.start.batch_size=8",))]
)
def test_a_batch_that_cannot_be_split_is_held(tune, model, start):
    folder = tune(*workload(model), *start, "global_batch_size=16", "tune.max_trials=3")
    assert set(rows(folder).batch_size) == {8}
    assert "The batch size is held at 8" in (folder / "report.md").read_text()


def test_a_finalist_that_is_slower_than_the_start_gives_way_to_it(tune, tmp_path):
    fading = workload("fast_only_once", flag=tmp_path / "seen")
    folder = tune(
        *fading, "global_batch_size=16", "batch_size=8,16", "tune.repeats=1", "tune.finalists=1"
    )
    assert best_of(folder)["batch_size"] == 8
    assert "ruled out (it is slower than the start)" in (folder / "report.md").read_text().replace(
        "\\", ""
    )


def test_a_study_can_choose_between_ddp_and_fsdp(tune):
    ranks = ("parallel=ddp,fsdp", "parallel.world_size=2", "batch_size=4", "global_batch_size=16")
    table = rows(tune(*workload("linear"), *ranks))
    assert set(table.parallel) == {"ddp", "fsdp"}
    assert set(table.accumulation) == {2}


def test_each_value_of_a_multirun_gets_its_own_study(tune):
    folder = tune(
        *workload("linear", width="8,16"), "batch_size=2", "accumulation=1", multirun=True
    )
    assert [best_of(path.parent)["parameters"] for path in sorted(folder.glob("*/best.json"))] == [
        90,
        170,
    ]
    assert (folder / "report.html").exists()


@pytest.mark.slow
def test_a_start_with_long_steps_is_repeated_more_briefly(command, tmp_path):
    paced = workload("paced", overhead=0.38)
    sizes = ("batch_size=8,32", "global_batch_size=32", "tune.repeats=2", "device=cpu")
    command("tune", *paced, *sizes, "compile=false", f"out={tmp_path}")
    starts = [each for each in records(tmp_path) if each["role"] == "baseline"]
    assert [len(each["blocks"]) for each in starts] == [3, 2]
    assert [each["config"]["measure"]["warmup_steps"] for each in starts] == [None, 0]
    assert len({each["trial"] for each in starts}) == 1
    assert best_of(tmp_path)["batch_size"] == 32


def test_the_maths_is_checked_at_a_size_that_ran_where_the_start_did_not_fit(tune, monkeypatch):
    asked, ask = [], Coordinator.ask

    def noting(self, trial, *rest, **parts):
        asked.append(trial.spec.batch_size)
        return ask(self, trial, *rest, **parts)

    monkeypatch.setattr(Coordinator, "ask", noting)
    model = ("model.vocab_size=4096", "model.width=16", "model.layers=1", "seq_len=32")
    limits = ("global_batch_size=16", "memory_cap=8MiB", "activation_checkpointing=false")
    folder = tune(*model, *limits, "fused_loss=false", "attention=math", "tune.repeats=1")
    baseline, fallback, *_ = records(folder)
    assert (baseline["status"], fallback["status"]) == ("oom", "ok")
    assert asked[0] == fallback["config"]["batch_size"]
