# Eager. Setting a scope or a mode turns compilation on.
scope: null     # model, or blocks: each repeated layer
mode: null      # torch.compile's mode
options: {}     # Inductor options, as in compile.options.coordinate_descent_tuning=true
