# Each repeated layer, recomputing norms and activation functions in place of keeping their outputs.
defaults: [blocks, _self_]

memory_budget: 0.85
