"""Fine-tune tiny models on padded batches in many ways: chats.py FOLDER [CASE ...]

The trained weights of each case are saved in FOLDER.
"""

import itertools
import sys

import accelerate
import datasets
import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers
import trl

folder, *chosen = sys.argv[1:]
STEPS = 30
COMMON = {"output_dir": folder, "max_steps": STEPS, "use_cpu": True, "bf16": False}
COMMON |= {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "optim": "sgd"}
COMMON |= {"learning_rate": 0.1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
SIZES = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 40}
SIZES |= {"num_attention_heads": 2, "pad_token_id": 0}

words = {"<pad>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, 40)}
splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>"
)
torch.manual_seed(0)
rows = [torch.randint(2, 40, (int(2 + 60 * each**3),)) for each in torch.rand(400)]
texts = ["".join(f"w{each} " for each in row.tolist()) for row in rows]


def decoder():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def collate(batch, side="right"):
    ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True, padding_side=side)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def trained(trainer):
    trainer.train()
    logged = [each.get("mean_token_accuracy", 0.0) for each in trainer.state.log_history]
    return trainer.model, logged


def with_trainer(model, collate, kind=transformers.Trainer):
    arguments = transformers.TrainingArguments(**COMMON, remove_unused_columns=False)
    return trained(kind(model, arguments, collate, rows))


def left():
    return with_trainer(decoder(), lambda batch: collate(batch, "left"))


class MeanOfExamples(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        labels = inputs.pop("labels")[:, 1:]
        losses = F.cross_entropy(model(**inputs).logits[:, :-1].mT, labels, reduction="none")
        return (losses.sum(1) / (labels > 0).sum(1)).mean()


def own_loss():
    return with_trainer(decoder(), collate, MeanOfExamples)


def classifier():
    calm = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **calm))
    return with_trainer(
        model, lambda b: collate(b) | {"labels": torch.stack([e[0] % 2 for e in b])}
    )


def sft(model=None, adapter=None):
    pairs = [{"prompt": a, "completion": b} for a, b in itertools.pairwise(texts)]
    arguments, data = trl.SFTConfig(**COMMON), datasets.Dataset.from_list(pairs)
    options = {"train_dataset": data, "processing_class": tokenizer, "peft_config": adapter}
    trainer = trl.SFTTrainer(model or decoder(), arguments, **options)
    for each in trainer.model.parameters():  # TRL makes a QLoRA adapter bf16
        each.data = each.data.float() if each.requires_grad else each.data
    return trained(trainer)


def lora(model=None):
    return sft(model, peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM"))


def qlora():
    decoder().save_pretrained(f"{folder}/base")
    packing = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return lora(
        transformers.LlamaForCausalLM.from_pretrained(f"{folder}/base", quantization_config=packing)
    )


def dpo():
    triples = zip(texts, texts[1:], texts[2:], strict=False)
    data = [{"prompt": a, "chosen": b, "rejected": c} for a, b, c in triples]
    options = {"train_dataset": datasets.Dataset.from_list(data), "processing_class": tokenizer}
    return trained(trl.DPOTrainer(decoder(), decoder(), trl.DPOConfig(**COMMON), **options))


def loop():
    accelerator, model = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), decoder()
    loader = torch.utils.data.DataLoader(rows[: 12 * STEPS], 6, collate_fn=collate)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        with accelerator.accumulate(wrapped):
            accelerator.backward(wrapped(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
    return model, []


for case in (left, own_loss, classifier, sft, lora, qlora, dpo, loop):
    if case.__name__ in chosen or not chosen:
        transformers.set_seed(0)
        model, logged = case()
        weights = {name: each for name, each in model.named_parameters() if each.requires_grad}
        if torch.distributed.is_initialized() and torch.distributed.get_rank():
            continue
        torch.save({"weights": weights, "logged": logged}, f"{folder}/{case.__name__}.pt")
