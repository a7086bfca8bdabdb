# A copy of the model on each device; gradients are averaged once a step.
kind: ddp
world_size: 2
find_unused_parameters: false   # true if a step leaves some parameters without gradients
