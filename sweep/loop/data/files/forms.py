"""Recognise an example by its columns, and say which of its tokens have a loss."""

import array
import ast
import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from sweep.base.errors import BadInput
from sweep.loop.data.collate import IGNORED
from sweep.loop.data.files import chats
from sweep.loop.data.tokenizer import Tokenizer

# The columns of an example's input and of its response. The first form that a row has counts.
_FORMS = (
    ("input_ids",),
    ("text",),
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
)
_LABELS = ("labels", "label")
_LOSS_MASKS = ("completion_mask", "assistant_masks")  # TRL's, beside input_ids
_LISTED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)
_QUOTED_KEYS, _QUOTED_CHARACTERS = 10, 40  # a message quotes at most this much of a bad row
_NAME_A_PAIR = "For prompts and responses, name both, with data.field and data.label_field."
Values = dict[str, Any]


class Draft(NamedTuple):
    """An example whose text is still to be tokenized."""

    inputs: np.ndarray | str
    labels: np.ndarray | str | None = None
    prompt: str | None = None  # the start of `inputs`, which has no loss
    class_name: str | None = None
    was_chat: bool = False


@dataclass(frozen=True, kw_only=True)
class Reading:
    """How rows become examples. The fields are those of the `data` group."""

    task: str
    tokenizer: Tokenizer
    field: str | None = None
    label_field: str | None = None
    train_on: str | None = None

    @property
    def known_columns(self) -> set[str]:
        if self.field:
            return {self.field.lower()}
        return {form[0] for form in _FORMS}

    def draft(self, row: Values) -> Draft:
        """Raises BadInput, to which the caller adds the row's place."""
        row = _in_lower_case(row)
        source, target = self._columns(row)
        if _holds_ids(row, source):
            return self._from_ids(row, source, target)
        if self.task != "causal-lm":
            return self._with_target(_prompt(row, source), row, target)
        if source in ("messages", "conversations") or _is_chat(row[source]):
            return self._from_chat(row, source, target)
        return self._from_text(row, source, target)

    def passed_over(self, row: Values) -> str | None:
        """Advice, if a row's responses are there but its plain text is read."""
        row = _in_lower_case(row)
        others = [form for form in _FORMS[2:] if _has(row, form)]
        is_open = not (self.field or self.train_on)
        if is_open and self.task == "causal-lm" and others and self._columns(row)[0] == "text":
            return (
                f"The column text is read, and not {' with '.join(others[0])}. To read those and "
                "train on the responses, add data.train_on=responses; else data.train_on=all."
            )
        return None

    def _columns(self, row: Values) -> tuple[str, str | None]:
        field, label_field = (_as_in(row, name) for name in (self.field, self.label_field))
        forms: list[tuple[str, ...]] = [(field,)] if field else list(_FORMS)
        if not self.field and (self.train_on == "responses" or self.task == "seq2seq-lm"):
            forms.sort(key=lambda form: form == ("text",) and not self.label_field)
        form = next((form for form in forms if _has(row, form)), None)
        if form is None:
            raise BadInput(self._without_form(row))
        if label_field:
            if not _has(row, (label_field,)):
                raise BadInput(_missing(row, label_field, "data.label_field"))
            return form[0], label_field
        # Beside text, a column of labels is for classifying, and no language model's business.
        has_labels = self.task not in ("causal-lm", "masked-lm") or _holds_ids(row, form[0])
        named = [name for name in _LABELS if has_labels and _has(row, (name,))]
        if self.task != "sequence-classification":
            named = [name for name in named if not isinstance(row[name], int | float)]
            named = [*form[1:], *named]
        return form[0], next(iter(named), None)

    def _without_form(self, row: Values) -> str:
        if self.field:
            return _missing(row, self.field, "data.field")
        if self.task == "token-classification":
            return "token classification needs input_ids and labels, so tokenize the words first."
        for source, *target in _FORMS:
            if source in row and row[source] is None:
                return f"{source} is null."
            if source in row and target:
                return f"there is {source}, but no {target[0]}. {_NAME_A_PAIR}"
        known = ", ".join(" with ".join(form) for form in _FORMS)
        return f"{_missing(row, f'known column ({known})', 'data.field')} {_NAME_A_PAIR}"

    def _with_target(self, inputs: np.ndarray | str, row: Values, target: str | None) -> Draft:
        """For the tasks whose labels do not line up with their inputs."""
        if target is None:
            return Draft(inputs)
        if self.task == "sequence-classification":
            return Draft(inputs, class_name=_class_name(row[target], target))
        if self.task == "token-classification":
            raise BadInput(f"{target} needs a label for each token, so give input_ids beside it.")
        if self.task != "seq2seq-lm":
            return Draft(inputs)
        if isinstance(row[target], str) and (isinstance(inputs, str) or row[target][:1] != "["):
            return Draft(inputs, row[target])
        labels = _ids(row, target, are_labels=True)
        # What follows its last label is padding.
        labels = labels[: np.flatnonzero(labels != IGNORED).max(initial=-1) + 1]
        return Draft(inputs, labels)

    def _from_ids(self, row: Values, source: str, target: str | None) -> Draft:
        ids = _ids(row, source)
        masks = ("attention_mask", *_LOSS_MASKS)
        flags = {name: _one_each(row, name, ids) != 0 for name in masks if _has(row, (name,))}
        real = flags.pop("attention_mask", slice(None))
        if self.task not in ("causal-lm", "masked-lm", "token-classification"):
            return self._with_target(ids[real], row, target)
        if self.train_on == "all" or not (target or flags):
            return self._without_responses(ids[real])
        labels = _one_each(row, target, ids) if target else ids
        for flag in flags.values():
            labels = np.where(flag, labels, IGNORED)
        if self.task == "masked-lm" and (labels[real] != IGNORED).all():  # nothing is hidden yet
            return Draft(ids[real])
        return Draft(ids[real], labels[real])

    def _without_responses(self, inputs: np.ndarray | str) -> Draft:
        if self.train_on == "responses":
            raise BadInput("data.train_on=responses, but this example has none; leave it out.")
        return Draft(inputs)

    def _from_text(self, row: Values, source: str, target: str | None) -> Draft:
        text = _prompt(row, source)
        if target is None:
            return self._without_responses(self._ended(text) if text.strip() else text)
        response = _text(row, target)
        if source == "instruction" and self.tokenizer.chat_template:
            turns = {"system": row.get("system"), "user": text, "assistant": response}
            *asked, answer = [{"role": r, "content": c} for r, c in turns.items() if c is not None]
            return self._as_trained(*chats.pair(self.tokenizer, asked, [answer], {}))
        if source == "instruction":
            text += "\n\n"
        return Draft(self._ended(text + response), prompt=None if self.train_on == "all" else text)

    def _ended(self, text: str) -> str:
        end = self.tokenizer.end_of_text
        return text if text.endswith(end) else text + end

    def _from_chat(self, row: Values, source: str, target: str | None) -> Draft:
        options = dict(_decoded(row.get("chat_template_kwargs")) or {})
        options["tools"] = _decoded(row.get("tools")) or None
        messages = chats.messages_in(_decoded(row[source]), source)
        if target is None:
            return self._as_trained(*chats.conversation(self.tokenizer, messages, options))
        answer = [{"role": "assistant", "content": row[target]}]
        answers = chats.messages_in(
            _decoded(row[target]) if _is_chat(row[target]) else answer, target
        )
        return self._as_trained(*chats.pair(self.tokenizer, messages, answers, options))

    def _as_trained(self, ids: np.ndarray, is_response: np.ndarray) -> Draft:
        labels = None if self.train_on == "all" else np.where(is_response, ids, IGNORED)
        return Draft(ids, labels, was_chat=True)


