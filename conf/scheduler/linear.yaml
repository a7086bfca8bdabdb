# Linear warm-up from `start`, then a straight line down to `floor`.
kind: linear
warmup_steps: 100
start: 0.0
floor: 0.0
