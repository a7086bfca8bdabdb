# The shape of Llama 3.2 1B.
defaults: [hf, _self_]

config:
  model_type: llama
  num_hidden_layers: 16
  hidden_size: 2048
  intermediate_size: 8192
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
  tie_word_embeddings: true
seq_len: 2048
parameters: 1235814400
