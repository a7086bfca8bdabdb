"""Mask tokens, keys and passwords in whatever goes into a run folder.

A value is a secret because of its name, as after `--hf_token`, or of its form, as in a URL.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

MASK = "MASKED_SECRET"  # it needs no quotes in a shell, a URL, YAML or an override
# These are matched against a name's words, in lower case and joined by `_`.
_PASSWORD = re.compile(
    r"(.*_)?(\w*(password|passwd|passphrase|secret)s?(_\w+)?|pwd?|pass)|(.*_)?(wandb|comet)_?api"
)
_NO_PASSWORD = re.compile(
    r".*_(file|path|dir|env|name|id|arn|length|len|size)"
    r"|(.*_)?(forward|backward|single|multi|one|two|first|second|last|low|high|band|per|num)_pass"
)
# `token` and `key` also have other meanings, as in `eos_token` and `text_key`. They name a secret
# after the name of a login, or if the value looks random.
_LOGINS = "api|access|auth|secret|private|session|security|bearer|account|license|bot"
_SERVICES = "hf|hub|huggingface|github|wandb|openai|read|write"
_OF_A_LOGIN = re.compile(rf"(.*_)?({_LOGINS}|{_SERVICES})_?(token|keys?)")
_MAYBE = re.compile(r".*(token|keys?|auth|authorization|credentials?|pat|dsn|signature|sig)")
_NO_VALUES = {"", "true", "false", "none", "null", "0", "1", "yes", "no"}
_LOOKS_RANDOM = re.compile(
    r"(?![./~])(?!.*\.[a-z]{2,7}$)"  # no path
    r"(.*[^A-Za-z0-9])?(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}|[0-9a-f]{8}(-[0-9a-f]{4}){3}-"
)
_SMALL_NUMBER = re.compile(r"\d{1,3}(\.\d*)?")  # as in `--pw 2.5`, for a positive weight
_NUMBER = re.compile(r"[-+\d.e]+\w{0,2}")
_SHORTEST_ANYWHERE = 6  # a shorter secret is masked only beside its name

_NAME = r"[A-Za-z_][\w.-]{0,80}"
_VALUE = r"""(?P<value>(?<=')[^'\n]{1,4096}|(?<=")[^"\n]{1,4096}|[^\s'"&,;)}]{1,4096})"""
_NAMED = re.compile(
    rf"""(?<![\w.-])(?=(?:--?(?P<flag>{_NAME})\ +(?!-)|-*(?P<name>{_NAME})(?:=|:\ |['"]:)\ *)"""
    rf"""(?:(?:Bearer|Basic)\ )?['"]?{_VALUE})"""
)
_BY_FORM = re.compile(
    r"://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|https?://(?P<user>[\w-]{20,})@"
    r"|/bot(?P<bot>\d+:[\w-]{20,})"
    r"|\bBearer (?P<bearer>[\w+/=.-]{8,})"
    r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<hook>[\w/-]+)"
    r"|\b(?P<known>(?:hf|gh[opsu])_[A-Za-z0-9]{30,}|(?:sk-|AIza|github_pat_|wandb_v1_|xox[bp]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})"
)


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str | int) or str(value).lower() in _NO_VALUES:
        return False
    if not re.fullmatch(f"[-+]*{_NAME}", name):  # a path, for one, names no secret
        return False
    text = str(value)
    if re.fullmatch(r"\{[\w.-]+\}?|\$\{.*|\$[A-Z_]+", text):  # a placeholder, or a variable
        return False
    words = "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name)).lower()
    if _PASSWORD.fullmatch(words) and not _NO_PASSWORD.fullmatch(words):
        is_the_shells_folder = words == "pwd" and text.startswith("/")
        return not (is_the_shells_folder or _SMALL_NUMBER.fullmatch(text))
    if words == "token":
        return len(text) >= _SHORTEST_ANYWHERE and not _NUMBER.fullmatch(text)
    if words.endswith("auth") and ":" in text:  # a user and a password
        return True
    return bool(
        _OF_A_LOGIN.fullmatch(words) or (_MAYBE.fullmatch(words) and _LOOKS_RANDOM.match(text))
    )


def masked(data: Any) -> Any:
    """A copy of nested dicts and lists. A list of texts may be the words of a command."""
    if isinstance(data, dict):
        return {k: MASK if is_secret(str(k), v) else masked(v) for k, v in data.items()}
    if isinstance(data, list | tuple):
        words = zip(data, _secret_parts(data), strict=True)
        return type(data)(str(w).removesuffix(s) + MASK if s else masked(w) for w, s in words)
    return masked_text(data) if isinstance(data, str) else data


def masked_text(text: str, known: Collection[str] = ()) -> str:
    """`known` are secrets that may stand anywhere in it."""
    for secret in sorted(known, key=len, reverse=True):
        text = text.replace(secret, MASK)
    parts, done = [], 0
    for start, end in sorted(_spans(text)):
        if start >= done:
            parts += [text[done:start], MASK]
        done = max(done, end)
    return "".join([*parts, text[done:]])


def secrets_in(config: Any) -> set[str]:
    """Those of a config and of the environment, which a script may well print."""
    found = set(_secrets([config, dict(os.environ)]))
    return {each for each in found if len(each) >= _SHORTEST_ANYWHERE and each != MASK}


def _secrets(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        for name, value in data.items():
            yield from [str(value)] if is_secret(str(name), value) else _secrets(value)
    elif isinstance(data, list | tuple):
        for word, secret in zip(data, _secret_parts(data), strict=True):
            yield from [secret] if secret else _secrets(word)
    elif isinstance(data, str):
        yield from (data[start:end] for start, end in _spans(data))


def _secret_parts(words: list[Any] | tuple[Any, ...]) -> Iterator[str]:
    """For each word, the end of it that is a secret. That may hold spaces and any sign."""
    for before, word in zip(["", *words], words, strict=False):
        name, value = "", word
        if isinstance(word, str) and isinstance(before, str):
            if re.fullmatch(f"--?{_NAME}", before) and not word.startswith("--"):
                name = before
            elif match := re.fullmatch(f"([-+]*{_NAME})=(.*)", word, re.DOTALL):
                name, value = match.groups()
        yield value if name and is_secret(name, value) else ""


def _spans(text: str) -> Iterator[tuple[int, int]]:
    for match in _NAMED.finditer(text):
        if is_secret(match["flag"] or match["name"], match["value"]):
            yield match.span("value")
    for match in _BY_FORM.finditer(text):
        yield match.span(match.lastindex or 0)
