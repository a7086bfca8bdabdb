# GPT-2 small without dropout. The vocabulary is padded to a multiple of 64.
kind: gpt
layers: 12
width: 768
heads: 12
vocab_size: 50304
context: 1024
seq_len: 1024
parameters: 124475904
