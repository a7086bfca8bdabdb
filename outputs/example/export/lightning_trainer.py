# Not carried over:
#   optimizer.fused (in mixed precision, Lightning clips only unfused optimizers)
#   compile=true
#   TF32 (call torch.set_float32_matmul_precision('high'))
#   the optimizer and its schedule (build them in configure_optimizers)
# The promised throughput and memory do not hold without them.
# Global batch: 128 = 64 samples x 2 accumulated x 1 device.
# Use: lightning.Trainer(**ARGUMENTS), with a DataLoader of BATCH_SIZE
BATCH_SIZE = 64
ARGUMENTS = {
    'accelerator': 'cuda',
    'devices': 1,
    'strategy': 'auto',
    'precision': 'bf16-mixed',
    'accumulate_grad_batches': 2,
    'gradient_clip_val': 1.0,
}
