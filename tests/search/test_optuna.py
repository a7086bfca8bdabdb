"""What a study may choose among, its samplers, and what Optuna and its dashboard make of it."""

import json
import threading
from wsgiref.simple_server import make_server

import optuna
import pytest
from optuna.storages import JournalStorage
from optuna.storages.journal import JournalFileBackend

from sweep.config.request import Request
from sweep.job.planning import plan_for
from tests.analysis.test_report import browser  # noqa: F401 (a fixture)
from tests.command_line import QUICK, records, rows, workload

PACED = workload("paced", overhead=0.02, each=0.0001)


@pytest.fixture
def tune(command, tmp_path):
    def tune(*words, **options):
        usual = {
            "compile": "false",
            "tune.repeats": 1,
            "tune.finalists": 1,
            "out": tmp_path / "run",
        }
        given = {word.partition("=")[0] for word in words}
        rest = (f"{key}={value}" for key, value in usual.items() if key not in given)
        return command("tune", *QUICK, *words, *rest, **options)

    return tune


def best_of(folder):
    return json.loads((folder / "run/best.json").read_text())


def journal_of(folder):
    return JournalStorage(JournalFileBackend(str(folder / "run/optuna.journal")))


def test_booleans_may_be_spelt_as_in_python(tune, tmp_path):
    held = ("seq_len=8", "batch_size=2", "accumulation=1", "fused_loss=false")
    tune("activation_checkpointing=False,True", *held)
    assert set(rows(tmp_path / "run").activation_checkpointing) == {False, True}
    request = Request(["compile=False,True"])
    space = plan_for(request, request.first, request.swept).space(None, on_gpu=True)
    assert not space.compile_scope(space.start.variant)
    assert space.compile_scope(space.start.but(compile="true").variant) == "model"


def test_a_size_that_does_not_divide_the_global_batch_is_skipped(tune, tmp_path):
    output = tune(*PACED, "global_batch_size=32", "batch_size=range(8,33,8)")
    assert "batch_size=24 cannot give the global batch of 32, and is skipped" in output
    assert best_of(tmp_path)["batch_size"] == 32


def test_each_number_of_ranks_gets_its_own_accumulation(tune, tmp_path):
    tune(*workload("linear"), "parallel=none,ddp", "global_batch_size=8", "batch_size=4")
    table = rows(tmp_path / "run")
    assert set(zip(table.parallel, table.accumulation, table.global_batch_size, strict=True)) == {
        ("none", 2, 8),
        ("ddp", 1, 8),
    }


def test_a_study_chooses_among_the_values_of_any_key(tune, tmp_path):
    paced = workload("paced", overhead="0.06,0.01,0.03", each=0.0001)
    tune(*paced, "accumulation=range(1,4)", "global_batch_size=4")
    best, table = best_of(tmp_path), rows(tmp_path / "run")
    assert (best["model.args.overhead"], best["accumulation"]) == ("0.01", 1)
    assert set(table.global_batch_size) == {4}
    for record in records(tmp_path / "run"):
        label = record["varied"]["model.args.overhead"]
        assert record["config"]["model"]["args"]["overhead"] == float(label)


@pytest.mark.parametrize("sampler", ["tpe", "random", "grid"])
def test_every_samplers_answer_is_confirmed(tune, tmp_path, sampler):
    hungry = (*PACED, "model.args.mib_each=1", "memory_cap=6MiB", "tune.start.batch_size=2")
    tune(*hungry, "global_batch_size=8", f"tune.sampler={sampler}")
    table = rows(tmp_path / "run")
    assert sorted(table[table.role == "screen"].batch_size) == [1, 4, 8]
    assert (best_of(tmp_path)["batch_size"], best_of(tmp_path)["role"]) == (4, "confirm")

    study = optuna.load_study(study_name=None, storage=journal_of(tmp_path))
    for trial in study.trials:
        fits = trial.params["batch_size"] < 8
        assert trial.state.name == ("COMPLETE" if fits else "PRUNED")
        assert (trial.system_attrs["constraints"][0] <= 0) == fits
        assert trial.user_attrs["peak_memory_gib"] > 0
    assert study.best_trial.user_attrs["role"] == "confirm"
    report = (tmp_path / "run/report.md").read_text()
    levels = report.partition("each level of memory")[2].partition("For a smaller card")[0]
    assert [line.split("|")[4].strip() for line in levels.splitlines() if "MiB" in line] == [
        *("screened", "baseline", "confirmed")
    ]


