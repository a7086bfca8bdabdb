# One process on one device.
kind: none
world_size: 1
