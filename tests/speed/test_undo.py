"""Applying a setting and taking it back leaves the model and the process as they were."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from torch import nn
from torch.optim import optimizer as optimizers

from sweep.base.undo import Undo
from sweep.catalog.settings import SCRIPT_SETTINGS
from sweep.config.request import Request
from sweep.script.finding import find_model
from sweep.script.own import OwnSettings
from sweep.script.saving import noting_changes
from sweep.speed.applying import prepare_process, speed_up
from sweep.speed.structure import find_layers
from sweep.speed.target import Target
from tests.command_line import script

ON_A_GPU = [
    "attention=cudnn",
    "allocator=expandable",
    "cudnn_benchmark=true",
    "compile=blocks-lean",
]
ANYWHERE = [
    *("compile=blocks", "compile=false", "fused_loss=true", "attention=math"),
    *("activation_checkpointing=0.5", "activation_checkpointing=false"),
    *("channels_last=true", "channels_last=false", "optimizer.fused=true"),
    *("padding=none", "padding=sorted"),
]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
        config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=2, **sizes)
        self.text = transformers.LlamaForCausalLM(config)
        self.image = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)

    def forward(self, ids, images):
        with torch.autocast(ids.device.type, torch.bfloat16, enabled=ids.is_cuda):
            return self.text(ids, ids >= 0, labels=ids).loss + self.image(images).square().mean()


def flags(device):
    cuda = torch.backends.cuda
    configs = torch._dynamo.config, torch._inductor.config, torch._functorch.config
    found = {
        "configs": [each.get_config_copy() for each in (*configs, torch.compiler.config)],
        "kernels": [getattr(cuda, name)() for name in dir(cuda) if name.endswith("sdp_enabled")],
        "attention": dict(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS),
        "benchmark": torch.backends.cudnn.benchmark,
        "views": (torch.Tensor.view, torch.Tensor.view_as),
        "stance": torch._dynamo.eval_frame._stance.stance,
        "hooks": list(optimizers._global_optimizer_pre_hooks),
        "checkpoints": torch.utils.checkpoint._get_autocast_kwargs,
    }
    if device == "cuda":
        found["allocator"] = torch.cuda.memory._snapshot()["allocator_settings"][
            "expandable_segments"
        ]
    return found


def state(model, optimizer):
    return (
        [
            {
                k: copy.copy(v) if type(v) is dict else id(v)
                for k, v in vars(m).items()
                if k[0] != "_" or "hook" in k
            }
            for m in model.modules()
        ],
        [len(m._forward_pre_hooks) + len(m._forward_hooks) for m in model.modules()],
        [(each.stride(), each.tolist()) for each in model.state_dict().values()],
        copy.deepcopy(optimizer.state_dict()),
    )


def results(model, *inputs):
    model.zero_grad()
    (loss := model(*inputs)).backward()
    return loss.detach(), [each.grad for each in model.parameters()]


@pytest.mark.parametrize(
    ("setting", "device"),
    [
        *((each, "cpu") for each in ANYWHERE),
        *(pytest.param(each, "cuda", marks=pytest.mark.gpu) for each in ON_A_GPU),
    ],
)
def test_a_setting_is_taken_back(setting, device):
    request = Request([setting], script_command=script("language"))
    spec, model = request.trial(request.first).spec, Model().to(device)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    inputs = torch.randint(64, (2, 8), device=device), torch.randn(2, 3, 8, 8, device=device)
    expected, before = results(model, *inputs), (flags(device), state(model, optimizer))
    found = find_model(list(model.parameters()), model)
    parts = {"layers": find_layers(model), "head": found.head, "entries": found.entries}
    with Undo() as undo:
        target = Target(
            model=model, spec=spec, device=found.device, is_foreign=True, undo=undo, **parts
        )
        with noting_changes(found.modules(), undo):
            OwnSettings(found, [optimizer], spec, compiles_a_function=False).turn_off(undo)
            prepare_process(spec, found.device, undo)
            speed_up(target)
        assert (flags(device), state(model, optimizer)) != before
        results(model, *inputs)
    assert (flags(device), state(model, optimizer)) == before
    exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    torch.testing.assert_close(results(model, *inputs), expected, **exactly)


def test_no_setting_is_left_out_above():
    """The loader's are tested in real scripts, and a precision needs a new start."""
    keys = {key for key in SCRIPT_SETTINGS if SCRIPT_SETTINGS[key].stage}
    assert keys <= {each.partition("=")[0] for each in (*ANYWHERE, *ON_A_GPU)}


def test_fp32_turns_off_the_tf32_that_transformers_turned_on():
    code = """
import types, torch
from sweep.speed.precision import Numerics, apply_precision
torch.backends.fp32_precision = "tf32"
fp32 = Numerics(name="", compute=torch.float32, weights=torch.float32, tf32=False, emulated=False)
spec = types.SimpleNamespace(precision=types.SimpleNamespace(fp8_width=None))
apply_precision(fp32, types.SimpleNamespace(device=torch.device("cuda"), spec=spec))
print(torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False False\n"
