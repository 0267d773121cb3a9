"""Renders an HTML page that has no script and no outside file, and in which all text is escaped."""

import functools
from typing import Any

import jinja2

from llmtune.core.config.yaml_files import TEMPLATES
from llmtune.core.redaction import redact
from llmtune.core.text import printable

_MOST_CHARACTERS = 20_000


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


@functools.cache  # it keeps the compiled templates
def _environment() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        finalize=lambda value: _shown(value) if type(value) is str else value,
    )


def _shown(text: str) -> str:
    start, rest = printable(redact(text))[:_MOST_CHARACTERS], len(text) - _MOST_CHARACTERS
    return f"{start} [and {rest:,} more characters]" if rest > 0 else start
