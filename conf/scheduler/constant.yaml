# The schedule spans train.steps. `start` and `floor` are shares of optimizer.lr.
kind: constant
warmup_steps: 0
start: 0.0
floor: 0.0          # the least rate during warm-up
