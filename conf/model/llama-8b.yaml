# The shape of Llama 3.1 8B.
defaults: [hf, _self_]

config:
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 8192
  tie_word_embeddings: false
seq_len: 2048
parameters: 8030261248
