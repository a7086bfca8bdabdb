# fp32 tensors, with matrix products in TF32.
defaults: [auto, _self_]

compute: fp32
tf32: true