def test_a_resumed_study_keeps_its_journal_and_has_one_winner(tune, tmp_path):
    tune(*PACED, "global_batch_size=8", "tune.max_trials=1", "tune.start.batch_size=2")
    study = optuna.load_study(study_name=None, storage=journal_of(tmp_path))
    study.set_user_attr("mine", "a note")
    before, text = study.trials, (tmp_path / "run/optuna.journal").read_text()
    tune(*PACED, "global_batch_size=8", "tune.start.batch_size=2")
    study = optuna.load_study(study_name=None, storage=journal_of(tmp_path))
    assert (tmp_path / "run/optuna.journal").read_text().startswith(text)
    assert study.user_attrs["mine"] == "a note"
    assert [t.value for t in study.trials[: len(before)]] == [t.value for t in before]
    assert study.best_value == best_of(tmp_path)["samples_per_second"]
    assert sum(trial.user_attrs["winner"] for trial in study.trials) == 1


@pytest.mark.slow
def test_studies_share_a_storage(tune, tmp_path):
    url, study = f"sqlite:///{tmp_path}/all.db", (*workload("linear"), "global_batch_size=1")
    for name in ("run", "other", "run"):
        tune(*study, f"tune.storage={url}", f"out={tmp_path}/{name}")
    names = optuna.get_all_study_names(url)
    assert sorted(name.split()[0] for name in names) == ["other", "run"]
    assert [len(optuna.load_study(study_name=name, storage=url).trials) for name in names] == [2, 2]
    assert not (tmp_path / "run/optuna.journal").exists()
    assert "cannot be opened" in tune(*study, "tune.storage=x", f"out={tmp_path}/bad", status=2)


@pytest.mark.slow
def test_the_dashboard_draws_a_study_and_ranks_what_matters_first(tune, tmp_path, browser):  # noqa: F811
    from optuna_dashboard import wsgi

    paced = workload("paced", overhead="0.06,0.03,0.01", each=0.0001)
    tune(*paced, "seed=0,1,2", "grad_clip=1,2", "batch_size=2", "accumulation=1", "tune.repeats=4")
    with make_server("127.0.0.1", 0, wsgi(journal_of(tmp_path))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page, address = browser.new_page(), f"http://127.0.0.1:{server.server_port}"
        page.route(lambda url: not url.startswith(address), lambda route: route.abort())

        def traces(path, kind, count=1, condition=""):
            page.goto(f"{address}/dashboard/studies/0{path}")
            plots = "[...document.querySelectorAll('.js-plotly-plot')].flatMap(plot => plot.data)"
            found = f"{plots}.filter(trace => (trace.type || 'scatter') == '{kind}'{condition})"
            page.wait_for_function(f"{found}.length >= {count}")
            return page.evaluate(found)

        measured = len(optuna.load_study(study_name=None, storage=journal_of(tmp_path)).trials)
        assert sum(len(trace["x"]) for trace in traces("", "scatter")) >= measured
        page.get_by_text("Importance, fitted to all measured points").wait_for()
        theirs, ours = traces("", "bar", 2, " && trace.y.includes('seed')")
        assert len(set(theirs["x"])) > 1
        assert (ours["y"][-1], ours["x"][-1]) == ("model.args.overhead", pytest.approx(1, abs=0.1))
        (lines,) = traces("/smartSelection", "parcoords")
        assert {len(axis["values"]) for axis in lines["dimensions"]} == {measured}
        server.shutdown()
