"""Two chats, and a small tokenizer with a chat template, made without a download."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

TURN = "<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n"
ASKS = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TEMPLATE = "{% for m in messages %}" + TURN + "{% endfor %}" + ASKS


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


CHATS = [
    {"messages": turns('Say "a, b"; please', "a, b\nnaïve ☃")},
    {"messages": turns("one", "blue", "two", "the answer")},
]


def save_tokenizer(folder, template=TEMPLATE, closes=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<|pad|>", "<|start|>", "<|end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        ["the user asks the assistant, and the answer is blue"] * 9, trainer
    )
    if closes:
        specials = [("<|start|>", 1), ("<|end|>", 2)]
        backend.post_processor = processors.TemplateProcessing(
            "<|start|> $A <|end|>", special_tokens=specials
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|pad|>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    return tokenizer
