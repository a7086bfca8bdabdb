# The whole model in one graph.
defaults: ["false", _self_]

scope: model
mode: default
