"""Put a chat through the tokenizer's template, and find the tokens of its responses."""

import re
from collections.abc import Sequence
from typing import Any

import jinja2
import numpy as np

from sweep.base.errors import BadInput
from sweep.loop.data.tokenizer import Tokenizer

Message = dict[str, Any]
Marked = tuple[np.ndarray, np.ndarray]  # the ids, and whether each belongs to a response
_KEYS = {"from": "role", "value": "content"}  # ShareGPT's names, and ours
_ROLES = {"human": "user", **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant")}
_MARKS_RESPONSES = re.compile(r"\{%-?\s*generation\s*-?%\}")
_STAND_IN = "\ue000"  # a character for private use, which no template writes


def messages_in(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise BadInput(f"{column} must be a list of messages, each with a role and its content.")
    return [_message(each, column) for each in value]


def _message(given: Message, column: str) -> Message:
    # Parquet gives every message every key, with null where it had none.
    named = {key.lower(): value for key, value in given.items() if value is not None}
    message = {_KEYS.get(key, key): value for key, value in named.items()}
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text") for part in content]
        content = None if None in texts else "".join(map(str, texts))
    if "role" not in message or not isinstance(content, str):
        raise BadInput(f"Each message in {column} needs a role, and text as its content.")
    role = str(message["role"]).strip().lower()
    return message | {"role": _ROLES.get(role, role), "content": content}


def _templated(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> Any:
    if not tokenizer.chat_template:
        raise BadInput(
            f"This is a chat, and the tokenizer ({tokenizer.name}) has no chat template. Set "
            "data.tokenizer to one that has, such as that of the model's instruct version."
        )
    try:
        return tokenizer.loaded.apply_chat_template(messages, **options)
    except (jinja2.TemplateError, TypeError, ValueError) as error:
        raise BadInput(f"The chat template refuses this chat: {error}") from None


def _ids(tokenizer: Tokenizer, messages: list[Message], **options: Any) -> np.ndarray:
    text = _templated(tokenizer, messages, tokenize=False, **options)
    return np.array(tokenizer.loaded(text, add_special_tokens=False, verbose=False)["input_ids"])


def after_prompt(ids: np.ndarray, prompt: np.ndarray) -> np.ndarray:
    """As in TRL, a token that spans the end of the prompt belongs to the response."""
    return np.arange(len(ids)) >= _shared(ids.tolist(), prompt.tolist())


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both have."""
    differences = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def pair(
    tokenizer: Tokenizer, prompt: list[Message], completion: list[Message], options: dict[str, Any]
) -> Marked:
    ids = _ids(tokenizer, prompt + completion, **options)
    return ids, after_prompt(ids, _ids(tokenizer, prompt, add_generation_prompt=True, **options))


def conversation(tokenizer: Tokenizer, messages: list[Message], options: dict[str, Any]) -> Marked:
    if not messages:
        return np.zeros(0, dtype=int), np.zeros(0, dtype=bool)
    if _MARKS_RESPONSES.search(tokenizer.chat_template):
        marked = _templated(
            tokenizer, messages, return_dict=True, return_assistant_tokens_mask=True, **options
        )
        return np.array(marked["input_ids"]), np.array(marked["assistant_masks"], dtype=bool)
    text = _templated(tokenizer, messages, tokenize=False, **options)
    encoded = tokenizer.loaded(
        text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
    )
    if "offset_mapping" not in encoded:
        raise BadInput("This tokenizer cannot find a chat's responses; use its tokenizer.json.")
    starts, ends = np.array(encoded["offset_mapping"]).T
    is_response = np.zeros(len(starts), dtype=bool)
    for turn, message in enumerate(messages):
        if message["role"] == "assistant":
            start, end = _span(tokenizer, messages, turn, text, options)
            is_response |= (ends > start) & (starts < end)
    return np.array(encoded["input_ids"]), is_response


def _span(
    tokenizer: Tokenizer, messages: list[Message], turn: int, text: str, options: dict[str, Any]
) -> tuple[int, int]:
    """Where in `text` one response stands, with the token that ends its turn."""

    def render(part: list[Message], **more: Any) -> str:
        return str(_templated(tokenizer, part, tokenize=False, **options, **more))

    prompt = render(messages[:turn], add_generation_prompt=True) if turn else None
    if prompt and text.startswith(prompt) and text.startswith(done := render(messages[: turn + 1])):
        return len(prompt), len(done)
    # Some templates write a turn otherwise once it is no longer the last. Then the response is
    # what changes when its message is replaced.
    stand_in = {"role": "assistant", "content": _STAND_IN}
    other = render([*messages[:turn], stand_in, *messages[turn + 1 :]])
    start = _shared(text, other)
    end = len(text) - _shared(text[start:][::-1], other[start:][::-1])
    if prompt and text.startswith(prompt):
        start = len(prompt)
    closing = tokenizer.special_token.match(text, end)
    return start, closing.end() if closing else end
