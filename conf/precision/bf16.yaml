# bf16 autocast over fp32 weights.
defaults: [auto, _self_]

compute: bf16
