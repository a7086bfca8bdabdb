# An image classifier from timm.
kind: timm
name: null          # such as resnet50
args: {}            # arguments of timm.create_model
image_size: null    # null: the model's own
pretrained: false
parameters: null
