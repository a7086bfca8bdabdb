"""The public description of what to train."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, IterableDataset

from sweep.base.errors import BadInput
from sweep.speed.structure import listed
from sweep.speed.update.optimizer import ParamGroups

_FUNCTIONS = ("loss", "batch", "collate", "tokens", "weight", "optimizer", "evaluate", "sample")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A model, its loss and its data.

    Attributes:
        model: Moved to the device for you.
        loss: `loss(model, batch)` gives the micro-batch's mean loss, or a dict of named losses
            that are summed. To record metrics too, return `(losses, {"accuracy": ...})`.
        batch: `batch(size)` gives tensors in any nesting. It is called a few times, seeded,
            before timing.
        dataset: Stands in place of `batch`. It has `len` and indexing, or is an `IterableDataset`.
            Loading is timed. With neither, batches come from the `data` group.
        collate: Makes a batch from a list of examples. Default: torch's.
        lengths: Each example's length: a sequence, or a function of an example. Needed for
            `token_budget`, and to certify memory on the longest batch.
        tokens: `tokens(batch)` counts real tokens. Default: the sum of `lengths`.
        weight: `weight(batch)` is what the loss is a mean over. Default: the samples.
        passes: How many times the model goes over its tokens.
        param_groups: The optimizer's groups, or a function of the model that gives them.
        optimizer: `optimizer(model)` gives your own, in place of the config's.
        layers: The repeated layers, for `compile=blocks` and checkpointing. Default: they are
            found. FSDP shards only those that you name.
        head: The linear layer whose output goes into `cross_entropy`, for `fused_loss`.
            Default: the model's `get_output_embeddings()`, `lm_head` or `head`, or else the only
            linear layer with an output for each row of the largest embedding.
        evaluate: `evaluate(model, batch)` gives a mean or a dict of means. It runs without
            gradients, and its memory counts against the cap.
        eval_dataset: Held-out examples. Default: a trial evaluates on training batches.
        sample: `sample(model)` gives text that `train` logs at each evaluation.
    """

    model: nn.Module
    loss: Callable[[Any, Any], Any]
    batch: Callable[[int], Any] | None = None
    dataset: Any = None
    collate: Callable[[list[Any]], Any] | None = None
    lengths: Sequence[int] | Callable[[Any], int] | None = None
    tokens: Callable[[Any], int] | None = None
    weight: Callable[[Any], float] | None = None
    passes: int = 1
    param_groups: ParamGroups | None = None
    optimizer: Callable[[Any], Any] | None = None
    layers: Iterable[nn.Module] | None = None
    head: nn.Module | None = None
    evaluate: Callable[[Any, Any], Any] | None = None
    eval_dataset: Any = None
    sample: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise BadInput(f"Workload.model must be a torch module, not {type(self.model)}.")
        if isinstance(self.optimizer, Optimizer):
            raise BadInput("Workload.optimizer must be a function of the model that makes one.")
        if self.optimizer is not None and self.param_groups is not None:
            raise BadInput("Workload has both optimizer and param_groups; leave one of them out.")
        for name in _FUNCTIONS:
            value = getattr(self, name)
            if value is None and name != "loss":  # only the loss is required
                continue
            if not callable(value):
                raise BadInput(f"Workload.{name} must be a function, not {type(value)}.")
        if self.batch is not None:
            for name in ("dataset", "lengths"):
                if getattr(self, name) is not None:
                    raise BadInput(f"Workload has both batch and {name}; leave one of them out.")
        for name in ("dataset", "eval_dataset"):
            data = getattr(self, name)
            if isinstance(data, DataLoader):
                raise BadInput(
                    f"Workload.{name} takes a data set, not a DataLoader. Give its `dataset`, or "
                    "tune your script with its own loader: sweep tune -- python train.py"
                )
            if isinstance(data, IterableDataset):
                if name == "eval_dataset" or self.lengths is not None:
                    raise BadInput(
                        "Workload.eval_dataset and lengths need a data set with indices."
                    )
            elif data is not None and not (hasattr(data, "__len__") and len(data)):
                raise BadInput(
                    f"Workload.{name} needs a length above 0, and indexing. For a stream, give "
                    "`dataset` a torch IterableDataset."
                )
        if type(self.passes) is not int or self.passes < 1:
            raise BadInput(f"Workload.passes={self.passes} must be a whole number of at least 1.")
        if self.layers is not None:
            object.__setattr__(self, "layers", listed(self.layers))
        parts = set(self.model.modules())
        named = list(self.layers or [])
        if self.head is not None:
            named.append(self.head)
        if any(part not in parts for part in named):
            raise BadInput("Workload.layers and Workload.head must be modules inside the model.")
