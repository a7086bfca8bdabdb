# Random tokens or images. With model=custom: the workload's own batches or dataset.
defaults: [_shared/batching, _self_]

kind: synthetic
min_len: null       # lengths vary evenly from this to seq_len; null: all are seq_len
