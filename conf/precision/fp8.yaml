# bf16, with the wide linear layers in float8. Needs the `torchao` extra; use it with compile.
defaults: [auto, _self_]

compute: bf16
fp8_width: 1024
