"""A training loop as one would write it by hand. It shares no code with stepsweep.

fp32 weights, bf16 autocast, TF32, fused AdamW, clipping at 1.0, one batch kept on the device.
"""

import os
import time
from collections.abc import Callable

import pynvml
import torch
import torch.nn.functional as F
from torch import Tensor, nn

LLAMAS = {  # layers, width, MLP, heads, KV heads, vocabulary, sequence
    "llama-50m": (12, 512, 1408, 8, 4, 32000, 1024),
    "llama-1b": (16, 2048, 8192, 32, 8, 128256, 2048),
}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.attn, self.proj = nn.Linear(768, 2304), nn.Linear(768, 768)
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768))

    def forward(self, x: Tensor) -> Tensor:
        b, t, c = x.shape
        q, k, v = (y.view(b, t, 12, 64).transpose(1, 2) for y in self.attn(self.ln1(x)).split(c, 2))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).reshape(b, t, c))
        return x + self.mlp(self.ln2(x))


class Trunk(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(50304, 768), nn.Embedding(1024, 768)
        self.layers, self.ln = nn.ModuleList(Layer() for _ in range(12)), nn.LayerNorm(768)

    def forward(self, ids: Tensor) -> tuple[Tensor]:
        x = self.wte(ids) + self.wpe(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.layers:
            x = layer(x)
        return (self.ln(x),)


def next_token_loss(head: nn.Module, hidden: Tensor, ids: Tensor) -> Tensor:
    targets = F.pad(ids[:, 1:], (0, 1), value=-100)
    return F.cross_entropy(head(hidden).flatten(0, 1), targets.flatten())


class GPT2(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.lm_head = Trunk(), nn.Linear(768, 50304, bias=False)
        self.lm_head.weight = self.model.wte.weight
        for name, p in self.named_parameters():
            if p.ndim == 2:
                nn.init.normal_(p, std=0.02 / (24**0.5 if "proj" in name or "mlp.2" in name else 1))

    def forward(self, ids: Tensor, labels: Tensor) -> tuple[Tensor]:
        return (next_token_loss(self.lm_head, self.model(ids)[0], labels),)


def make_model(name: str, batch_size: int) -> tuple[nn.Module, Tensor]:
    torch.manual_seed(0)
    with torch.device("cuda"):
        if name == "gpt2-124m":
            return GPT2(), torch.randint(50304, (batch_size, 1024))
        from transformers import LlamaConfig, LlamaForCausalLM

        layers, width, mlp, heads, kv_heads, vocabulary, sequence = LLAMAS[name]
        config = LlamaConfig(
            num_hidden_layers=layers,
            hidden_size=width,
            intermediate_size=mlp,
            num_attention_heads=heads,
            num_key_value_heads=kv_heads,
            vocab_size=vocabulary,
            tie_word_embeddings=True,
            use_cache=False,
        )
        return LlamaForCausalLM(config), torch.randint(vocabulary, (batch_size, sequence))


def time_steps(step: Callable[[], None], tokens_per_step: int, seconds: float) -> dict[str, float]:
    """Two steps and half a second of warm-up, then at least three steps and `seconds`."""

    def run(steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps

    run(1)
    if (pace := run(1)) < 0.5:
        pace = run(int(0.5 / pace) + 1)
    rate = tokens_per_step / run(max(3, round(seconds / pace)))
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    held = {p.pid: p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    return {"tokens_per_second": rate, "gib": held.get(os.getpid(), float("nan")) / 2**30}


def measure(
    model_name: str,
    batch_size: int,
    accumulation: int,
    style: str = "eager",
    *,
    seconds: float = 2.0,
    compile_only: bool = False,
) -> dict[str, float]:
    """`style`: eager, compiled, graphs, blocks (with a compiled head and loss), or blocks-fp8."""
    torch.backends.cuda.matmul.allow_tf32 = True
    torch._inductor.config.compile_threads = 1
    model, ids = make_model(model_name, batch_size)
    if style == "blocks-fp8":
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    if style.startswith("blocks"):
        for layer in model.model.layers:
            layer.compile()
        head_loss = torch.compile(next_token_loss)

        def loss_of() -> Tensor:
            return head_loss(model.lm_head, model.model(ids)[0], ids)
    else:
        if style != "eager":
            model.compile(mode="reduce-overhead" if style == "graphs" else None)

        def loss_of() -> Tensor:
            return model(ids, labels=ids)[0]

    groups = [
        {"params": [p for p in model.parameters() if p.ndim >= 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-4, betas=(0.9, 0.95), fused=True)
    for p in model.parameters() if style == "graphs" else ():
        p.grad = torch.zeros_like(p)

    def micro_step() -> None:
        if style == "graphs":
            torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            loss = loss_of()
        (loss / accumulation).backward()

    def step() -> None:
        for _ in range(accumulation):
            micro_step()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=style != "graphs")

    if compile_only:  # one layer compiles for all, and needs far less memory
        if style.startswith("blocks"):
            del model.model.layers[1:]
        micro_step()
        return {}
    return time_steps(step, ids.numel() * accumulation, seconds)
