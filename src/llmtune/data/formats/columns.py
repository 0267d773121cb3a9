"""Gives the user's columns the standard names, by which layouts are recognised."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from llmtune.core.config.data_options import DataConfig
from llmtune.data.formats.builders import Builder, MissingColumn
from llmtune.data.formats.layouts import (
    CHAT_COLUMNS,
    COMPLETION_COLUMNS,
    CONTEXT_COLUMNS,
    LABEL_COLUMNS,
    PROMPT_COLUMNS,
    RARE_PROMPT_COLUMNS,
    REASONING_COLUMNS,
    SYSTEM_COLUMNS,
)
from llmtune.data.formats.media import IMAGE_COLUMNS
from llmtune.data.readers.records import Record, plain_name
from llmtune.errors import UsageError

# This maps each standard name to the fields that could otherwise be taken in its place.
RIVALS = {
    "prompt": (*CHAT_COLUMNS, *PROMPT_COLUMNS),
    "messages": CHAT_COLUMNS,
    "response": COMPLETION_COLUMNS,
    "system": SYSTEM_COLUMNS,
    "images": IMAGE_COLUMNS,
    "label": LABEL_COLUMNS,
    **{name: (name,) for name in ("context", "history", "tools", "text", "chosen", "rejected")},
}
STANDARD_COLUMNS = frozenset(name for names in (*RIVALS.values(), CONTEXT_COLUMNS) for name in names) - {
    "label",
    *IMAGE_COLUMNS,
}
_OF_THE_PROMPT = {*PROMPT_COLUMNS, *RARE_PROMPT_COLUMNS, *CONTEXT_COLUMNS, *SYSTEM_COLUMNS}


def named_columns(config: DataConfig) -> dict[str, str]:
    """Maps each standard name to the column that a flag such as `--prompt_column` gives it."""
    return {name: plain_name(config.columns[name]) for name in RIVALS if name in config.columns}


@dataclass(frozen=True)
class Naming:
    columns: dict[str, str] = field(default_factory=dict)
    message_keys: dict[str, str] = field(default_factory=dict)  # the user's -> role or content
    roles: dict[str, str] = field(default_factory=dict)  # the user's -> the standard
    hidden: tuple[str, ...] = ()  # standard names that are read only through `columns`
    inherited: tuple[str, ...] = ()  # those of `columns` that a run gave, and not a flag
    prefers_own: bool = False  # a record's standard column, to an inherited one
    builders: dict[str, Builder] = field(default_factory=dict)  # of the fields that take several columns

    @property
    def wanted(self) -> set[str]:
        """Lists the columns that it may read, by which a table's header can be found."""
        built = {
            form
            for builder in self.builders.values()
            for name in builder.names
            for form in (name, builder.key(name))
        }
        return {*self.columns.values(), *map(plain_name, built)}

    def apply(self, record: Record) -> Record:
        """Renames and builds a record's fields. It may lack a named column, if it is from another file."""
        if not (self.columns or self.message_keys or self.roles or self.hidden or self.builders):
            return record
        try:
            return self._apply(record)
        except UsageError as error:
            return replace(record, problem=str(error))

    def _apply(self, record: Record) -> Record:
        present = record.columns
        names = {standard: column for standard, column in self.columns.items() if column in present}
        built_from, texts = {}, {}
        for standard, builder in self.builders.items():
            if standard not in names and (found := builder.found_in(present)):
                try:
                    texts[standard] = builder.build(record)
                except MissingColumn:
                    if standard in self.inherited:
                        if standard == "prompt":
                            record = record.remarking(
                                f"lack a column of the run's {builder.flag}, which is not applied"
                            )
                        continue
                    if standard == "prompt":  # a missing completion is an error only where one is needed
                        raise
                built_from[standard] = list(found.values())
        taken = {*names.values(), *itertools.chain(*built_from.values())}
        for standard in sorted({*names, *built_from}.intersection(self.inherited)):
            if rival := next(
                (name for name in RIVALS[standard] if name not in taken and record.fields.get(name)), None
            ):
                inherited = names.get(standard) or ",".join(built_from[standard])
                read, other = (rival, inherited) if self.prefers_own else (inherited, rival)
                record = record.remarking(
                    f"have both {read!r}, which is read, and {other!r}; --{standard}_column chooses"
                )
                if self.prefers_own:
                    del (names if standard in names else built_from)[standard]

        hidden = {
            *self.hidden,
            *names.values(),
            *(rival for standard in (*names, *built_from) for rival in RIVALS[standard]),
        }
        if "response" in names or "response" in built_from:  # and so it is the whole completion
            hidden |= {*REASONING_COLUMNS}
        if "prompt" in built_from:  # and so it is the whole prompt
            hidden |= {*built_from["prompt"], *CONTEXT_COLUMNS}
        if columns := built_from.get("response"):
            hidden |= set(columns) - _OF_THE_PROMPT  # a completion may quote its prompt
            if any(record.fields.get(column, "") == "" for column in columns):
                record = record.remarking(f"have an empty cell among {', '.join(columns)}")
        fields = {name: value for name, value in record.fields.items() if name not in hidden}
        fields |= {
            standard: record.fields[column] for standard, column in names.items() if column in record.fields
        }
        fields |= {standard: text for standard, text in texts.items() if standard in built_from}
        for name in (*CHAT_COLUMNS, "chosen", "rejected"):
            if name in fields and (self.message_keys or self.roles):
                fields[name] = self._retag(fields[name])
        return replace(
            record, fields=fields, names=names, built_from=built_from, absent=self._absent(present)
        )

    def _absent(self, present: list[str]) -> tuple[str, ...]:
        absent = [
            column
            for standard, column in self.columns.items()
            if column not in present and standard not in self.builders
        ]
        for builder in self.builders.values():
            found = builder.found_in(present)
            absent += [name for name in builder.names if name not in found]
        return tuple(absent)

    def _retag(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._retag(turn) for turn in value]
        if not isinstance(value, dict):
            return value
        message = {self.message_keys.get(key, key): item for key, item in value.items()}
        for key in message.keys() & {"role", "from"}:
            message[key] = self.roles.get(str(message[key]), message[key])
        return message
