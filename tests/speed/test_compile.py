"""Which graph a compiled model uses as its batches change their shapes."""

import functools

import pytest
import torch

from sweep.base.undo import Undo
from sweep.config.request import Request
from sweep.speed.applying import speed_up
from sweep.speed.target import Target
from tests.command_line import script


@pytest.mark.parametrize(
    ("sizes", "for_any_size"),
    [
        ([*[8] * 10, 5] * 3, 0),
        ([8, 5, 7, 6, 9, 4], 5),
        ([*[8] * 10, 5, 7, 6], 2),
    ],
)
def test_an_epochs_short_batch_leaves_the_others_their_own_graph(monkeypatch, sizes, for_any_size):
    calls = []

    def backend(graph, inputs, **_):
        is_for_any_size = any(isinstance(each, torch.SymInt) for each in inputs)
        return lambda *values: calls.append(is_for_any_size) or graph(*values)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    request = Request(["compile=true"], script_command=script("language"))
    spec, model = request.trial(request.first).spec, torch.nn.Linear(3, 3)
    with Undo() as undo:
        parts = {"layers": [], "head": None, "is_foreign": True, "undo": undo}
        speed_up(Target(model=model, spec=spec, device=torch.device("cpu"), **parts))
        for size in sizes:
            model(torch.ones(size, 3))
    assert (len(calls), sum(calls)) == (len(sizes), for_any_size)
