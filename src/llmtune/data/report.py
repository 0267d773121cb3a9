"""The account of a data set's preparation, so that nothing is dropped in silence."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel, Field

from llmtune.data.readers.records import Record
from llmtune.errors import UsageError
from llmtune.plurals import counted

PLACES_KEPT, BAD_ROWS_KEPT, _BAD_ROWS_SHOWN = 3, 1000, 20


class Note(BaseModel):
    rows: int = 0
    places: list[str] = []
    last: str = Field(default="", exclude=True)


class Report(BaseModel):
    name: str
    skips_bad_rows: bool = False
    rows: int = 0
    kept: int = 0  # of the rows
    cut: int = 0  # of those
    bad: int = 0
    bad_rows: list[str] = []  # the first of them, each with its fault
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    digest: str = ""  # of the examples
    columns: list[str] = []
    unused_columns: list[str] = []
    notes: dict[str, Note] = {}
    last_cut: str = Field(default="", exclude=True)

    def blank(self) -> "Report":
        return Report(name=self.name, skips_bad_rows=self.skips_bad_rows)

    def reject(self, record: Record, problem: str) -> None:
        if not self.skips_bad_rows:
            raise UsageError(
                f"{record.where}: {problem}\n--skip_bad_rows would leave such rows out, and list them."
            ) from None
        self.bad += 1
        if len(self.bad_rows) < BAD_ROWS_KEPT:
            self.bad_rows.append(f"{record.where}: {problem}")

    def note(self, what: str, record: Record) -> None:
        """`what` completes "3 of 10 rows ..."."""
        if what not in self.notes:
            self.notes[what] = Note()
        note = self.notes[what]
        if note.last == record.where:  # both sides of a pair
            return
        note.rows, note.last = note.rows + 1, record.where
        if len(note.places) < PLACES_KEPT:
            note.places.append(record.where.removeprefix(f"{self.name}, "))

    def note_cut(self, what: str, record: Record) -> None:
        self.note(what, record)
        self.last_cut = record.where

    def note_columns(self, used: Sequence[str], record: Record) -> None:
        used = [record.names.get(name, name) for name in used]
        for name in record.columns:
            seen = self.columns if name in used else self.unused_columns
            if name not in seen:
                seen.append(name)

    def absorb(self, later: "Report") -> list[str]:
        """Adds the account of further rows, and returns the warnings that are of a new kind."""
        for name in ("rows", "kept", "cut", "bad", "examples", "tokens", "targets"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.longest = max(self.longest, later.longest)
        self.columns = list(dict.fromkeys(self.columns + later.columns))
        self.unused_columns = list(dict.fromkeys(self.unused_columns + later.unused_columns))
        known, had_bad = len(self.notes), bool(self.bad_rows)
        self.bad_rows = (self.bad_rows + later.bad_rows)[:BAD_ROWS_KEPT]
        for what, note in later.notes.items():
            own = self.notes.setdefault(what, Note())
            own.rows, own.places = own.rows + note.rows, (own.places + note.places)[:PLACES_KEPT]
        return list(self.warnings())[known : len(self.notes) if had_bad else None]

    def require_examples(self) -> None:
        if not self.examples:
            reason = f"Nothing is left of {self.name}." if self.rows else f"{self.name} has no rows."
            raise UsageError("\n".join([reason, *self.warnings()]))

    def summary(self, labelled: str = "trained") -> str:
        never = [name for name in self.unused_columns if name not in self.columns]
        unused = f" (unused: {', '.join(never)})" if never else ""
        trained = f", {self.targets:,} {labelled}" if self.targets else ""
        return (
            f"{self.name}: {counted(self.examples, 'example')} from {counted(self.rows, 'row')} "
            f"of {', '.join(self.columns)}{unused}; {self.tokens:,} tokens{trained}"
        )

    def warnings(self) -> Iterator[str]:
        for what, note in self.notes.items():
            places = "; ".join(note.places) + ("; ..." if note.rows > len(note.places) else "")
            yield f"{self.name}: {note.rows:,} of {self.rows:,} rows {what} ({places})."
        if self.bad:
            more = [f"and {self.bad - _BAD_ROWS_SHOWN:,} more"] * (self.bad > _BAD_ROWS_SHOWN)
            heading = f"{self.name}: {self.bad:,} of {self.rows:,} rows are bad, and were skipped:"
            yield "\n  ".join([heading, *self.bad_rows[:_BAD_ROWS_SHOWN], *more])
