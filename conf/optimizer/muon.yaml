# Muon for the hidden matrices. Embeddings, the head, norms and biases get fused AdamW.
_target_: sweep.speed.muon.MuonWithAdamW
lr: 3e-4
weight_decay: 0.1
momentum: 0.95
betas: [0.9, 0.95]
