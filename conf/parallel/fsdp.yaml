# FSDP2: weights, gradients and optimizer state are split over the devices.
kind: fsdp
world_size: 2
