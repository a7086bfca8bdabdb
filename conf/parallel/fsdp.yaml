# FSDP2: weights, gradients and optimizer state are split over the devices.
kind: fsdp
world_size: 2
reshard: true       # free each layer's gathered weights between its forward and its backward pass
reduce_each: true   # reduce gradients in each micro-batch; false holds them whole until the last
