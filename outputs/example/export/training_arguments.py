# Every setting is carried over.
# Global batch: 128 = 64 samples x 2 accumulated x 1 device.
# Each visible GPU adds to the Trainer's batch, so set CUDA_VISIBLE_DEVICES.
# Use:
#     arguments = transformers.TrainingArguments(output_dir=..., max_steps=STEPS, **ARGUMENTS)
#     transformers.Trainer(prepare(model), arguments, ...)
STEPS = 1000
ARGUMENTS = {
    'per_device_train_batch_size': 64,
    'gradient_accumulation_steps': 2,
    'bf16': True,
    'fp16': False,
    'tf32': True,
    'use_cpu': False,
    'max_grad_norm': 1.0,
    'lr_scheduler_type': 'constant_with_warmup',
    'warmup_steps': 0,
    'gradient_checkpointing': False,
    'torch_compile': True,
    'torch_compile_mode': 'default',
    'dataloader_num_workers': 0,
    'seed': 0,
    'optim': 'adamw_torch_fused',
    'learning_rate': 0.0003,
    'weight_decay': 0.1,
    'adam_beta1': 0.9,
    'adam_beta2': 0.95,
}


def prepare(model):
    """The figures are for fp32 weights, and a checkpoint may load in another type."""
    return model.float()
