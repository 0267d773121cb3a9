"""Reports what became of a data set's records, so that nothing is dropped silently."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel, Field

from llmtune.core.text import counted
from llmtune.data.formats.layouts import describe_choices
from llmtune.data.formats.unknown import doubts
from llmtune.data.readers.records import Record
from llmtune.errors import UsageError

PLACES_KEPT, BAD_RECORDS_KEPT, _BAD_RECORDS_SHOWN, _KINDS_KEPT = 3, 1000, 20, 50


class TooLong(Exception):
    """Stops the encoding of a record that would be cut, where such records are dropped."""


class Note(BaseModel):
    records: int = Field(default=0, serialization_alias="rows")
    places: list[str] = []
    last: str = Field(default="", exclude=True)


class Report(BaseModel):
    name: str
    skips_bad_records: bool = False
    records: int = Field(default=0, serialization_alias="rows")  # the aliases are `check --json`'s keys
    kept: int = 0  # of the records
    cut: int = 0  # of the kept records
    bad: int = 0
    bad_records: list[str] = Field(default=[], serialization_alias="bad_rows")  # the first, with their faults
    examples: int = 0
    repeated_to: int = 0  # examples in an epoch, if num_samples asks for more than there are
    tokens: int = 0
    targets: int = 0
    with_images: int = 0  # of the examples
    longest: int = 0
    digest: str = ""  # of the examples
    columns: list[str] = []
    unused_columns: list[str] = []
    notes: dict[str, Note] = {}
    last_cut: str = Field(default="", exclude=True)

    def blank(self) -> "Report":
        return Report(name=self.name, skips_bad_records=self.skips_bad_records)

    def skip(self, record: Record, problem: str) -> None:
        self.bad += 1
        if len(self.bad_records) < BAD_RECORDS_KEPT:
            self.bad_records.append(f"{record.where}: {problem}")

    def note(self, what: str, record: Record) -> None:
        """Counts a record under a warning. `what` completes the sentence "3 of 10 records ..."."""
        if what not in self.notes:
            self.notes[what] = Note()
        note = self.notes[what]
        if note.last == record.where:  # both sides of a pair
            return
        note.records, note.last = note.records + 1, record.where
        if len(note.places) < PLACES_KEPT:
            note.places.append(record.where.removeprefix(f"{self.name}, "))

    def note_cut(self, what: str, record: Record) -> None:
        self.note(what, record)
        self.last_cut = record.where

    def note_key(self, what: str, record: Record) -> None:
        """Notes a warning that names one of the record's keys. Data can have any number of different ones."""
        if what in self.notes or len(self.notes) < _KINDS_KEPT:
            self.note(what, record)

    def note_columns(self, used: Sequence[str], record: Record, has_loss: bool = True) -> None:
        for choice in describe_choices(record.fields, used) if has_loss else ():
            self.note(choice, record)
        used = [
            column
            for name in (*used, *record.read_apart)
            for column in record.built_from.get(name, [record.names.get(name, name)])
        ]
        for doubt in doubts(record, used, has_loss):
            self.note_key(doubt, record)
        for name in record.columns:
            seen = self.columns if name in used else self.unused_columns
            if name not in seen:
                seen.append(name)

    def absorb(self, later: "Report") -> list[str]:
        """Adds the report of further records, and returns the warnings that are of a new kind."""
        for name in ("records", "kept", "cut", "bad", "examples", "tokens", "targets", "with_images"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.longest = max(self.longest, later.longest)
        self.columns = list(dict.fromkeys(self.columns + later.columns))
        self.unused_columns = list(dict.fromkeys(self.unused_columns + later.unused_columns))
        known, had_bad = len(self.notes), bool(self.bad_records)
        self.bad_records = (self.bad_records + later.bad_records)[:BAD_RECORDS_KEPT]
        for what, note in later.notes.items():
            merged = self.notes.setdefault(what, Note())
            merged.records += note.records
            merged.places = (merged.places + note.places)[:PLACES_KEPT]
        return list(self.warnings())[known : len(self.notes) if had_bad else None]

    def require_examples(self) -> None:
        if not self.examples:
            reason = f"Nothing is left of {self.name}." if self.records else f"{self.name} has no records."
            raise UsageError("\n".join([reason, *self.warnings()]))

    def summary(self, labelled: str = "trained") -> str:
        never = [name for name in self.unused_columns if name not in self.columns]
        unused = f" (unused: {', '.join(never)})" if never else ""
        trained = f", {self.targets:,} {labelled}" if self.targets else ""
        repeated = f"; repeated to make {self.repeated_to:,} examples" if self.repeated_to else ""
        images = f"; {self.with_images:,} with images" if self.with_images else ""
        return (
            f"{self.name}: {counted(self.examples, 'example')} from {counted(self.records, 'record')} "
            f"of {', '.join(self.columns)}{unused}; {self.tokens:,} tokens{trained}{images}{repeated}"
        )

    def warnings(self) -> Iterator[str]:
        for what, note in self.notes.items():
            locations = "; ".join(note.places) + ("; ..." if note.records > len(note.places) else "")
            yield f"{self.name}: {note.records:,} of {self.records:,} records {what} ({locations})."
        if self.bad:
            more = [f"and {self.bad - _BAD_RECORDS_SHOWN:,} more"] if self.bad > _BAD_RECORDS_SHOWN else []
            heading = f"{self.name}: {self.bad:,} of {self.records:,} records are bad, and were skipped:"
            yield "\n  ".join([heading, *self.bad_records[:_BAD_RECORDS_SHOWN], *more])
