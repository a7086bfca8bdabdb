"""TRL's trainers on a peft model over 4-bit weights: with_trl.py MODEL_FOLDER sft|dpo"""

import sys

import datasets
import peft
import transformers
import trl

folder, objective = sys.argv[1:]
packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=packing)
answers = {"chosen": "bb", "rejected": "ccc"} if objective == "dpo" else {"completion": "bb"}
kinds = (trl.DPOTrainer, trl.DPOConfig) if objective == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
arguments = kinds[1](
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True, bf16=False
)
kinds[0](
    model,
    args=arguments,
    train_dataset=datasets.Dataset.from_list([{"prompt": "qqqq", **answers}] * 400),
    peft_config=peft.LoraConfig(r=4, target_modules="all-linear"),
).train()
