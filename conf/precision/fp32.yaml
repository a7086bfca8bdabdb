# Full precision everywhere.
defaults: [auto, _self_]

compute: fp32
tf32: false
