"""channels_last and cudnn_benchmark, in each place that knows of speed settings."""

import copy
import json

import pytest
import torch

import sweep
from sweep.analysis.export import exports
from tests.command_line import QUICK, ROOT, rows
from tests.runs import attempt

VISION = ("model=custom", f"model.factory={ROOT}/examples/vision.py:build")


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, torch.nn.Conv2d)]


def test_channels_last_changes_the_format_and_not_the_gradients(build):
    gradients = []
    for value in ("false", "true"):
        assembly = build(*VISION, f"channels_last={value}")
        workload = assembly.built.workload
        outputs = []
        convolutions(workload.model)[-1].register_forward_hook(lambda _, __, y: outputs.append(y))  # noqa: B023
        assembly.step.setup.update = lambda: None
        assembly.step(assembly.feed.steps(), lambda phase: None)
        assert outputs[0].is_contiguous(memory_format=torch.channels_last) == (value == "true")
        gradients.append([parameter.grad for parameter in workload.model.parameters()])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [{"stride": 2, "padding": 1}, {"padding": "same", "dilation": 2}, {"groups": 4, "bias": False}],
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_channels_last_gives_a_1d_convolutions_output_by_frame(tmp_path, options, device):
    (tmp_path / "last.yaml").write_text("channels_last: true")
    plain = torch.nn.Conv1d(4, 8, 3, device=device, **options)
    changed = copy.deepcopy(plain)
    sweep.apply(tmp_path / "last.yaml", changed)
    sound = torch.randn(2, 4, 20, device=device)
    assert changed(sound).mT.is_contiguous()
    for each in (sound, sound[0]):
        outputs = [model(each) for model in (plain, changed)]
        torch.testing.assert_close(*outputs, rtol=1e-2, atol=1e-2)
        for output in outputs:
            output.square().mean().backward()
    torch.testing.assert_close(plain.weight.grad, changed.weight.grad, rtol=1e-2, atol=1e-2)


def test_a_1d_convolution_with_other_padding_is_not_changed(tmp_path):
    (tmp_path / "last.yaml").write_text("channels_last: true")
    with pytest.raises(sweep.Unsupported, match="none that it can change"):
        sweep.apply(tmp_path / "last.yaml", torch.nn.Conv1d(4, 8, 3, padding_mode="reflect"))


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [(("channels_last=true",), "has none"), ((*VISION, "cudnn_benchmark=true"), "needs a GPU")],
)
def test_a_setting_that_cannot_apply_is_unsupported(measure, overrides, cause):
    record = measure(*overrides)
    assert record.status == "unsupported"
    assert cause in record.message


def test_a_study_tries_channels_last_and_apply_and_the_report_know_it(shared_launcher, tmp_path):
    fixed = ("compile=false", "batch_size=4", "accumulation=1", "tune.repeats=1")
    result = sweep.tune(*QUICK, *VISION, *fixed, out=tmp_path / "run", quiet=True)
    table = rows(result.folder)
    assert set(table.channels_last) == {False, True}
    assert set(table.cudnn_benchmark) == {False}
    assert "Channels-last memory format" in (result.folder / "report.md").read_text()

    (tmp_path / "last.yaml").write_text(json.dumps(result.best["config"] | {"channels_last": True}))
    model = torch.nn.Conv2d(3, 8, 3)
    sweep.apply(tmp_path / "last.yaml", model)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


def test_the_exports_know_both():
    assert "'benchmark': True" in exports(attempt("cudnn_benchmark=true"))["lightning_trainer.py"]
    files = exports(attempt("channels_last=true cudnn_benchmark=true"))
    assert "channels_last=true" in files["lightning_trainer.py"]
    assert "cudnn_benchmark=true" in files["training_arguments.py"]


@pytest.mark.gpu
def test_cudnn_benchmark_is_turned_on(build, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    assembly = build(*VISION, "device=cuda", "cudnn_benchmark=true", "channels_last=true")
    assert torch.backends.cudnn.benchmark
    assert assembly.step(assembly.feed.steps(), lambda phase: None).values["loss"].isfinite()
