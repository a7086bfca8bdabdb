# One JSON object on each line; the file may be gzipped.
defaults: [_shared/batching, _self_]

kind: jsonl
path: null
eval_path: null     # held-out examples in the same format
field: null         # null: input_ids, else text
label_field: null   # target tokens or text, or a class number
tokenizer: null     # a Hub name, a folder, a tokenizer.json or `bytes`; null: the model's own
