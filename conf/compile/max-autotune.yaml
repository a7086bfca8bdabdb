# The whole model, with tuned matrix products and CUDA graphs. Compiling takes minutes.
defaults: ["false", _self_]

scope: model
mode: max-autotune
