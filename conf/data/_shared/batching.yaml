# @package data
# What the other options share.
batching: pad       # pad, or pack: several documents in each row of seq_len tokens
pad_multiple: 8     # padded lengths are rounded up to this, which bounds the number of shapes
max_items: 1024     # most examples in a micro-batch under token_budget
workers: 0          # DataLoader processes
pin_memory: true    # on a GPU
prefetch: 2         # micro-batches that each worker prepares ahead
# A script can turn these two on or off. The built-in loop always has them.
persistent_workers: true   # keep a loader's workers between epochs
non_blocking: true         # do not wait for the GPU to copy a batch, or longer than a loss needs
