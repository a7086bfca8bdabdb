"""Mask tokens, keys and passwords in whatever goes into a run folder.

A value is a secret because of its name, as after `--hf_token`, or of its form, as in a URL.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any

MASK = "MASKED_SECRET"  # it needs no quotes in a shell, a URL, YAML or an override
_ALWAYS = {"password", "passwd", "passphrase", "secret", "apikey"}
# `token` and `key` also have other meanings, as in `eos_token` and `text_key`. They name a secret
# after one of the words below, or if the value looks random.
_SOMETIMES = {"token", "key", "auth", "authorization", "credential", "credentials", "pat", "dsn"}
_OF_A_LOGIN = {
    *("api", "access", "auth", "secret", "private", "session", "security", "bearer", "account"),
    *("hf", "hub", "huggingface", "github", "wandb", "openai", "write", "read", "bot", "license"),
}
_NO_VALUES = {"", "true", "false", "none", "null", "0", "1", "yes", "no"}
_LOOKS_RANDOM = re.compile(r"(?=.*\d)(?=.*[A-Za-z])(?![./~])[\w+/=.:-]{16,}")
_NUMBER = re.compile(r"[-+\d.e]+\w{0,2}")
_SHORTEST_ANYWHERE = 6  # a shorter secret is masked only beside its name

_NAME = r"[A-Za-z_][\w.-]*"
_VALUE = r"""(?P<value>(?<=')[^'\n]{1,4096}|(?<=")[^"\n]{1,4096}|[^\s'"&,;)}]{1,4096})"""
_NAMED = re.compile(
    rf"""(?<![\w.-])(?=(?:--?(?P<flag>{_NAME})\ +(?!-)|-*(?P<name>{_NAME})(?:=|:\ |['"]:)\ *)"""
    rf"""(?:(?:Bearer|Basic)\ )?['"]?{_VALUE})"""
)
_BY_FORM = re.compile(
    r"://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|://(?P<user>[\w-]{20,})@"
    r"|\bBearer (?P<bearer>[\w+/=.-]{8,})"
    r"|(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/(?P<hook>[\w/-]+)"
    r"|\b(?P<known>(?:hf|gh[opsu])_[A-Za-z0-9]{30,}|(?:sk-|github_pat_|wandb_v1_|xox[bp]-)[\w-]{20,}"
    r"|A[KS]IA[A-Z0-9]{16})"
)


def is_secret(name: str, value: object) -> bool:
    if not isinstance(value, str | int) or str(value).lower() in _NO_VALUES:
        return False
    if re.fullmatch(r"\{[\w.-]+\}?|\$\{?\w+\}?", str(value)):  # a placeholder, or a variable
        return False
    *_, before, last = ["", "", *map(str.lower, re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", name))]
    if last in ("pass", "pwd", "sig", "signature"):  # as in `forward_pass`, and the variable PWD
        return not str(value).startswith("/") and _is_a_password_word(before, last, str(value))
    if last in _ALWAYS:
        return True
    is_alone = last == "token" and not before and len(str(value)) >= _SHORTEST_ANYWHERE
    is_of_a_login = before in _OF_A_LOGIN or (is_alone and not _NUMBER.fullmatch(str(value)))
    return last in _SOMETIMES and (is_of_a_login or bool(_LOOKS_RANDOM.fullmatch(str(value))))


def _is_a_password_word(before: str, last: str, value: str) -> bool:
    is_named_so = last == "pwd" or (last == "pass" and before in ("", "db", "user", "proxy"))
    return is_named_so or bool(_LOOKS_RANDOM.match(value.replace("%", "")))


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
