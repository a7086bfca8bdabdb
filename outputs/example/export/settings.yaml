model:
  preset: llama-50m
  kind: hf
  name: null
  config:
    model_type: llama
    num_hidden_layers: 12
    hidden_size: 512
    intermediate_size: 1408
    num_attention_heads: 8
    num_key_value_heads: 4
    vocab_size: 32000
    max_position_embeddings: 2048
    tie_word_embeddings: true
  task: auto
  pretrained: false
  trust_remote_code: false
  imports: []
  lora: {}
  seq_len: 1024
  parameters: 51786240
  quantize: null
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
  preset: auto
  compute: auto
  weights: fp32
  tf32: auto
  fp8_width: null
compile:
  preset: 'true'
  scope: model
  mode: default
  memory_budget: null
  options: {}
data:
  preset: synthetic
  batching: pad
  pad_multiple: 8
  max_items: 1024
  workers: 0
  pin_memory: true
  kind: synthetic
  min_len: null
  prefetch: 2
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
batch_size: 64
accumulation: 2
global_batch_size: 128
token_budget: null
seq_len: null
seed: 0
device: auto
devices: null
memory_cap: 40GiB
memory_margin: 2%
grad_clip: 1.0
activation_checkpointing: false
fused_loss: false
attention: auto
allocator: default
repeats: null
profile: false
timeout: 900
time_budget: null
peak_tflops: null
out: null
measure:
  warmup_steps: null
  steps: null
  blocks: 3
  seconds: 1.0
  block_seconds: 0.2
  settle_seconds: 3.0
tune:
  start: {}
  max_batch_size: 4096
  max_accumulation: 32
  max_trials: 60
  finalists: 3
  repeats: 3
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
channels_last: false
cudnn_benchmark: false
cuda_graph: false
