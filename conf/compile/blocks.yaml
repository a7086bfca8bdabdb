# Each repeated layer. The layers share one graph, so this compiles several times sooner.
defaults: ["false", _self_]

scope: blocks
mode: default
