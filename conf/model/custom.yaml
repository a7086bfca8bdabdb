# Your own workload: a function that returns a sweep.Workload.
kind: custom
factory: null       # FILE.py:NAME or package.module:NAME; or give `_target_`, with its arguments
args: {}            # its keyword arguments, as in model.args.width=256,512
parameters: null
