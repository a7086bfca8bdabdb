"""The answer at the end of the terminal's output, and the pictures that go with it."""

import dataclasses

import pytest

from sweep.analysis.findings.contributions import way_to_the_winner
from sweep.analysis.findings.ranking import pareto_front
from sweep.analysis.pages.overview import overview_page
from sweep.analysis.plots.breakdowns import bars
from sweep.analysis.plots.rates import Plotter
from sweep.analysis.terminal import show_folder
from sweep.base.sizes import GIB
from tests.command_line import QUICK, unwrapped, workload
from tests.runs import attempt, grid, loaded, studied, study, write_run

LONG = "compile=blocks-reduce-overhead fused_loss=true activation_checkpointing=0.5 attention=flash"


@pytest.fixture
def shown(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def shown(trials):
        show_folder(write_run(tmp_path / "run", trials).relative_to(tmp_path))
        printed = capsys.readouterr()
        assert max(map(len, (printed.out + printed.err).splitlines())) <= 100
        return unwrapped(printed.out)

    return shown


def test_the_output_ends_with_the_answer(shown):
    *_, settings, changes, rate, memory, gain, limit, command = shown(study()).splitlines()
    assert settings == "Recommended: batch_size=32 compile=blocks fused_loss=true"
    assert changes == "  Changes: batch_size 8 → 32, compile off → blocks, fused_loss off → on"
    assert ("450,000 tokens/s" in rate, "14.00 GiB" in memory, "2.25x" in gain) == (True,) * 3
    assert "The main limit is" in limit
    assert command == "Next: python -m sweep train run/best.yaml"


def test_a_short_wait_for_data_is_mentioned_but_is_not_the_main_limit(shown):
    limit = shown([attempt(shares={"data": 0.06, "forward": 0.94})]).splitlines()[-1]
    assert "The main limit is the model's own work" in limit
    assert "waits for batches 6% of its time. With no waiting" in limit


def test_a_winner_whose_phases_were_not_timed_has_the_limit_of_its_screening(shown):
    trials = [
        studied("screen", "batch_size=8", [100_000], shares={"data": 0.6, "forward": 0.4}),
        studied("confirm", "batch_size=8", [100_000] * 2, shares={}),
    ]
    assert "The main limit is data" in shown(trials)


def test_long_settings_fit_100_columns(shown):
    trials = [attempt(f"batch_size={n} {LONG} allocator=expandable", n * 1e6) for n in (8, 16)]
    assert "16,000,000" in shown(trials)


@pytest.mark.parametrize("confirmations", [[], ["interrupted"], ["oom", "interrupted"]])
def test_a_stopped_study_gives_its_best_so_far_with_the_real_batch(shown, confirmations):
    real = {"batch_size": "32", "accumulation": "16", "compile": "blocks"}
    note = {"real_settings": real, "projected_rate": 400_000.0}
    note["real_command"] = "python -m sweep batch_size=32 accumulation=16 compile=blocks"
    short = "batch_size=32 accumulation=4 compile=blocks"
    trials = [study()[0], studied("screen", short, [390_000], note=note, fixed="")]
    for size, status in zip((64, 128), confirmations, strict=False):
        trials.append(studied("confirm", f"batch_size={size}", [1], status=status))
    output = shown(trials)
    assert "Best so far, unconfirmed: batch_size=32 accumulation=16 compile=blocks" in output
    assert "400,000 tokens/s" in output
    assert "accumulation=4" not in output
    assert output.endswith(f"Next: {note['real_command']}\n")


def test_a_row_that_did_not_fit_says_about_how_much_it_needed(shown):
    """0.75 GiB for each sample, beside 1 GiB of state and a context of 1 GiB."""
    context = {"memory": {"context_bytes": GIB}, "fixed": "memory_cap=16GiB"}
    trials = [attempt(f"batch_size={n}", gib=2 + 0.75 * n, **context) for n in (8, 16)]
    output = shown([*trials, attempt("batch_size=32", status="oom", **context)])
    assert "26" in next(line for line in output.splitlines() if "oom" in line)


@pytest.mark.parametrize(("rate", "winner"), [(100_900, "false"), (102_000, "true")])
def test_a_setting_that_gains_nothing_is_not_in_the_winner(tmp_path, rate, winner):
    trials = [
        studied("confirm", "batch_size=8 fused_loss=true", [rate] * 3, 4, note={"changes": 1}),
        studied("confirm", "batch_size=8 fused_loss=false", [100_000] * 3, 8),
    ]
    assert loaded(tmp_path, trials).best.record.varied["fused_loss"] == winner


@pytest.mark.parametrize(
    ("trials", "sizes"),
    [
        ({2: (100, 4.0), 4: (400, 4.001), 8: (500, 6.0)}, [4, 8]),  # next to no memory is saved
        ({2: (100, 3.0), 4: (400, 4.0), 8: (401, 6.0)}, [2, 4]),  # next to no speed is gained
        ({2: (300, 3.0), 4: (200, 4.0), 8: (500, 6.0)}, [2, 8]),
    ],
)
def test_the_front_has_only_settings_that_some_cap_would_choose(tmp_path, trials, sizes):
    run = loaded(tmp_path, [attempt(f"batch_size={n}", *figures) for n, figures in trials.items()])
    assert [entry.record.config["batch_size"] for entry in pareto_front(run)] == sizes


def test_the_waterfall_has_only_measured_steps(tmp_path):
    assert way_to_the_winner(loaded(tmp_path, study())) == [
        ("the start", pytest.approx(200_000)),
        ("batch_size=16 compile=blocks", pytest.approx(360_000)),
        ("fused_loss=true", pytest.approx(425_000)),
        ("batch_size=32", pytest.approx(450_000)),
    ]


def test_the_waterfall_names_the_accumulation_where_the_global_batch_was_open(tmp_path):
    options = {"note": {"prefer_small_batch": True}, "fixed": ""}
    trials = [
        studied("baseline", "batch_size=8 accumulation=1", [100_000], **options),
        studied("confirm", "batch_size=16 accumulation=5", [200_000] * 3, **options),
    ]
    assert way_to_the_winner(loaded(tmp_path, trials))[1][0] == "batch_size=16 accumulation=5"


def test_a_grid_of_two_keys_gets_a_heat_map(tmp_path):
    trials = grid(batch_size=[4, 32], fused_loss=["false", "true"])
    (plot,) = Plotter(loaded(tmp_path / "two", trials)).heat_map()
    assert all(text in plot.svg for text in (b"200,000", b"4.40 GiB", b"did not fit"))
    one_key = [dataclasses.replace(each, varied={}) for each in trials[:1]]
    assert Plotter(loaded(tmp_path / "one", one_key)).heat_map() == []


def test_the_start_and_the_winner_are_labelled_and_confirmations_are_drawn(tmp_path):
    plotter = Plotter(loaded(tmp_path, study()))
    labels = [b"<!-- start: 8 -->", b"<!-- 32 -->"]
    assert all(each in plotter.tradeoff().svg for each in labels)
    assert b"confirmed" in plotter.against_size(memory=False).svg


def test_bars_are_named_in_full(tmp_path):
    trials = [attempt(f"batch_size=8 {LONG} allocator={a}") for a in ("default", "expandable")]
    assert all(b"allocator=expandable" in plot.svg for plot in bars(loaded(tmp_path, trials)))


def test_the_only_study_with_a_winner_is_named(tmp_path):
    runs = [loaded(tmp_path / "won", study()), loaded(tmp_path / "stopped", study()[:3])]
    first, _, last = overview_page(runs).headline.sentences
    assert first.startswith("The fastest study with a winner is won:")
    assert last == "stopped: Best so far, unconfirmed: batch_size=8 compile=blocks."


def test_a_profile_names_its_kernels_modules_and_trace(command, tmp_path):
    output = command(*QUICK, *workload("unnamed_parts"), "profile=true", f"out={tmp_path}")
    assert "aten::" in output.partition("The top kernels")[2]
    assert f"Trace: {tmp_path}/trials/0000-1.trace.json" in output
    report = (tmp_path / "report.md").read_text()
    assert "blocks." in report.partition("by module")[2]
    assert "memory_over_step" in report


def test_several_studies_are_named_by_their_settings(command, tmp_path):
    paced = workload("paced", overhead="0.04,0.01")
    fixed = ("compile=false", "batch_size=2", "accumulation=1", "tune.repeats=1")
    output = command("tune", "-m", *QUICK, *paced, *fixed, f"out={tmp_path}")
    assert "The fastest study is model.args.overhead=0.01:" in output
    train = f"python -m sweep train {tmp_path}/1-0.01/best.yaml"
    assert output.endswith(f"Next: {train}\n")
    assert "best.yaml to sweep train" in (tmp_path / "1-0.01/report.md").read_text()


@pytest.mark.slow
def test_a_search_of_the_batch_size_alone_takes_at_most_13_attempts(command, tmp_path):
    paced = workload("paced", overhead=0.02, each=0.0005, mib_each=1)
    batch = ("global_batch_size=128", "memory_cap=40MiB")
    output = command("tune", *QUICK, *paced, *batch, "compile=false", f"out={tmp_path}")
    assert "Best so far: batch_size=" in output
    assert "Recommended: batch_size=32" in output
    assert len(list(tmp_path.glob("trials/*[0-9].json"))) <= 13


def test_a_tied_weight_counts_for_one_module(measure):
    record = measure("profile=true")
    assert sum(each.weights_bytes for each in record.modules) == record.memory.weights_bytes
