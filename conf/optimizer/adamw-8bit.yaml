# AdamW with its two moments in 8 bits. Needs the `torchao` extra.
_target_: torchao.optim.AdamW8bit
lr: 3e-4
weight_decay: 0.1
betas: [0.9, 0.95]
