"""Changes its data in many ways, within epochs and between them, and prints each batch's sum."""

import functools
import pickle
import random
import resource

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)


def train(name, loader, *, each_step=lambda: None, each_epoch=lambda: None):
    kept = []
    for _ in range(3):
        for batch in loader:
            kept.append(batch[0] if isinstance(batch, list) else batch)
            model(kept[-1].float().view(-1, 1)).mean().backward()
            optimizer.step()
            each_step()
        each_epoch()
    print("saw", name, [each.sum().item() for each in kept])


class Rows:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return float(self.values[index])


def through_a_closure(when):
    strength = 0

    def grow():
        nonlocal strength
        strength += 1

    loader = DataLoader(range(16), 2, collate_fn=lambda rows: torch.tensor(rows) + strength)
    train(f"closure {when}", loader, **{when: grow})


def in_place(values):
    def grow():
        values[:] = values + 1 if hasattr(values, "shape") else [each + 1 for each in values]

    train(type(values).__name__, DataLoader(Rows(values), 2), each_step=grow)


through_a_closure("each_step"), through_a_closure("each_epoch")
in_place(torch.zeros(16)), in_place(np.zeros(16)), in_place([0] * 16)
options = {"added": 0}
train(
    "a key in a comprehension",
    DataLoader(range(16), 2, collate_fn=lambda b: torch.tensor([x + options["added"] for x in b])),
    each_step=lambda: options.update(added=options["added"] + 1),
)
table = TensorDataset(torch.zeros(16))
train(
    "a library's",
    DataLoader(table, 2),
    each_step=lambda: setattr(table, "tensors", (table.tensors[0] + 1,)),
)


@functools.cache
def read_once():
    with open("labels.txt") as file:
        return float(file.read())


def write_anew(count=iter(range(9))):  # noqa: B008
    with open("labels.txt", "w") as file:
        file.write(str(next(count)))
    read_once.cache_clear()


write_anew()
train("before the cache", DataLoader(indices := range(4), 2))
cached = DataLoader(indices, 2, collate_fn=lambda rows: torch.tensor([read_once()]))
train("cache", cached, each_epoch=write_anew)
train("many", many := DataLoader(torch.zeros(200)))
print("saw", b"_stepsweep." in pickle.dumps(many))
noise = DataLoader([0], collate_fn=lambda _: random.random(), worker_init_fn=random.seed)
print("saw", len({next(iter(noise)) for _ in range(3)}))
