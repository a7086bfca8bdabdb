# Linear warm-up from `start`, then a half cosine down to `floor`.
kind: cosine
warmup_steps: 100
start: 0.0
floor: 0.1
