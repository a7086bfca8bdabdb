"""Write everything that follows from a run's records."""

from pathlib import Path

import pandas as pd

from sweep.base.errors import BadInput
from sweep.base.files import write_atomically, writing
from sweep.records.folder import new_folder
from sweep.records.format import to_json

from .answer import best_figures, settings_file
from .blocks import Page
from .export import FILES, exports
from .load import Run, load_runs
from .pages.overview import overview_page
from .pages.run_page import method_section, run_page, subtitle, trial_details
from .pages.train_report import training_page
from .plots.canvas import style
from .render import to_html, to_markdown
from .table import results_frame, to_csv
from .terminal import show_runs


def write_report(folder: Path) -> None:
    (run,) = load_runs([folder])
    _write_run(run, folder)


def _write_run(run: Run, folder: Path) -> None:
    files = {"results.csv": to_csv(results_frame(run))}
    # With a record missing, the answer that was written before is the better one.
    keeps_answer = bool(run.damage) and (folder / "best.yaml").exists()
    if run.best and run.kind != "train" and not keeps_answer:
        settings = settings_file(run)
        files |= {f"export/{name}": text for name, text in exports(run.best.record).items()}
        files["export/settings.yaml"] = settings
        if best := best_figures(run):
            files |= {"best.yaml": settings, "best.json": to_json(best, indent=1) + "\n"}
    for name, text in files.items():
        write_atomically(folder / name, text)
    own = set()
    if run.kind != "train":
        own |= {f"export/{name}" for name in FILES}
    if run.kind == "tune":
        own |= {"best.yaml", "best.json"}
    # A later attempt may have ruled out the winner for which an earlier report wrote files.
    stale = set() if keeps_answer else own - files.keys()
    for name in stale:
        with writing(folder / name):
            (folder / name).unlink(missing_ok=True)
    with style():
        if run.kind == "train":
            page = training_page(run, subtitle(run), [trial_details(run), method_section(run)])
        else:
            page = run_page(run)
    _write_page(page, folder)


def _write_page(page: Page, folder: Path) -> None:
    for plot in page.plots():
        write_atomically(folder / "plots" / f"{plot.name}.png", plot.png)
        write_atomically(folder / "plots" / f"{plot.name}.svg", plot.svg)
    write_atomically(folder / "report.md", to_markdown(page))
    write_atomically(folder / "report.html", to_html(page))


def write_overview(folders: list[Path], out: Path) -> None:
    runs = load_runs(folders)
    frames = [results_frame(run).assign(run=run.name) for run in runs]
    write_atomically(out / "results.csv", to_csv(pd.concat(frames, ignore_index=True)))
    with style():
        page = overview_page(runs)
    _write_page(page, out)


def _is_another_run(folder: Path, runs: list[Run]) -> bool:
    is_own = len(runs) == 1 and folder.resolve() == runs[0].folder.resolve()
    return (folder / "trials").exists() and not is_own


def rebuild(folders: list[Path], out: Path | None) -> None:
    """Run the `report` command. A report on several runs leaves their own folders as they are."""
    runs = load_runs(folders)
    if out is not None and _is_another_run(out, runs):
        raise BadInput(f"--out {out} is another run's folder; name a new one.")
    if len(folders) == 1 and out is None:
        for run in runs:
            _write_run(run, run.folder)
        if runs[0].folder != folders[0]:
            write_overview(folders, folders[0])
        show_runs(runs, folders[0])
        return
    out = out or new_folder("report")
    if len(runs) == 1:
        _write_run(runs[0], out)
    else:
        write_overview(folders, out)
    show_runs(runs, out)
