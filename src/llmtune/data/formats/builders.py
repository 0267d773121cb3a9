"""Builds a prompt or a completion from several columns: as a JSON object, or with the user's Jinja."""

import functools
import json
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmtune.core import limits
from llmtune.core.config.data_options import DataConfig
from llmtune.core.config.types import comma_list
from llmtune.data.formats.values import as_text_or_json
from llmtune.data.readers.records import Record, plain_name
from llmtune.errors import UsageError, first_line


class MissingColumn(UsageError):
    """A record has some of the columns that a field is built from, but not all."""


@dataclass(frozen=True)
class Builder(ABC):
    flag: str
    source: str  # the flag's value

    @property
    @abstractmethod
    def names(self) -> list[str]:
        """Lists the columns that it reads, as the user wrote them."""

    @abstractmethod
    def build(self, record: Record) -> str: ...

    def key(self, name: str) -> str:
        """Returns the form in which a name is compared with a column's."""
        return plain_name(name)

    def found_in(self, columns: list[str]) -> dict[str, str]:
        """Maps each of its names to the column of that name, if there is one."""
        found: dict[str, str] = {}
        for name in self.names:
            matches = [column for column in dict.fromkeys(columns) if self.key(column) == self.key(name)]
            if len(matches) > 1:
                raise UsageError(f"{name} in {self.flag} could be {matches[0]!r} or {matches[1]!r}.")
            if matches:
                found[name] = matches[0]
        return found


class JsonBuilder(Builder):
    """Stray spaces would split a class in two. An empty cell is null, as a table has no other null."""

    @property
    def names(self) -> list[str]:
        return comma_list(self.source)

    def build(self, record: Record) -> str:
        found = self.found_in(record.columns)
        if len(found) < len(self.names):
            raise MissingColumn(self.flag)
        values = {name: record.fields.get(column) for name, column in found.items()}
        return _as_json(
            {
                name: value.strip() or None if isinstance(value, str) else value
                for name, value in values.items()
            }
        )


class JinjaBuilder(Builder):
    @property
    def names(self) -> list[str]:
        return _compile(self.source, self.flag)[1]

    def key(self, name: str) -> str:
        return re.sub(r"[\W_]+", " ", name.lower()).strip()  # so that ticket_id finds "Ticket ID"

    def build(self, record: Record) -> str:
        found = self.found_in(record.columns)
        values = {name: record.fields.get(column, "") for name, column in found.items()}
        try:
            text = _compile(self.source, self.flag)[0].render(values)
        except Exception as error:  # a template is a program, and can fail in any way
            is_missing = isinstance(error, jinja2.UndefinedError) and len(found) < len(self.names)
            problem = f"{self.flag} failed: {first_line(error).rstrip('.')}."
            if is_missing:
                raise MissingColumn(f"{problem} The columns are: {', '.join(record.columns)}.") from None
            raise UsageError(problem) from None
        if len(text) > limits.MOST_CHARACTERS:
            raise UsageError(f"the text from {self.flag} {limits.TOO_LONG}")
        return text


def builders_of(config: DataConfig) -> dict[str, Builder]:
    """Returns the builders that the flags ask for, under the usual names of what they build."""
    builders: dict[str, Builder] = {
        standard: JinjaBuilder(f"--{standard}_jinja", text) for standard, text in config.jinja.items()
    }
    if "," in (listed := config.columns.get("response", "")):
        builders["response"] = JsonBuilder("--response_column", listed)
    for builder in builders.values():
        if not builder.names:
            raise UsageError(f"{builder.flag} names no column, so it would be the same for every record.")
    return builders


def _as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, default=str, indent=indent)


def _printed(value: Any) -> Any:
    if value is None:  # inside an object
        return ""
    return as_text_or_json(value, "value") if isinstance(value, dict | list | int | float) else value


@functools.cache
def _compile(source: str, flag: str) -> tuple[jinja2.Template, list[str]]:
    """Returns the template and its variables."""
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_printed
    )
    environment.globals.clear()  # or they would hide columns such as `range` and `namespace`
    environment.filters["tojson"] = _as_json  # Jinja's own escapes the text for HTML
    try:
        tree = environment.parse(source)
        if any("\\n" in node.data for node in tree.find_all(jinja2.nodes.TemplateData)):
            raise UsageError(
                f"{flag} has a backslash before an n, which Jinja does not read as a line break. Write "
                "{{ '\\n' }} for a line break, or {{ '\\\\n' }} for those two characters."
            )
        return environment.from_string(source), sorted(meta.find_undeclared_variables(tree))
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(f"{flag} is not valid Jinja, in line {error.lineno}: {error.message}") from None
