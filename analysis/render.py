"""A page as one offline HTML file, and as its Markdown twin."""

import base64
import functools
import re
from collections.abc import Iterator
from pathlib import Path

import jinja2
from markupsafe import Markup

from sweep.base.text import printable

from .blocks import Bullets, Code, Page, Part, Plot, Section, Table

_MARKDOWN_SPECIALS = re.compile(r"[\\`*\[\]|$~#!]|(?<![^\W_])_|_(?![^\W_])|^[-+=](?=[-+= ]|$)")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "&#64;", "\n": " "})
_MARKS = {ord(mark): f"&#{ord(mark)};" for mark in "$`*[]|"}


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda x: printable(x) if type(x) is str else x,
    )
    environment.filters["base64"] = lambda data: Markup(base64.b64encode(data).decode())
    environment.filters["kind"] = lambda part: type(part).__name__
    return environment.get_template("report.html")


def to_html(page: Page) -> str:
    return _template().render(page=page)


def _text(text: str) -> str:
    return _MARKDOWN_SPECIALS.sub(lambda match: f"\\{match[0]}", printable(text)).translate(
        _ENTITIES
    )


def _markdown(part: Part) -> Iterator[str]:
    """Paragraphs."""
    if isinstance(part, str):
        yield _text(part)
    elif isinstance(part, Bullets):
        yield "\n".join(f"- {_text(item)}" for item in part.items)
    elif isinstance(part, Plot):
        yield f"![{_text(part.title)}](plots/{part.name}.png)"
    elif isinstance(part, Code):
        fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", part.text))])
        yield f"{fence}\n{printable(part.text).rstrip()}\n{fence}"
    elif isinstance(part, Table):
        columns = range(len(part.header))
        rule = ["--:" if any(r[c].order is not None for r in part.rows) else "---" for c in columns]
        cells = ([_text(cell.text) for cell in row] for row in part.rows)
        lines = [[_text(name) for name in part.header], rule, *cells]
        yield "\n".join(f"| {' | '.join(line)} |" for line in lines)
    else:
        # Backslashes mean nothing inside HTML, and some renderers still look for marks there.
        title = printable(part.title).translate(_ENTITIES).translate(_MARKS)
        summary = f"<details><summary>{title}</summary>"
        yield summary if part.folded else f"## {_text(part.title)}"
        yield from (paragraph for inner in part.parts for paragraph in _markdown(inner))
        yield "</details>" * part.folded


def to_markdown(page: Page) -> str:
    headline = page.headline
    figures = [
        f"{name}: {value}" + f" ({note})" * bool(note) for name, value, note in headline.figures
    ]
    top: list[Part] = [Bullets(figures), *headline.sentences]
    top += [f"Warning: {warning}" for warning in headline.warnings]
    top += [Code(headline.command)] * bool(headline.command) + ([page.plot] if page.plot else [])
    title = f"{headline.title}: {headline.settings}".removesuffix(": ")
    parts: list[Part] = [page.subtitle, Section(title, top), *page.sections]
    paragraphs = [
        f"# stepsweep: {_text(page.name)}",
        *(p for part in parts for p in _markdown(part)),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"
