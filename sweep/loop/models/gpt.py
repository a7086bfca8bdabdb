"""The built-in GPT: GPT-2's architecture, without dropout."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sweep.catalog.models import GptModel
from sweep.catalog.spec import TrialSpec
from sweep.loop.data.collate import IGNORED, predicted_tokens
from sweep.loop.data.files.reader import Vocabulary
from sweep.loop.data.text import text_data
from sweep.loop.models import in_parts
from sweep.loop.models.built import Built, decoder_flops_per_token
from sweep.loop.models.generate import sampler
from sweep.loop.models.workload import Workload
from sweep.speed.kernels.packed_attention import packed_attention
from sweep.speed.precision import resolve_precision

# Both are GPT-2's own figures.
_MLP_EXPANSION = 4  # how many times wider the MLP is than the residual stream
_INITIAL_STD = 0.02  # the standard deviation of new weights


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp_in = nn.Linear(width, _MLP_EXPANSION * width)
        self.mlp_out = nn.Linear(_MLP_EXPANSION * width, width)

    def forward(self, x: Tensor, offsets: Tensor | None) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = (part.transpose(1, 2) for part in qkv.unbind(2))
        if offsets is None:
            mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        else:
            mixed = packed_attention(query, key, value, offsets)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.mlp_norm(x)), approximate="tanh"))


class Body(nn.Module):
    def __init__(self, shape: GptModel) -> None:
        super().__init__()
        self.tokens = nn.Embedding(shape.vocab_size, shape.width)
        self.positions = nn.Embedding(shape.context, shape.width)
        self.blocks = nn.ModuleList(Block(shape.width, shape.heads) for _ in range(shape.layers))
        self.norm = nn.LayerNorm(shape.width)

    def forward(
        self, input_ids: Tensor, positions: Tensor | None, offsets: Tensor | None
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        x = self.tokens(input_ids) + self.positions(positions)
        for block in self.blocks:
            x = block(x, offsets)
        return self.norm(x)


class GPT(nn.Module):
    def __init__(self, shape: GptModel) -> None:
        super().__init__()
        self.body = Body(shape)
        self.head = nn.Linear(shape.width, shape.vocab_size, bias=False)
        self.head.weight = self.body.tokens.weight
        self._layers = shape.layers
        self.initialize(set(self.parameters()))

    def initialize(self, chosen: set[nn.Parameter]) -> None:
        for name, parameter in self.named_parameters():
            if parameter in chosen and parameter.ndim == 2:
                # Layers that write to the residual stream start smaller, as in GPT-2.
                shrink = (2 * self._layers) ** 0.5 if "_out." in name else 1
                nn.init.normal_(parameter, std=_INITIAL_STD / shrink)
            elif parameter in chosen:
                nn.init.constant_(parameter, 0 if name.endswith("bias") else 1)

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seq_lens_q: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """The mean loss of predicting each next label; without labels, the logits."""
        logits = self.head(self.body(input_ids, position_ids, cu_seq_lens_q))
        if labels is None:
            return logits
        targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def _make(
    spec: TrialSpec, shape: GptModel, device: torch.device
) -> tuple[GPT, Callable[[nn.Module], None] | None]:
    """The model, and `Built.fill`."""
    if not in_parts.is_sharded(spec) or device.type == "meta":
        with device:
            return GPT(shape), None
    with torch.device("meta"):
        model = GPT(shape)
    if not in_parts.is_large(model):
        return GPT(shape), None
    in_parts.give_stand_ins(model.to(resolve_precision(spec.precision, device).weights), device)

    def fill(part: nn.Module) -> None:
        weights = in_parts.weights_of(in_parts.unsharded_modules(part))
        for weight in weights:
            in_parts.make_room(weight)
        model.initialize(set(weights))

    return model, fill


def build(spec: TrialSpec, shape: GptModel, device: torch.device, hold_out: bool) -> Built:
    model, fill = _make(spec, shape, device)
    vocabulary = Vocabulary(size=shape.vocab_size, context=shape.context, seq_len=shape.seq_len)
    data = text_data(spec, "causal-lm", vocabulary, hold_out)
    return Built(
        workload=Workload(
            model=model,
            loss=lambda model, batch: model(**batch),
            weight=predicted_tokens,
            layers=model.body.blocks,
            head=model.head,
            sample=sampler(data, lambda model, ids: model(ids)),
        ),
        task="causal-lm",
        fill=fill,
        examples=data.examples,
        held_out=data.held_out,
        seq_len=data.seq_len,
        flops_per_token=decoder_flops_per_token(
            model, layers=shape.layers, attention_width=shape.width, examples=data.examples
        ),
        files=data.files,
        warnings=data.warnings,
    )
