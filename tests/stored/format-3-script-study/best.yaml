script:
  command:
  - python
  - train.py
  - --batch-size
  - '{batch_size}'
  - --accumulation
  - '{accumulation}'
  samples_per_batch: null
  values: {}
  checked:
    files:
      train.py: f6e05dd3570e3e5b
    model: 5ea5723d1a8db998
    own_global_batch: null
    has_indexed_data: true
    start_batch:
      batch_size: 8
      accumulation: 8
      global_batch_size: 64
model: script
data:
  workers: 0
compile:
  preset: 'false'
  scope: null
  mode: null
  memory_budget: null
  options: {}
fused_loss: script
attention: script
activation_checkpointing: script
allocator: script
channels_last: script
cudnn_benchmark: script
optimizer:
  fused: false
precision: script
parallel: script
batch_size: 64
accumulation: 1
global_batch_size: 64
device: cpu
memory_cap: null
memory_margin: 2%
repeats: null
profile: false
timeout: 900
time_budget: null
out: null
measure:
  warmup_steps: 1
  steps: null
  blocks: 3
  seconds: 0
  block_seconds: 0.01
  settle_seconds: 3.0
tune:
  start:
    batch_size: 8
    accumulation: 8
  max_batch_size: 4096
  max_accumulation: 32
  max_trials: 2
  finalists: 1
  repeats: 1
  sampler: model
  storage: null
  explain: false
report:
  target_tokens:
  - 1000000000.0
  - 5000000000.0
  - 10000000000.0
  price_per_hour: null
