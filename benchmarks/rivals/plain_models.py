"""Image, speech and encoder models in a plain loop, which shares no code with stepsweep's."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.rivals.plain_loop import time_steps

WHISPER_SMALL = {"d_model": 768}
for _side in ("encoder", "decoder"):
    WHISPER_SMALL |= {f"{_side}_layers": 12, f"{_side}_attention_heads": 12}
    WHISPER_SMALL |= {f"{_side}_ffn_dim": 3072}


class Parts(NamedTuple):
    model: nn.Module
    batch: Callable[[int], list[Tensor]]
    loss: Callable[[Any, list[Tensor]], Tensor]


def classifier(name: str, side: int = 224) -> Parts:
    import timm

    return Parts(
        timm.create_model(name),
        lambda size: [torch.randn(size, 3, side, side), torch.randint(1000, (size,))],
        lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def bert() -> Parts:
    import transformers

    def batch(size: int) -> list[Tensor]:
        ids = torch.randint(30_000, (size, 512))
        return [ids, ids.masked_fill(torch.rand(ids.shape) > 0.15, -100)]

    model = transformers.BertForMaskedLM(transformers.BertConfig())
    return Parts(model, batch, lambda model, batch: model(batch[0], labels=batch[1]).loss)


def whisper() -> Parts:
    import transformers

    config = transformers.WhisperConfig(**WHISPER_SMALL, use_cache=False)
    return Parts(
        transformers.WhisperForConditionalGeneration(config),
        lambda size: [torch.randn(size, 80, 3000), torch.randint(50_000, (size, 128))],
        lambda model, batch: model(batch[0], labels=batch[1]).loss,
    )


def unet() -> Parts:
    """The shape of DDPM's model for CIFAR-10, on images of 64 pixels."""
    import diffusers

    model = diffusers.UNet2DModel(
        block_out_channels=(128, 256, 256, 256),
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=64,
    )
    return Parts(
        model,
        lambda size: [*torch.randn(2, size, 3, 64, 64), torch.randint(1000, (size,))],
        lambda model, batch: F.mse_loss(model(batch[0], batch[2]).sample, batch[1]),
    )


def unet_workload() -> Any:
    from sweep import Workload

    return Workload(**unet()._asdict())


def measure(
    build: Callable[[], Parts], size: int, count: int, mode: str | None, switches: bool
) -> float:
    """Samples a second. `mode` is torch.compile's; `switches` are the two for images."""
    torch.backends.cuda.matmul.allow_tf32 = True
    torch.backends.cudnn.benchmark = switches
    layout = torch.channels_last if switches else torch.contiguous_format
    model, make_batch, loss_of = build()
    model.to("cuda", memory_format=layout)
    batch = [x.cuda(memory_format=layout) if x.ndim == 4 else x.cuda() for x in make_batch(size)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    if mode:
        model.compile(mode=mode)

    def step() -> None:
        for _ in range(count):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, batch)
            (loss / count).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step()  # CUDA graphs are recorded in the second step
    return time_steps(step, size * count, seconds=2)["tokens_per_second"]
