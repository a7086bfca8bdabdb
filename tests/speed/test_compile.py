"""Which graph a compiled model uses as its batches change their shapes."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.speed.applying import speed_up
from sweep.speed.target import Target
from tests.command_line import script


@pytest.fixture
def graphs_for(monkeypatch):
    """For each batch size: `e` if it ran eagerly, `s` in a static graph, `d` in a dynamic one."""
    ran = []

    def backend(graph, inputs, **_):
        kind = "d" if any(isinstance(each, torch.SymInt) for each in inputs) else "s"
        return lambda *values: ran.append(kind) or graph(*values)

    def run(sizes, *settings, call=lambda model, x: model(x), device="cpu"):
        request = Request(["compile=true", *settings], script_command=script("language"))
        spec, model = request.trial(request.first).spec, torch.nn.Linear(3, 3, device=device)
        found = ""
        with Undo() as undo:
            parts = {"layers": [], "head": None, "is_foreign": True, "undo": undo}
            speed_up(Target(model=model, spec=spec, device=torch.device(device), **parts))
            for size in sizes:
                ran.clear()
                call(model, torch.ones(size, 3, device=device))
                found += ran[0] if ran else "e"
        return found

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    return run


EPOCH = [*[8] * 10, 5]


@pytest.mark.parametrize(
    ("sizes", "graphs"),
    [
        (EPOCH * 3, ("s" * 10 + "e") * 3),
        ([8, 5, 7, 6, 9, 4], "sddddd"),
        ([8, 4] * 12, "s" + "d" * 23),
        ([*EPOCH, 7, 6], "s" * 10 + "edd"),
        ([*[8] * 10, 9, 8], "s" * 12),  # a larger batch might not fit eagerly
        ([*[8] * 10, *[5] * 202, 8], "s" * 10 + "e" * 200 + "sss"),
    ],
)
def test_an_epochs_short_batch_is_not_compiled_for(graphs_for, sizes, graphs):
    assert graphs_for(sizes) == graphs


@pytest.mark.parametrize("setting", ["memory_cap=1GiB", "compile.memory_budget=0.5"])
def test_a_short_batch_gets_its_own_graph_where_eager_code_may_not_fit(graphs_for, setting):
    assert graphs_for(EPOCH * 2, setting) == "s" * 22


@pytest.mark.gpu
@pytest.mark.parametrize(("cap", "graph"), [("2GiB", "s"), ("99%", "e")])
def test_on_a_gpu_a_short_batch_runs_eagerly_if_there_is_room(graphs_for, cap, graph):
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.empty(2**28, device="cuda")
    assert graphs_for(EPOCH, f"memory_cap={cap}", device="cuda")[-1] == graph


def test_a_short_batch_that_is_recomputed_stays_compiled(graphs_for):
    def recomputed(model, x):
        checkpoint(model, x.requires_grad_(), use_reentrant=True).sum().backward()

    assert graphs_for(EPOCH * 2, call=recomputed) == "s" * 22


def test_an_evaluations_sizes_do_not_count_as_training_batches(graphs_for):
    def call(model, x):
        is_evaluation = len(x) == 7
        stance = "force_eager" if is_evaluation else "default"  # as under a script
        with torch.set_grad_enabled(not is_evaluation), torch.compiler.set_stance(stance):
            model(x)

    assert graphs_for([7, *EPOCH] * 2, call=call) == ("e" + "s" * 10 + "e") * 2
