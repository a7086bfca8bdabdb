"""Print the batch size that another finder picks. This shares no code with stepsweep.

python -m benchmarks.rivals.other_finders FINDER MODEL GLOBAL_BATCH CAP_GIB

The model trains eagerly with fp32 weights, bf16 autocast and fused AdamW. The finders keep their
defaults, but go no higher than the global batch.
"""

import argparse
import tempfile

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from benchmarks.rivals.plain_loop import make_model

_FINDERS = ("lightning-power", "lightning-binsearch", "accelerate")
_STEPS = 3  # as Lightning's finder takes


def limit_memory(gib: float) -> None:
    """As for the trial of the pick: a cap on the whole process, and 2% of the card kept free."""
    torch.ones(1, device="cuda")
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    cap = min(gib * 2**30, 0.98 * total)
    torch.cuda.set_per_process_memory_fraction((cap - context) / total)


def with_lightning(name: str, global_batch: int, mode: str) -> int | None:
    import lightning
    from lightning.pytorch.plugins.environments import LightningEnvironment
    from lightning.pytorch.tuner import Tuner

    model, ids = make_model(name, _STEPS * global_batch)
    rows = ids.cpu()

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size = model, 2

        def training_step(self, batch: Tensor) -> Tensor:
            return self.model(batch, labels=batch)[0]

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters(), lr=3e-4, fused=True)

        def train_dataloader(self) -> DataLoader:
            return DataLoader(rows, batch_size=self.batch_size)

    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(
            devices=1,
            plugins=[LightningEnvironment()],  # one process: do not look for Slurm or MPI
            precision="bf16-mixed",
            max_epochs=1,
            logger=False,
            enable_checkpointing=False,
            default_root_dir=folder,
        )
        # It returns `max_val` untried, so that has to lie beyond any size that could be used.
        found = Tuner(trainer).scale_batch_size(Module(), mode=mode, max_val=2 * global_batch)
    return found and min(found, global_batch)


def with_accelerate(name: str, global_batch: int) -> int:
    """It wraps the real run, which a few steps of two micro-batches stand for."""
    from accelerate.utils import find_executable_batch_size

    @find_executable_batch_size(starting_batch_size=global_batch)
    def train(batch_size: int) -> int:
        model, ids = make_model(name, batch_size)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
        for _ in range(_STEPS):
            for _ in range(1 if batch_size == global_batch else 2):
                with torch.autocast(ids.device.type, torch.bfloat16):
                    loss = model(ids, labels=ids)[0]
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return batch_size

    return train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("finder", choices=_FINDERS)
    parser.add_argument("model")
    parser.add_argument("global_batch", type=int)
    parser.add_argument("cap_gib", type=float)
    options = parser.parse_args()
    torch.backends.cuda.matmul.allow_tf32 = True
    limit_memory(options.cap_gib)
    library, _, mode = options.finder.partition("-")
    if library == "lightning":
        print(with_lightning(options.model, options.global_batch, mode))
    else:
        print(with_accelerate(options.model, options.global_batch))


if __name__ == "__main__":
    main()
