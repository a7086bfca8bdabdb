# AdamW as torch runs it by default.
defaults: [adamw, _self_]

fused: null
