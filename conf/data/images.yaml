# A folder for each class, read with the model's usual training transforms.
defaults: [_shared/batching, _self_]

kind: images
path: null          # the folder of the classes, or one that has them under train/
eval_path: null     # held-out images in the same form, maybe under val/
