defaults: [hf, _self_]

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
seq_len: 1024
parameters: 51786240
