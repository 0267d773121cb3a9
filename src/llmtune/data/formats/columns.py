"""Gives the user's columns the usual names, by which layouts are recognised."""

import itertools
from dataclasses import dataclass, field, replace
from typing import Any

from llmtune.config.data_options import DataConfig
from llmtune.data.formats.builders import Builder, MissingColumn
from llmtune.data.formats.layouts import (
    CHAT_COLUMNS,
    COMPLETION_COLUMNS,
    CONTEXT_COLUMNS,
    LABEL_COLUMNS,
    PROMPT_COLUMNS,
    RARE_PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
)
from llmtune.data.formats.media import IMAGE_COLUMNS
from llmtune.data.readers.records import Record, plain_name
from llmtune.errors import UsageError

# This maps each usual name to the fields that could otherwise be taken in its place.
RIVALS = {
    "prompt": (*CHAT_COLUMNS, *PROMPT_COLUMNS),
    "messages": CHAT_COLUMNS,
    "response": COMPLETION_COLUMNS,
    "system": SYSTEM_COLUMNS,
    "images": IMAGE_COLUMNS,
    "label": LABEL_COLUMNS,
    **{name: (name,) for name in ("context", "history", "tools", "text", "chosen", "rejected")},
}
USUAL_COLUMNS = frozenset(name for names in (*RIVALS.values(), CONTEXT_COLUMNS) for name in names) - {
    "label",
    *IMAGE_COLUMNS,
}
_OF_THE_PROMPT = {*PROMPT_COLUMNS, *RARE_PROMPT_COLUMNS, *CONTEXT_COLUMNS, *SYSTEM_COLUMNS}


def named_columns(config: DataConfig) -> dict[str, str]:
    """Maps each usual name to the column that a flag such as `--prompt_column` gives it."""
    return {name: plain_name(config.columns[name]) for name in RIVALS if name in config.columns}


@dataclass(frozen=True)
class Naming:
    columns: dict[str, str] = field(default_factory=dict)
    message_keys: dict[str, str] = field(default_factory=dict)  # the user's -> role or content
    roles: dict[str, str] = field(default_factory=dict)  # the user's -> the usual
    hidden: tuple[str, ...] = ()  # usual names that are read only through `columns`
    inherited: tuple[str, ...] = ()  # those of `columns` that a run gave, and not a flag
    prefers_own: bool = False  # a record's usual column, to an inherited one
    builders: dict[str, Builder] = field(default_factory=dict)  # of the fields that take several columns

    @property
    def wanted(self) -> set[str]:
        """Lists the columns that it may read, by which a table's header can be found."""
        built = {
            form for each in self.builders.values() for name in each.names for form in (name, each.key(name))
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
        names = {usual: own for usual, own in self.columns.items() if own in present}
        built_from, texts = {}, {}
        for usual, builder in self.builders.items():
            if usual not in names and (found := builder.found_in(present)):
                try:
                    texts[usual] = builder.build(record)
                except MissingColumn:
                    if usual in self.inherited:
                        if usual == "prompt":
                            record = record.remarking(
                                f"lack a column of the run's {builder.flag}, which is not applied"
                            )
                        continue
                    if usual == "prompt":  # a missing completion is an error only where one is needed
                        raise
                built_from[usual] = list(found.values())
        taken = {*names.values(), *itertools.chain(*built_from.values())}
        for usual in sorted({*names, *built_from}.intersection(self.inherited)):
            if rival := next(
                (each for each in RIVALS[usual] if each not in taken and record.fields.get(each)), None
            ):
                own = names.get(usual) or ",".join(built_from[usual])
                read, other = (rival, own) if self.prefers_own else (own, rival)
                record = record.remarking(
                    f"have both {read!r}, which is read, and {other!r}; --{usual}_column chooses"
                )
                if self.prefers_own:
                    del (names if usual in names else built_from)[usual]

        hidden = {
            *self.hidden,
            *names.values(),
            *(rival for usual in (*names, *built_from) for rival in RIVALS[usual]),
        }
        if "prompt" in built_from:  # and so it is the whole prompt
            hidden |= {*built_from["prompt"], *CONTEXT_COLUMNS}
        if columns := built_from.get("response"):
            hidden |= set(columns) - _OF_THE_PROMPT  # a completion may quote its prompt
            if any(record.fields.get(each, "") == "" for each in columns):
                record = record.remarking(f"have an empty cell among {', '.join(columns)}")
        fields = {name: value for name, value in record.fields.items() if name not in hidden}
        fields |= {usual: record.fields[own] for usual, own in names.items() if own in record.fields}
        fields |= {usual: text for usual, text in texts.items() if usual in built_from}
        for name in (*CHAT_COLUMNS, "chosen", "rejected"):
            if name in fields and (self.message_keys or self.roles):
                fields[name] = self._retag(fields[name])
        return replace(
            record, fields=fields, names=names, built_from=built_from, absent=self._absent(present)
        )

    def _absent(self, present: list[str]) -> tuple[str, ...]:
        absent = [
            own for usual, own in self.columns.items() if own not in present and usual not in self.builders
        ]
        for builder in self.builders.values():
            found = builder.found_in(present)
            absent += [name for name in builder.names if name not in found]
        return tuple(absent)

    def _retag(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._retag(each) for each in value]
        if not isinstance(value, dict):
            return value
        message = {self.message_keys.get(key, key): item for key, item in value.items()}
        for key in message.keys() & {"role", "from"}:
            message[key] = self.roles.get(str(message[key]), message[key])
        return message
