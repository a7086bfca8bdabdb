"""A plain loop's length is read from its source and its variables, which stay as they are."""

import sys
import textwrap
import threading
import types

import pytest
import torch

from sweep.script.seeing.length import Length
from sweep.trial.state.references import locals_of


@pytest.mark.parametrize(
    ("loops", "steps"),
    [
        ("for epoch in range(1, args.epochs + 1):\n  for i, x in enumerate(loader):\n   go()", 30),
        ("for step in range(7 * len(loader)):\n  for _ in range(1):\n   go()", 70),
        ("def one():\n for x in loader:\n  go()\nfor _ in range(args.epochs):\n one()", 30),
        ("for x in loader:\n for _ in 'ab':\n  break\n go()", 10),
        ("for x in loader:\n go()\n if args.epochs > 5:\n  break", None),
        ("for phase in ('train', 'val'):\n for x in loader:\n  go()", None),
        ("def fit(n):\n for _ in range(n):\n  go()\nfit(3)\nfit(30)", None),
        ("while args.epochs:\n for x in loader:\n  go()", None),
        ("for _ in range(next(iter([4]))):\n go()", None),
        ("for i in range(8):\n if i % 4 == 3:\n  go()", None),
        ("for i in range(8):\n if (i + 1) % 4:\n  continue\n go()", None),
        ("for x in loader:\n if x is None:\n  continue\n go()", 10),
    ],
)
def test_a_plain_loops_length_is_read_only_where_it_is_sure(tmp_path, loops, steps):
    length = Length()
    code = loops.replace("go()", "length.before_backward(); 1 / 0")
    (path := tmp_path / "train.py").write_text(code)
    names = {"args": types.SimpleNamespace(epochs=3), "length": length}
    names["loader"] = torch.utils.data.DataLoader(range(50), 5)

    def run():  # in a thread, since pytest's own loops would count too
        with pytest.raises(ZeroDivisionError):
            exec(compile(code, str(path), "exec"), names)

    (thread := threading.Thread(target=run)).start()
    thread.join()
    assert length.steps(batches=1) == steps


def test_passes_that_take_turns_give_no_length(measure_script, tmp_path):
    (tmp_path / "train.py").write_text("""
import sys, torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
for number in range(100_000):
    if number & 1 or sys.argv[1:]:
        model(torch.ones(2, 2)).sum().backward()
    else:
        model(torch.ones(2, 2)).mean().backward()
    if number % 2:
        optimizer.step()
""")
    found = [measure_script([sys.executable, f"{tmp_path}/train.py", *x]) for x in ([], ["same"])]
    assert [each.facts.script.planned_steps for each in found] == [None, 50_000]


@pytest.mark.parametrize(("batches", "steps"), [(1, 50_000), (2, None)])
def test_batches_without_a_backward_pass_give_no_length(measure_script, tmp_path, batches, steps):
    (tmp_path / "train.py").write_text(f"""
import torch
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 1)).parameters())
losses, passes = [], 0
loader = torch.utils.data.DataLoader(torch.ones(200_000, 2), 2)
for x in loader:
    losses.append(model(x).sum())
    if len(losses) == {batches}:
        sum(losses).backward()
        losses, passes = [], passes + {batches}
    if passes == 2:
        passes = optimizer.step() or 0
""")
    record = measure_script([sys.executable, f"{tmp_path}/train.py"])
    assert record.facts.script.planned_steps == steps


def test_a_loop_in_a_function_weighs_as_it_does_outside_one(measure_script, tmp_path):
    loop = """
import torch
print(len(vars(torch)))
optimizer = torch.optim.SGD((model := torch.nn.Linear(4, 4096)).parameters())
for step in range(99_999):
    (outputs := model(torch.ones(256, 4))).sum().backward()
    optimizer.step()
"""
    found = []
    for source in (loop, "def main():" + textwrap.indent(loop, "    ") + "main()"):
        (tmp_path / "train.py").write_text(source)
        found.append(measure_script([sys.executable, f"{tmp_path}/train.py"]))
    assert found[1].facts.script.planned_steps == 99_999
    assert found[1].peak_bytes == pytest.approx(found[0].peak_bytes, rel=0.01)


def test_reading_a_functions_variables_leaves_the_locals_that_it_keeps():
    def train(rate):
        config = locals()
        return locals_of(sys._getframe())["rate"], config["rate"]

    assert train(0.1) == (0.1, 0.1)
