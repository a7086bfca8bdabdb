model:
  preset: tiny
  kind: gpt
  layers: 1
  width: 16
  heads: 2
  vocab_size: 64
  context: 512
  seq_len: 128
  parameters: null
optimizer:
  preset: adamw
  _target_: torch.optim.AdamW
  lr: 0.0003
  weight_decay: 0.1
  betas:
  - 0.9
  - 0.95
  fused: true
precision:
  preset: fp32
  compute: fp32
  weights: fp32
  tf32: false
  fp8_width: null
compile:
  preset: 'false'
  scope: null
  mode: null
  memory_budget: null
  options: {}
data:
  preset: synthetic
  batching: pad
  pad_multiple: 8
  max_items: 1024
  workers: 0
  pin_memory: true
  prefetch: 2
  kind: synthetic
  min_len: null
scheduler:
  preset: constant
  kind: constant
  warmup_steps: 0
  start: 0.0
  floor: 0.0
parallel:
  preset: none
  kind: none
  world_size: 1
batch_size: 8
accumulation: 1
global_batch_size: 8
token_budget: null
seq_len: 16
seed: 0
device: cpu
devices: null
memory_cap: null
memory_margin: 2%
grad_clip: 1.0
activation_checkpointing: false
fused_loss: false
attention: auto
allocator: default
channels_last: false
cudnn_benchmark: false
cuda_graph: false
repeats: null
profile: false
timeout: 900
time_budget: null
peak_tflops: null
out: null
measure:
  warmup_steps: 1
  steps: null
  blocks: 3
  seconds: 0
  block_seconds: 0.01
  settle_seconds: 3.0
tune:
  start: {}
  max_batch_size: 4096
  max_accumulation: 32
  max_trials: 3
  finalists: 1
  repeats: 2
  sampler: model
  storage: null
  explain: false
train:
  steps: 1000
  tokens: null
  epochs: null
  eval_every: 100
  eval_examples: 256
  checkpoint_every: 500
  keep_checkpoints: 2
  grace_seconds: 60
  tensorboard: false
  histogram_every: 500
  save_pretrained: false
report:
  target_tokens:
  - 1000000000.0
  - 5000000000.0
  - 10000000000.0
  price_per_hour: null