def _in_lower_case(row: Values) -> Values:
    """The row's own spellings stay too, and come first."""
    return {str(key).strip().lower(): value for key, value in row.items()} | row


def _as_in(row: Values, name: str | None) -> str | None:
    return name.lower() if name and name not in row and name.lower() in row else name


def _has(row: Values, names: tuple[str, ...]) -> bool:
    return all(row.get(name) is not None for name in names)


def _missing(row: Values, name: str, key: str) -> str:
    names = [str(each) for each in row if row[each] is not None][:_QUOTED_KEYS]
    return f"there is no {name}; set {key} to one of {', '.join(names) or 'its keys'}."


def _holds_ids(row: Values, name: str) -> bool:
    return name == "input_ids" or (isinstance(row[name], list) and not _is_chat(row[name]))


def _is_chat(value: Any) -> bool:
    if isinstance(value, str):
        return bool(_LISTED_MESSAGES.match(value))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _decoded(value: Any) -> Any:
    """A CSV's cell holds a list as JSON or, from pandas, as Python writes it."""
    if not isinstance(value, str):
        return value
    for decode in (json.loads, ast.literal_eval):
        try:
            return decode(value.strip() or "null")
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return value


def _quoted(value: Any) -> str:
    return json.dumps(value, default=str)[:_QUOTED_CHARACTERS]


def _text(row: Values, name: str) -> str:
    if not isinstance(row[name], str):
        raise BadInput(f"{name} must be text here, not {_quoted(row[name])}.")
    return str(row[name])


def _prompt(row: Values, source: str) -> str:
    if source == "instruction" and row.get("input"):
        return f"{_text(row, source)}\n\n{_text(row, 'input')}"
    return _text(row, source)


def _ids(row: Values, name: str, are_labels: bool = False) -> np.ndarray:
    value = _decoded(row[name])
    kinds = {int, bool} if "mask" in name else {int}
    if isinstance(value, list) and set(map(type, value)) <= kinds:
        try:
            ids = np.frombuffer(array.array("i", value), dtype=np.int32)
        except OverflowError:
            raise BadInput(f"{name} holds an id that is too large.") from None
        negative = ids < 0
        if are_labels:
            negative &= ids != IGNORED
        if not negative.any():
            return ids
    raise BadInput(f"{name} must be a list of whole numbers from 0 up, not {_quoted(row[name])}.")


def _one_each(row: Values, name: str, ids: np.ndarray) -> np.ndarray:
    is_list = isinstance(_decoded(row[name]), list)
    if not is_list or len(values := _ids(row, name, are_labels=True)) != len(ids):
        raise BadInput(f"{name} must hold one label for each input id.")
    return values


def _class_name(value: Any, column: str) -> str | None:
    """A number is spelt in one way, whether it came as 1, 1.0 or "1". None: the cell is empty."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    name = str(value).strip()
    is_number = re.fullmatch(r"[-+]?\d+(\.\d*)?", name)
    if isinstance(value, list | dict) or (is_number and (float(name) % 1 or float(name) < 0)):
        raise BadInput(
            f"{column} must hold one class number from 0 up, or a class name, not {_quoted(value)}."
        )
    return str(int(float(name))) if is_number else name or None
