# Every key but _target_ is an argument of the optimizer. Norms and biases get no weight decay.
_target_: torch.optim.AdamW
lr: 3e-4
weight_decay: 0.1
betas: [0.9, 0.95]
fused: true
