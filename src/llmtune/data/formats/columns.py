"""Renames the user's columns to the usual names, by which layouts are recognised."""

from dataclasses import dataclass, field, replace
from typing import Any

from llmtune.config.data_options import DataConfig
from llmtune.data.formats.layouts import (
    CHAT_COLUMNS,
    COMPLETION_COLUMNS,
    CONTEXT_COLUMNS,
    PROMPT_COLUMNS,
    SYSTEM_COLUMNS,
)
from llmtune.data.readers.records import Record, plain_name

# This maps each usual name to the fields that could otherwise be taken in its place.
RIVALS = {
    "prompt": (*CHAT_COLUMNS, *PROMPT_COLUMNS),
    "messages": CHAT_COLUMNS,
    "response": COMPLETION_COLUMNS,
    "system": SYSTEM_COLUMNS,
    **{name: (name,) for name in ("context", "history", "tools", "text", "chosen", "rejected")},
}
USUAL_COLUMNS = frozenset(name for names in (*RIVALS.values(), CONTEXT_COLUMNS) for name in names)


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

    def apply(self, record: Record) -> Record:
        """Renames a record's columns. It may lack a named one, since it may come from another file."""
        if not (self.columns or self.message_keys or self.roles or self.hidden):
            return record
        present = record.columns
        names = {usual: own for usual, own in self.columns.items() if own in present}
        for usual in sorted(names.keys() & self.inherited):
            rivals = (each for each in RIVALS[usual] if each not in self.columns.values())
            if rival := next(filter(record.fields.get, rivals), None):
                read, other = (rival, names.pop(usual)) if self.prefers_own else (names[usual], rival)
                remark = f"have both {read!r}, which is read, and {other!r}; --{usual}_column chooses"
                record = replace(record, remark=", and ".join(filter(None, (record.remark, remark))))
        absent = tuple(own for own in self.columns.values() if own not in present)
        hidden = {*self.hidden, *names.values(), *(rival for usual in names for rival in RIVALS[usual])}
        fields = {name: value for name, value in record.fields.items() if name not in hidden}
        fields |= {usual: record.fields[own] for usual, own in names.items() if own in record.fields}
        for name in (*CHAT_COLUMNS, "chosen", "rejected"):
            if name in fields and (self.message_keys or self.roles):
                fields[name] = self._retag(fields[name])
        return replace(record, fields=fields, names=names, absent=absent)

    def _retag(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._retag(each) for each in value]
        if not isinstance(value, dict):
            return value
        message = {self.message_keys.get(key, key): item for key, item in value.items()}
        for key in message.keys() & {"role", "from"}:
            message[key] = self.roles.get(str(message[key]), message[key])
        return message
