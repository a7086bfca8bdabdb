# Every setting is carried over.
# Global batch: 512 = 32 samples x 16 accumulated x 1 device.
# Each visible GPU adds to the Trainer's batch, so set CUDA_VISIBLE_DEVICES.
# Use:
#     arguments = transformers.TrainingArguments(output_dir=..., max_steps=STEPS, **ARGUMENTS)
#     transformers.Trainer(prepare(model), arguments, ...)
from pathlib import Path

import sweep

STEPS = 1000
ARGUMENTS = {
    'per_device_train_batch_size': 32,
    'gradient_accumulation_steps': 16,
    'bf16': True,
    'fp16': False,
    'tf32': True,
    'use_cpu': False,
    'max_grad_norm': 1.0,
    'lr_scheduler_type': 'constant_with_warmup',
    'warmup_steps': 0,
    'gradient_checkpointing': False,
    'dataloader_num_workers': 0,
    'seed': 0,
    'optim': 'adamw_torch_fused',
    'learning_rate': 0.0003,
    'weight_decay': 0.1,
    'adam_beta1': 0.9,
    'adam_beta2': 0.95,
}


def prepare(model):
    """Set what no argument can. Without it, the model is slower and may not fit."""
    # compile=blocks fused_loss=true
    sweep.apply(Path(__file__).with_name("settings.yaml"), model)
    return model
