"""The optimizer's side of a training step, for the built-in loop and the user's own alike."""

import warnings
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from sweep.base.errors import BadInput
from sweep.base.undo import Undo
from sweep.catalog.spec import TrialSpec
from sweep.speed.applying import prepare_process, speed_up
from sweep.speed.lora import has_adapters
from sweep.speed.precision import (
    Numerics,
    apply_precision,
    narrow_frozen_weights,
    resolve_precision,
    widen_weights,
)
from sweep.speed.structure import find_head, find_layers, is_quantized, listed
from sweep.speed.target import Target
from sweep.speed.update.optimizer import ParamGroups, build_optimizer, build_scheduler


class Setup:
    """What a training loop needs beside its model. `sweep.apply` makes one; the
    constructor is private.

    Attributes:
        optimizer: Built from the config. `update` steps it.
        scheduler: The config's schedule, or None for a constant rate. `update` steps it.
        scaler: The fp16 loss scaler; it does nothing in other precisions.
        device: Where the model is.
        batch_size, accumulation, token_budget: As the config states them.
    """

    def __init__(
        self,
        model: nn.Module,
        spec: TrialSpec,
        numerics: Numerics,
        *,
        device: torch.device,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self.device = device
        self.batch_size, self.accumulation = spec.batch_size, spec.accumulation
        self.token_budget = spec.token_budget
        self.optimizer = optimizer
        self.scheduler = build_scheduler(self.optimizer, spec.scheduler, spec.train.steps)
        self.scaler = torch.amp.GradScaler(device.type, enabled=numerics.compute is torch.float16)
        self._compute, self._clip = numerics.compute, spec.grad_clip
        self._updated = [p for group in self.optimizer.param_groups for p in group["params"]]
        self._tables = _sparse_tables(model, self._updated)
        self._trainable = [p for p in model.parameters() if p.requires_grad]
        self._graphs = spec.compile.wants_cuda_graphs and device.type == "cuda"
        # DDP's gradients are views of its buckets; dropping them would make a second set.
        self._keep_gradients = (
            self._graphs or spec.speed["cuda_graph"] or spec.parallel.kind == "ddp"
        )
        if self._graphs:
            # A graph overwrites its outputs at each replay, so gradients accumulate in ours.
            for parameter in self._trainable:
                parameter.grad = torch.zeros_like(parameter)

    def forward(self) -> torch.autocast:
        """The context for one micro-batch's forward pass and loss."""
        if self._graphs:
            torch.compiler.cudagraph_mark_step_begin()
        mixed = self._compute is not torch.float32
        return torch.autocast(self.device.type, self._compute if mixed else None, enabled=mixed)

    def backward(self, loss: Tensor) -> None:
        """Accumulate gradients. Divide the loss by `accumulation` first."""
        self.scaler.scale(loss).backward()

    def update(self) -> None:
        """Clip, step the optimizer and the scheduler, and clear the gradients."""
        self._update_weights()
        if self.scheduler is not None:
            self.scheduler.step()

    def _update_weights(self) -> None:
        if self._clip is not None:
            if any(each.grad is not None and each.grad.is_sparse for each in self._tables):
                raise BadInput("torch cannot clip sparse gradients; add grad_clip=null.")
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._updated, self._clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self._keep_gradients:
            torch._foreach_zero_([p.grad for p in self._trainable if p.grad is not None])
        else:
            for parameter in self._trainable:
                parameter.grad = None


def _sparse_tables(model: nn.Module, updated: list[Tensor]) -> list[Tensor]:
    """Their gradients are sparse, unless a head is tied to them."""
    tables = (each for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag))
    sparse = {id(each.weight) for each in tables if each.sparse}
    return [each for each in updated if id(each) in sparse]


def set_up(
    spec: TrialSpec,
    model: nn.Module,
    *,
    layers: Iterable[nn.Module] | None,
    head: nn.Module | None,
    param_groups: ParamGroups | None,
    device: str | torch.device | None,
) -> Setup:
    """The work of `sweep.apply`, which describes the arguments."""
    if spec.parallel.kind == "fsdp":
        raise BadInput("sweep.apply does not shard a model; use `sweep train` for parallel=fsdp.")
    if (lora := getattr(spec.model, "lora", None)) and not has_adapters(model):
        raise BadInput(
            "These settings were measured with model.lora, and this model has no adapters. First "
            f"wrap it: model = peft.get_peft_model(model, peft.LoraConfig(**{lora!r}))"
        )
    if getattr(spec.model, "quantize", None) and not is_quantized(model):
        raise BadInput(
            "These settings were measured with model.quantize=nf4; load the model with "
            "transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type='nf4')."
        )
    if spec.speed["cuda_graph"]:
        warnings.warn(
            "sweep.apply cannot record your loop, so cuda_graph=true is left out, and the promised "
            "rate may not hold. Use `sweep train`, or tune with cuda_graph=false.",
            stacklevel=3,
        )
    automatic = "cuda" if torch.cuda.is_available() else "cpu"
    place = torch.device(device or (automatic if spec.device == "auto" else spec.device))
    numerics = resolve_precision(spec.precision, place)
    prepare_process(spec, place, Undo())
    model.to(place)
    if not spec.model.runs_user_code:  # a Workload's model was measured in its own type
        widen_weights(model, numerics)
        if has_adapters(model):
            narrow_frozen_weights(model, numerics)
    layers = find_layers(model) if layers is None else listed(layers)
    found = find_head(model) if head is None else head
    target = Target(model=model, spec=spec, device=place, layers=layers, head=found)
    apply_precision(numerics, target)
    speed_up(target)
    groups = param_groups(model) if callable(param_groups) else param_groups
    optimizer = build_optimizer(spec.optimizer, model, groups, head)
    return Setup(model, spec, numerics, device=place, optimizer=optimizer)
