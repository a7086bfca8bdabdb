# JSONL, JSON, Parquet, CSV or text, maybe gzipped; a glob or a folder of these; or a saved data set.
defaults: [_shared/batching, _self_]

kind: file
path: null
eval_path: null     # held-out examples in the same form
field: null         # the column of ids, text or messages; null: the first that is known
label_field: null   # the column of target tokens, target text or classes; null: labels or label
tokenizer: null     # a Hub name, a folder, a tokenizer.json or `bytes`; null: the model's own
train_on: null      # responses or all; null: responses, where examples have them
