"""What a report says, checked against figures that are worked out here."""

import dataclasses
import html
import json
import math
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from sweep.analysis.answer import best_figures
from sweep.analysis.findings import insight
from sweep.analysis.findings.diagnosis import diagnose
from sweep.analysis.findings.headline import headline_of
from sweep.analysis.findings.ranking import ranked, ranking_table
from sweep.records.notes import StudyNote
from tests.command_line import rows
from tests.runs import A100, attempt, command, grid, loaded, repeated, studied, study, write_run

HOSTILE = "=1+1 <script>alert(1)</script> a|b $x$ `c` [red]d[/red] $\\frac$"
PLOTS = {"tradeoff", "throughput", "memory", "time_by_phase", "memory_by_kind"}
LEAK = {"held_bytes": (100, 200, 300)}


def reported(folder, trials):
    assert command("report", write_run(folder, trials)) == 0
    return folder


def texts(table):
    return [[cell.text for cell in row] for row in table.rows]


def ranks(run):
    return [(rank, entry.record.config["batch_size"]) for rank, entry in ranked(run)]


@pytest.fixture(scope="module")
def study_folder(tmp_path_factory):
    return reported(tmp_path_factory.mktemp("study"), study())


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Opens a report with the network refused. Any request, error or dialog fails the test."""
    page, complaints = browser.new_page(offline=True), []
    page.route(re.compile("^(?!file:|data:)"), lambda route: route.abort())
    page.on("request", lambda r: r.url.endswith("/report.html") or complaints.append(r.url))
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))

    def visit(folder):
        page.goto((folder / "report.html").as_uri())
        return page

    yield visit
    page.close()
    assert not complaints


def test_the_report_opens_offline_and_sorts_its_table(study_folder, visit):
    page = visit(study_folder)
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    table = page.locator("table").first
    column = table.locator("th").all_inner_texts().index("Peak memory") + 1
    for sizes in ([8, 8, 8, 10, 14, 14, 14], [14, 14, 14, 10, 8, 8, 8]):
        table.get_by_text("Peak memory").click()
        cells = table.locator(f"td:nth-child({column})").all_inner_texts()
        assert [cell for cell in cells if cell[0].isdigit()] == [f"{n}.00 GiB" for n in sizes]
    page.set_viewport_size({"width": 390, "height": 844})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


@pytest.mark.parametrize("name", ["report.html", "report.md"])
def test_the_answer_comes_first_and_the_details_last(study_folder, name):
    text = (study_folder / name).read_text()
    order = [
        *("Recommended", "450,000 tokens/s", "14.00 GiB", "2.25x", "python -m sweep"),
        *("Throughput against memory", "Ranking", "Against batch_size", "s progress"),
        *("Time by phase", "Memory by kind", "What a long run takes", "Diagnosis"),
        *("<summary>Each trial", "<summary>Method and environment"),
    ]
    assert sorted(order, key=text.index) == order


def test_a_report_rebuilds_from_the_trials_alone_without_torch(study_folder, tmp_path):
    copy = tmp_path / study_folder.name
    shutil.copytree(study_folder / "trials", copy / "trials")
    script = (
        "import sys, sweep.cli; folder = sys.argv[1]; sweep.load(folder);"
        "assert sweep.cli.main(['report', folder]) == 0;"
        "assert sweep.cli.main(['compare', folder, folder]) == 0;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, copy], check=True)
    for path in (path for path in study_folder.rglob("*") if path.is_file()):
        assert (copy / path.relative_to(study_folder)).read_bytes() == path.read_bytes(), path


def test_the_winner_s_figures_cover_all_its_confirmations(tmp_path):
    finalist = studied("confirm", "batch_size=32", [100_000, 101_000, 111_000])
    finalist = [dataclasses.replace(record, mfu=record.rate / 1e6) for record in finalist]
    run = loaded(tmp_path, [studied("baseline", "batch_size=8", [52_000]), finalist])
    best, half = best_figures(run), 4.3027 * math.sqrt(74e6 / 2) / math.sqrt(3)
    expected = {"tokens_per_second": 104_000, "rate_low": 104_000 - half, "gain": 2, "mfu": 0.104}
    expected["seconds_per_step"] = 512_000 / 104_000
    assert {name: best[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert {"104,000", "4,923", "10.4%"} <= set(texts(ranking_table(run))[0])
    assert ("MFU", "10.4%", "of the dense peak") in headline_of(run).figures


def test_ties_share_a_rank_and_failures_have_none(tmp_path):
    rates = {1: 50_000, 2: 99_500, 4: 100_000, 8: 90_000}
    trials = [attempt(f"batch_size={size}", rate) for size, rate in rates.items()]
    run = loaded(tmp_path, [attempt("batch_size=16", status="oom"), *trials])
    assert ranks(run) == [("1=", 4), ("1=", 2), ("3", 8), ("4", 1), ("", 16)]
    assert "cannot be told from the next, batch_size=2" in headline_of(run).sentences[0]


@pytest.mark.parametrize(("noise", "expected"), [(0.1, ["1", "2"]), (5, ["1=", "1="])])
def test_with_repeats_the_interval_decides_a_tie(tmp_path, noise, expected):
    trials = [repeated(f"batch_size={n}", [n - noise, n, n + noise]) for n in (100, 104)]
    assert [rank for rank, _ in ranks(loaded(tmp_path, trials))] == expected


def test_different_cards_are_never_ranked_as_one(tmp_path):
    both = [attempt("batch_size=8", 300), attempt("batch_size=8", 100, environment=A100)]
    run = loaded(tmp_path, [both, attempt("batch_size=16", 200, environment=A100)])
    found = [(rank, entry.card, round(entry.rate.value)) for rank, entry in ranked(run)]
    assert found == [
        ("1", "NVIDIA H100", 300),
        ("1", "NVIDIA A100", 200),
        ("2", "NVIDIA A100", 100),
    ]
    assert run.best is None
    assert headline_of(run).title == "Fastest of each kind"


def test_a_study_whose_trial_ran_on_two_cards_has_a_report(tmp_path):
    start, *others = study()
    start[-1] = dataclasses.replace(start[-1], environment=A100)
    assert (reported(tmp_path, [start, *others]) / "plots/progress.png").exists()


def test_a_run_in_which_all_failed_says_why_and_recommends_nothing(tmp_path, capsys):
    reported(tmp_path, [attempt()])
    statuses = {8: "error", 16: "error", 32: "oom"}
    reported(tmp_path, [attempt(f"batch_size={n}", status=s) for n, s in statuses.items()])
    for text in (capsys.readouterr().out, (tmp_path / "report.md").read_text()):
        assert "No trial succeeded" in text
        assert "2 error, 1 oom. Most often: ValueError: the shapes do not match." in text
    assert "<img" not in (tmp_path / "report.html").read_text()
    assert not list(tmp_path.glob("export/*"))
    assert rows(tmp_path).tokens_per_second.isna().all()


FIVE_KEYS = {"compile": ["false", "true"], "fused_loss": ["false", "true"], "seed": [0, 1]}
FIVE_KEYS |= {"seq_len": [64, 128], "batch_size": [8, 32]}


@pytest.mark.parametrize("axes", [{"precision": ["fp32", "bf16"]}, FIVE_KEYS], ids=len)
def test_every_plot_is_written_as_png_and_svg(tmp_path, axes):
    plots = reported(tmp_path, grid(**axes)) / "plots"
    assert {path.stem for path in plots.iterdir()} == PLOTS
    for name in PLOTS:
        assert (plots / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        assert ElementTree.parse(plots / f"{name}.svg").getroot().tag.endswith("svg")
    drawn = (plots / "throughput.svg").read_text()
    assert f"Throughput against {list(axes)[-1]}" in drawn
    assert "tokens/s" in drawn
    assert ("did not fit" in drawn) == (axes is FIVE_KEYS)


@pytest.mark.parametrize(
    ("figures", "finding", "remedy"),
    [
        ({"host_share": 0.98}, "Bound by the host", "compile=reduce-overhead"),
        ({"shares": {"data": 0.4, "forward": 0.6}}, "waits for batches 40%", "data.workers=2"),
        ({"padding": 0.35}, "Bound by padding: 35%", "token_budget"),
        ({"shares": {"optimizer": 0.3, "forward": 0.7}}, "update takes 30%", "global_batch_size"),
        ({}, "forward and backward take 94%", "compile=true"),
    ],
)
def test_the_diagnosis_names_the_limit_and_a_setting_to_try(figures, finding, remedy):
    (diagnosis,) = diagnose(attempt(**figures))
    assert finding in diagnosis
    assert remedy in diagnosis


def test_the_diagnosis_does_not_advise_what_the_study_tried(tmp_path):
    slow = {"shares": {"data": 0.4, "forward": 0.6}, "host_share": 0.98}
    start, other = ({"batch_size": "8", "data.workers": count} for count in "02")
    trials = [
        attempt(role="baseline", study=StudyNote(point=start), **slow),
        attempt("data.workers=2", 50_000, role="screen", study=StudyNote(point=other), **slow),
        [attempt(role="confirm", study=StudyNote(point=start), **slow)] * 3,
    ]
    report = (reported(tmp_path, trials) / "report.md").read_text()
    assert "Try preparing examples ahead." in report
    assert "Try a larger batch" in report


def test_hours_energy_and_cost(tmp_path):
    fixed = "parallel=ddp report.price_per_hour=3 report.target_tokens=[9e8,9e9]"
    run = loaded(tmp_path, [attempt(rate=125_000, fixed=fixed, watts=1200.0)])
    table, caveat = insight.projection(run, run.best)
    # 9e8 / 125,000 is 7,200 s. The watts cover both devices, and the price is for one.
    assert texts(table) == [["900M", "2", "2.4", "12.00"], ["9B", "20", "24", "120.00"]]
    assert "leave out" in caveat


def test_compiling_pays_off_against_the_best_eager_setting(tmp_path):
    trials = [
        attempt("batch_size=4 compile=false", 50_000),
        attempt("batch_size=8 compile=false", 80_000),
        attempt("batch_size=16 compile=true", 100_000, compile_seconds=25.01),
    ]
    run = loaded(tmp_path, trials)
    # 16,000 tokens take 0.2 s eager and 0.16 s compiled, and 25.01 / 0.04 is 625.25.
    (sentence,) = insight.compile_payoff(run, run.best)
    assert sentence.endswith("batch_size=8 compile=false, that pays off after about 626 steps.")
    assert "shares kernels" not in sentence


def test_a_compile_time_is_a_range_where_trials_share_kernels(tmp_path):
    trials = [
        attempt("batch_size=8 compile=false", 80_000),
        attempt("batch_size=8 compile=blocks", 80_000, compile_seconds=99.0),
        attempt("batch_size=8 compile=true", 80_000, compile_seconds=25.01),
        attempt("batch_size=16 compile=true", 100_000, compile_seconds=5.01),
    ]
    run = loaded(tmp_path, trials)
    (sentence,) = insight.compile_payoff(run, run.best)
    assert "took 5.01 s, and up to 25 s in trials" in sentence
    assert sentence.endswith("pays off after about 126 to 626 steps.")


def test_scaling_efficiency(tmp_path):
    rates = {1: 100_000, 2: 190_000, 4: 320_000}
    trials = [attempt(f"parallel.world_size={n}", rates[n], fixed="parallel=ddp") for n in rates]
    (curve,) = insight.scaling(loaded(tmp_path / "sizes", trials)).values()
    assert [efficiency for _, _, efficiency in curve] == pytest.approx([1, 0.95, 0.8])
    kinds = [attempt("parallel=none", 100_000), attempt("parallel=fsdp", 150_000)]
    curves = insight.scaling(loaded(tmp_path / "kinds", kinds))
    assert curves["parallel=fsdp"][-1] == pytest.approx((2, 150_000, 0.75))


def hostile_run(folder):
    trials = [attempt(), attempt(), attempt(status="error", message=HOSTILE, traceback="```\n<b>")]
    for record, name in zip(trials, (HOSTILE, "plain", "\x1b[2Jfails"), strict=True):
        record.config["model"]["preset"] = record.varied["model"] = name
    return reported(folder, trials)


def test_users_text_stays_text_in_markdown_csv_plots_and_the_terminal(tmp_path, capsys):
    hostile_run(tmp_path)
    printed = capsys.readouterr().out
    assert HOSTILE in printed
    assert "\x1b" not in printed

    source = (tmp_path / "report.md").read_text()
    shown = MarkdownIt().enable("table").render(source)
    assert not re.search("<script|<b>|<code>c<", shown)
    assert not re.search(r"(?<!\\)\$", source)
    cells = [html.unescape(cell) for cell in re.findall("<td[^>]*>(.*?)</td>", shown)]
    assert {f"batch_size=8 model={HOSTILE}", f"error: {HOSTILE}"} <= set(cells)

    table = rows(tmp_path)
    assert table.model[0] == table.message[2] == f"'{HOSTILE}"

    for path in tmp_path.glob("plots/*.svg"):
        assert not [node for node in ElementTree.parse(path).iter() if "script" in node.tag]
    drawn = (tmp_path / "plots/time_by_phase.svg").read_text()
    assert "$x$" in drawn
    assert "Oblique" not in drawn  # the font of mathematics


def test_users_text_stays_text_in_a_browser(tmp_path, visit):
    page = visit(hostile_run(tmp_path))
    assert page.locator(".settings").inner_text() == f"batch_size=8 model={HOSTILE}"
    assert page.locator("td", has_text="error:").inner_text() == f"error: {HOSTILE}"
    assert page.locator("script").count() == 1


def test_runs_side_by_side_list_how_their_environments_differ(tmp_path):
    first = write_run(tmp_path / "a", [attempt(rate=300_000)])
    other = A100 | {"torch": "2.13.0"}
    second = write_run(tmp_path / "b", [attempt(rate=100_000, environment=other)])
    assert command("report", first, second, "--out", tmp_path / "both") == 0
    text = (tmp_path / "both/report.md").read_text()
    assert "| batch_size=8 | 300,000 | 4.00 GiB | 100,000 | 4.00 GiB |" in text
    assert "| device | NVIDIA H100 | NVIDIA A100 |\n| torch | 2.11.0 | 2.13.0 |\n\n" in text
    assert "3.12.3" not in text
    assert list(rows(tmp_path / "both").run) == ["a", "b"]
    assert [path.name for path in first.iterdir()] == ["trials"]


@pytest.mark.parametrize(
    ("rate", "flaw", "winner", "reason"),
    [
        (102_000, {}, 32, ""),
        (100_500, {}, 16, "0.5% faster, but needs 14.00 GiB"),
        (150_000, {"memory": LEAK}, 16, "its memory grows"),
        (150_000, {"memory": {"allocator_retries": 2}}, 16, "allocator had to retry"),
        (150_000, {"warnings": {"allocator_retries": "It retried."}}, 16, "allocator had to retry"),
    ],
)
def test_the_winner_is_sound_and_ties_go_to_less_memory(tmp_path, rate, flaw, winner, reason):
    trials = [
        studied("screen", "batch_size=64", [999_000]),
        studied("confirm", "batch_size=32", [rate] * 3, 14, **flaw),
        studied("confirm", "batch_size=16", [100_000] * 3, 8),
    ]
    run = loaded(tmp_path, trials)
    assert run.best.record.config["batch_size"] == winner
    assert reason in " ".join(headline_of(run).sentences)


def test_a_winner_that_fails_a_later_confirmation_is_withdrawn(study_folder, tmp_path):
    folder = shutil.copytree(study_folder, tmp_path / "study")
    assert json.loads((folder / "best.json").read_text())["batch_size"] == 32
    *screened, first, _ = study()
    first += studied("confirm", "batch_size=32", [1], status="oom")
    reported(folder, [*screened, first, studied("confirm", "batch_size=16", [9] * 3, memory=LEAK)])
    assert not [*folder.glob("best.*"), *folder.glob("export/*")]
    assert "No recommendation" in (folder / "report.md").read_text()
