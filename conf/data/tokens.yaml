# A flat .bin or .npy file of token ids, memory-mapped and cut into rows of seq_len.
defaults: [_shared/batching, _self_]

kind: tokens
path: null
eval_path: null
dtype: null         # of a .bin file without a header; null: the widest type that gives valid ids
