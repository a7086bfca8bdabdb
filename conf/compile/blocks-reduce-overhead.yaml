# Each repeated layer, replayed as CUDA graphs.
defaults: ["false", _self_]

scope: blocks
mode: reduce-overhead
