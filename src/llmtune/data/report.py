"""The account of a data set's preparation, so that nothing is dropped in silence."""

from collections.abc import Iterator, Sequence

from pydantic import BaseModel

from llmtune.data.files import Record
from llmtune.errors import UsageError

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
    digest: str = ""  # of the examples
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

    def absorb(self, later: "Report") -> list[str]:
        """Adds the account of further rows, and returns the warnings that are of a new kind."""
        for name in ("rows", "examples", "tokens", "targets"):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        self.columns = list(dict.fromkeys(self.columns + later.columns))
        self.unused_columns = list(dict.fromkeys(self.unused_columns + later.unused_columns))
        known = len(self.notes)
        for what, note in later.notes.items():
            own = self.notes.setdefault(what, Note())
            own.rows, own.places = own.rows + note.rows, (own.places + note.places)[:PLACES_KEPT]
        return list(self.warnings())[known:]

    def require_examples(self) -> None:
        if not self.examples:
            reason = f"Nothing is left of {self.name}." if self.rows else f"{self.name} has no rows."
            raise UsageError("\n".join([reason, *self.warnings()]))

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
