# Not carried over:
#   optimizer.fused (in mixed precision, Lightning clips only unfused optimizers)
#   data.pin_memory=true (pass pin_memory to your DataLoader)
#   the optimizer and its schedule (build them in configure_optimizers)
# The promised throughput and memory do not hold without them.
# Global batch: 512 = 32 samples x 16 accumulated x 1 device.
# Use, with a DataLoader of BATCH_SIZE:
#     prepare(network)  # the one that your module's training_step calls
#     lightning.Trainer(max_steps=STEPS, **ARGUMENTS)
from pathlib import Path

import sweep

BATCH_SIZE = 32
STEPS = 1000
ARGUMENTS = {
    'accelerator': 'cuda',
    'devices': 1,
    'strategy': 'auto',
    'precision': 'bf16-mixed',
    'accumulate_grad_batches': 16,
    'gradient_clip_val': 1.0,
}


def prepare(model):
    """Set what no argument can. Without it, the model is slower and may not fit."""
    # compile=blocks fused_loss=true
    sweep.apply(Path(__file__).with_name("settings.yaml"), model)
    return model
