"""Without its waits for the GPU, a script gets the same tensors and logs the same losses."""

import ast
import re
import subprocess
import sys

import pytest
import torch

from sweep.base.undo import Undo
from sweep.script.replay.cuda import noticing_waits
from sweep.script.waits.copies import copy_without_waiting
from sweep.speed.channels_last import _let_views_copy
from sweep.speed.fused_loss import fuse_head, fused_calls
from tests.command_line import ROOT, sweep


def test_a_trainer_logs_the_same_losses_without_waiting_for_them(tmp_path):
    source = (ROOT / "tests/scripts/with_trainer.py").read_text()
    source = source.replace("save_steps=10,", "logging_steps=2,").replace(
        "trainer.train()",
        """step = trainer.training_step
trainer.training_step = lambda *a: step(*a) / (len(a[1]["labels"][0]) % 3 > 0)
trainer.train()
print("losses", [each.get("loss") for each in trainer.state.log_history])""",
    )
    (tmp_path / "train.py").write_text(source)
    words = (sys.executable, "train.py", "--steps", "6")
    untouched = subprocess.check_output(words, text=True, cwd=tmp_path)
    output = sweep("train", "data.non_blocking=true", "--", *words, cwd=tmp_path)
    ours, theirs = (re.search(r"losses (.*)", each)[1] for each in (output, untouched))
    assert ours == theirs and len(ast.literal_eval(ours)) == 4


def test_copies_that_do_not_wait_leave_subclasses_of_tensor_alone():
    class Mask(torch.Tensor):  # as torchvision's, which know the methods from before our change
        keeping = (torch.Tensor.to, torch.Tensor.view)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                result = function(*args, **kwargs or {})
            return result.as_subclass(cls) if function in cls.keeping else result

    mask = torch.ones(2).as_subclass(Mask)
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        _let_views_copy(undo)
        assert type(mask.to(torch.float64)) is type(mask.view(1, 2)) is Mask
        assert torch.nn.LazyLinear(3).to(torch.float64).weight.dtype is torch.float64
        fuse_head(head := torch.nn.Linear(4, 9))
        logits = head(torch.ones(1, 2, 4)).to(torch.float32).view(2, 9)
        torch.nn.functional.cross_entropy(logits, torch.tensor([1, 2]))
        assert fused_calls(head) == 1
        compiled = torch.compile(lambda x: x.to(torch.float64), backend="aot_eager", fullgraph=True)
        assert compiled(torch.ones(2)).dtype is torch.float64


@pytest.mark.gpu
def test_a_copy_does_not_wait_and_its_source_may_change_at_once():
    source, busy = torch.ones(1000).pin_memory(), torch.randn(8192, 8192, device="cuda")
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        with noticing_waits("error"):
            busy @ busy
            copies = source.to("cuda"), source.cuda(), source.to(device="cuda", dtype=torch.half)
            copies += (source.to("cuda", non_blocking=False),)  # as Accelerate calls it
            source.zero_()
    assert [each.sum().item() for each in copies] == [1000] * 4


@pytest.mark.gpu
def test_a_copy_has_its_sources_values_in_any_layout():
    whole = torch.randn(4, 3, 6, 6)
    sources = [whole[1:], whole[..., ::2], whole.permute(0, 2, 3, 1), whole[:1].expand(4, 3, 6, 6)]
    sources += [torch.randn(5, dtype=torch.cfloat).conj(), torch.randn(2**23), whole[0, 0, 0, 1]]
    with Undo() as undo:
        copy_without_waiting(torch.device("cuda:0"), undo)
        assert all(torch.equal(each.cuda().cpu(), each) for each in sources)


@pytest.mark.gpu
def test_pinning_leaves_a_loader_of_gpu_tensors_alone(tmp_path):
    (tmp_path / "train.py").write_text("""
import torch
from torch.utils.data import DataLoader
optimizer = torch.optim.SGD((model := torch.nn.Linear(2, 2).cuda()).parameters())
for x in DataLoader(torch.ones(32, 2), 4):
    model(x.cuda()).sum().backward()
    optimizer.step()
print("pinned", x.is_pinned(), "evaluated", len([*DataLoader(torch.ones(8, 2).cuda(), 4)]))
""")
    output = sweep("train", "data.pin_memory=true", "--", sys.executable, "train.py", cwd=tmp_path)
    assert "pinned True evaluated 2" in output
