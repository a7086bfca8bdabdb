# Not carried over:
#   data.pin_memory=true (pass pin_memory to your DataLoader)
# The promised throughput and memory do not hold without them.
# Global batch: 512 = 32 samples x 16 accumulated x 1 device.
from pathlib import Path

import sweep

STEPS = 1000  # also the length of the learning-rate schedule


def train(model, loss_of, make_batches, steps=STEPS):
    """`make_batches(batch_size)` gives an endless iterator of micro-batches on the device."""
    setup = sweep.apply(Path(__file__).with_name("settings.yaml"), model)
    batches = make_batches(setup.batch_size)
    accumulation = setup.accumulation
    for _ in range(steps):
        for _ in range(accumulation):
            with setup.forward():
                loss = loss_of(model, next(batches))
            setup.backward(loss / accumulation)
        setup.update()
    return loss.item()
