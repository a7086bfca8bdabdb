# What the study changes
optimizer:
  fused: true
batch_size: 64
accumulation: 1

# What it measured with these settings
promise:
  changes: batch_size 8 → 64, accumulation 8 → 1, optimizer.fused off → on
  samples_per_second: 52137.23244191407
  tokens_per_second: null
  peak_memory_gib: 0.016554541885852814
  device_name: AMD EPYC
  version: 7dfd7e5511543fa9

# The rest is as it was
model: script
data: script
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
cuda_graph: script
padding: script
precision: script
parallel: script
global_batch_size: 64
device: auto
memory_cap: 2GiB
memory_margin: 2%
repeats: null
profile: false
timeout: 900
time_budget: null
out: null
measure:
  warmup_steps: null
  steps: null
  blocks: 3
  seconds: 2.0
  block_seconds: 0.2
  settle_seconds: 3.0
tune:
  start:
    batch_size: 8
  max_batch_size: 4096
  max_accumulation: 32
  max_trials: 60
  finalists: 3
  repeats: 3
  sampler: model
  storage: null
  explain: false
  proof_steps: null
  offers: true
report:
  target_tokens:
  - 1000000000.0
  - 5000000000.0
  - 10000000000.0
  price_per_hour: null
script:
  command:
  - python
  - examples/train.py
  - --batch-size
  - '{batch_size}'
  - --accumulation
  - '{accumulation}'
  samples_per_batch: null
  values: {}
  checked:
    files:
      examples/train.py: fe491aab0a5e6287
      .venv/lib/python3.11/site-packages/torch-2.13.0+cpu.dist-info/METADATA: b3c7f4b3f77d06f8
    model: 5ea5723d1a8db998
    own_global_batch: null
    has_indexed_data: true
    start_batch:
      batch_size: 8
      accumulation: 8
      global_batch_size: 64
    token_limit: null
    own:
    - data.workers
    - data.pin_memory
    - data.persistent_workers
    probe:
      proof_steps: 20
      probe_steps: 24
