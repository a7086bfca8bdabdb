"""Fill the templates that turn a page into one offline HTML file and into Markdown."""

import base64
import functools
import re
from pathlib import Path

import jinja2
from markupsafe import Markup

from sweep.base.text import printable

from .blocks import Page

_MARKDOWN_SPECIALS = re.compile(
    r"""
    [\\`*\[\]|$~\#!]               # These marks have a meaning anywhere.
    | (?<![^\W_])_ | _(?![^\W_])   # An underscore has one at the edge of a word.
    | ^[-+=](?=[-+= ]|$)           # These can begin a list or underline a heading.
    """,
    re.VERBOSE,
)
# Markdown lets HTML through, links e-mail addresses, and ends a table's row at a line break.
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "&#64;", "\n": " "})
# Backslashes escape nothing inside HTML, and some renderers still look for these marks there.
_MARKS = {ord(mark): f"&#{ord(mark)};" for mark in "$`*[]|"}


def _prose(text: str) -> str:
    """Escape text so that Markdown shows it as it is."""
    return _MARKDOWN_SPECIALS.sub(r"\\\g<0>", printable(text)).translate(_ENTITIES)


def _inside_html(text: str) -> str:
    """Escape text for an HTML element within Markdown."""
    return printable(text).translate(_ENTITIES).translate(_MARKS)


def _fenced(text: str) -> str:
    """Make a block of code, with a fence that no backticks in the text can close."""
    fence = "```"
    while fence in text:
        fence += "`"
    return f"{fence}\n{printable(text).rstrip()}\n{fence}"


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=jinja2.select_autoescape(["html"]),
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters.update(
        base64=lambda data: Markup(base64.b64encode(data).decode()),
        kind=lambda part: type(part).__name__,
        prose=_prose,
        inside_html=_inside_html,
        fenced=_fenced,
    )
    return environment


def fill(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def to_html(page: Page) -> str:
    return fill("report.html", page=page)


def to_markdown(page: Page) -> str:
    return fill("report.md", page=page)
