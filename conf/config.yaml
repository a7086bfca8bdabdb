defaults:
  - model: tiny
  - optimizer: adamw
  - precision: auto
  - compile: "false"
  - data: synthetic
  - scheduler: constant
  - parallel: none
  - _self_

batch_size: 8             # samples in one micro-batch on one device
accumulation: null        # micro-batches in one optimizer step; follows global_batch_size, or 1
global_batch_size: null   # samples in one optimizer step over all devices
token_budget: null        # in place of batch_size: fill each micro-batch up to this many tokens
seq_len: null             # null: the model's own default
seed: 0
device: auto              # auto, cpu, cuda or cuda:N
devices: null             # GPUs that run trials side by side: all, or a list such as [0,1]
memory_cap: null          # 16GiB, 16GB, 500MiB or 80%; null: the free memory less memory_margin
memory_margin: 2%         # of the device's memory
grad_clip: 1.0            # largest gradient norm; null turns clipping off

activation_checkpointing: false   # true, or a share of the layers such as 0.5
fused_loss: false
attention: auto           # auto, cudnn, flash, efficient or math
allocator: default        # default or expandable
channels_last: false      # keep data with its channels innermost, for convolutions
cudnn_benchmark: false    # let cuDNN time its convolution kernels, and keep the fastest
padding: script           # script leaves batches as they come; sorted or none takes the padding out
cuda_graph: false         # record the step once, with its update, and replay it

repeats: null             # fresh processes for each configuration; null: 1, or tune.repeats
profile: false            # add a kernel table and a trace
timeout: 900              # seconds that one trial may take
time_budget: null         # seconds that `tune` may take
peak_tflops: null         # dense peak for MFU; null: look the card up
out: null                 # the run folder; null: a new one under outputs/

measure:
  warmup_steps: null      # steps between the first step and timing; null: until the rate settles
  steps: null             # timed steps; null: as many as `blocks` and `seconds` need
  blocks: 3               # fewest timed blocks
  seconds: 1.0            # least timed time
  block_seconds: 0.2      # least time in one block
  settle_seconds: 3.0     # longest wait for the rate to settle

tune:
  start: {}               # where you would start, as in tune.start.batch_size=64
  max_batch_size: 4096
  max_accumulation: 32    # bounds the search when global_batch_size is not given
  max_trials: 60          # most screening trials, the baseline included
  finalists: 3            # most settings to confirm
  repeats: 3              # fresh processes that confirm each finalist; if not given, they share these
  sampler: model          # what chooses the screening trials: model, tpe, random or grid
  storage: null           # an Optuna storage URL; null: optuna.journal in the run folder
  explain: false          # also measure what each of the winner's changes gave
  proof_steps: null       # over which the winner is compared; null: 4 to 20, as fit in 2 s
  offers: true            # also measure an fp32 script in TF32 and bf16, and only report that

train:
  steps: 1000             # also the length of the learning-rate schedule
  tokens: null            # stop at this many tokens, in place of `steps`
  epochs: null            # passes over the data, in place of `steps`
  eval_every: 100         # steps; null turns evaluation off
  eval_examples: 256      # most held-out examples in one evaluation
  checkpoint_every: 500   # steps; one is also written at the end and on SIGTERM
  keep_checkpoints: 2
  grace_seconds: 60       # time to write a checkpoint after SIGTERM or Ctrl-C
  tensorboard: false
  histogram_every: 500    # steps between TensorBoard's parameter histograms
  save_pretrained: false  # write a Hugging Face model to pretrained/ at the end

report:
  target_tokens: [1e9, 5e9, 1e10]   # counted in samples where tokens have no meaning
  price_per_hour: null              # for one device
