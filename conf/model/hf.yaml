# Any Hugging Face model. It is built from its config, so no weights are downloaded.
kind: hf
name: null                # a Hub name, a folder, a config.json or an adapter's folder
config: {}                # changes to its config, as in model.config.num_hidden_layers=4
task: auto                # or causal-lm, masked-lm, seq2seq-lm, sequence-classification,
                          # token-classification, image-classification, speech-recognition,
                          # audio-classification
pretrained: false         # load the weights too
trust_remote_code: false
imports: []               # packages that register other architectures
lora: {}                  # arguments of peft.LoraConfig, as in model.lora.r=8
quantize: null            # nf4: keep the frozen weights in 4 bits; needs model.lora
seq_len: 512              # or the model's context, if that is shorter
parameters: null
