# Weights, gradients and optimizer state in bf16 too. This changes the maths.
defaults: [auto, _self_]

compute: bf16
weights: bf16
