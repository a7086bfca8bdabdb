# fp16 autocast over fp32 weights, with loss scaling.
defaults: [auto, _self_]

compute: fp16
