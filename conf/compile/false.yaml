# Eager. Setting a scope or a mode turns compilation on.
scope: null     # model, or blocks: each repeated layer
mode: null      # torch.compile's mode
memory_budget: null   # keep at most this share of the activations that the compiler would keep
options: {}     # Inductor options, as in compile.options.coordinate_descent_tuning=true
