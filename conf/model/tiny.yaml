# A GPT that is small enough to sweep on two CPU cores.
kind: gpt
layers: 2
width: 64
heads: 2
vocab_size: 512
context: 512
seq_len: 128        # used when the top-level seq_len is not given
parameters: null    # the expected parameter count; a mismatch is an error
