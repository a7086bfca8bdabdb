# The whole model, replayed as CUDA graphs.
defaults: ["false", _self_]

scope: model
mode: reduce-overhead
