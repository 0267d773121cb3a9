"""The account of a data set's preparation, so that nothing is dropped in silence."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from llmtune.data.files import Record

PLACES_KEPT = 3


class Note(BaseModel):
    rows: int = 0
    places: list[str] = []


class Report(BaseModel):
    name: str
    rows: int = 0
    examples: int = 0
    tokens: int = 0
    targets: int = 0
    longest: int = 0
    columns: list[str] = []
    unused_columns: list[str] = []
    notes: dict[str, Note] = {}

    def note(self, what: str, record: Record) -> None:
        """`what` completes "3 of 10 rows ..."."""
        note = self.notes.setdefault(what, Note())
        note.rows += 1
        if len(note.places) < PLACES_KEPT:
            note.places.append(record.where.removeprefix(f"{self.name}, "))

    def note_columns(self, used: Sequence[str], record: Record) -> None:
        for name in record.fields:
            seen = self.columns if name in used else self.unused_columns
            if name not in seen:
                seen.append(name)

    def summary(self) -> str:
        unused = f" (unused: {', '.join(self.unused_columns)})" if self.unused_columns else ""
        trained = f", {self.targets:,} trained" if self.targets else ""
        return (
            f"{self.name}: {self.examples:,} examples from {self.rows:,} rows of {', '.join(self.columns)}"
            f"{unused}; {self.tokens:,} tokens{trained}"
        )

    def warnings(self) -> Iterator[str]:
        for what, note in self.notes.items():
            places = "; ".join(note.places) + ("; ..." if note.rows > len(note.places) else "")
            yield f"{self.name}: {note.rows:,} of {self.rows:,} rows {what} ({places})."
