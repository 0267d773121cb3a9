"""Keeps a chat with a run and its base, and saves what the user prefers as training data."""

import codecs
import json
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter

from llmtune.apps.ui.settings import with_edit
from llmtune.core import atomic
from llmtune.core.text import as_line
from llmtune.core.upgrade.chats import upgrade_chat
from llmtune.errors import UsageError
from llmtune.result import Reply

Message = dict[str, Any]
STOPPED = "Stopped."


@dataclass(frozen=True)
class Answer:
    text: str = ""
    is_whole: bool = False
    note: str = ""  # why it ended early
    error: str = ""
    warnings: tuple[str, ...] = ()
    reasoning: str = ""
    dropped: int = 0  # the oldest exchanges, for which the model's context had no room


@dataclass
class Exchange:
    prompt: str
    images: list[str] = field(default_factory=list)  # paths from the folder of the feedback file
    # The run's reply comes first, and then the base's.
    replies: list[Answer] = field(default_factory=lambda: [Answer(note=STOPPED)] * 2)
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    chosen: str | None = None
    chosen_reasoning: str = ""
    continued: str | None = None  # the reply that the later turns saw, which no vote changes afterwards
    is_prompt_known: bool = True

    def question(self, folder: Path) -> Message:
        images = {"images": [str(folder / image) for image in self.images]} if self.images else {}
        return {"role": "user", "content": self.prompt, **images}

    def worse_than(self, better: str) -> list[Answer]:
        return [reply for reply in self.replies if reply.text.strip() not in ("", better.strip())]

    def can_win(self, side: int) -> bool:
        """sft would learn to end where an unfinished reply was cut."""
        reply = self.replies[side]
        return reply.is_whole and bool(reply.text.strip() and self.worse_than(reply.text))


@dataclass
class Transcript:
    turns: list[Exchange] = field(default_factory=list)
    cleared: list[Exchange] = field(default_factory=list)  # they can come back until the next message
    decoding: dict[str, Any] = field(default_factory=dict)


_TRANSCRIPT = TypeAdapter(Transcript)


class Conversation:
    """Both models see one history, or a vote would compare replies to different chats.

    Every change starts from the file, so that it cannot erase one that was made elsewhere.
    """

    def __init__(self, file: Path, feedback: Path, on_change: Callable[[], None] = lambda: None) -> None:
        self._file, self._feedback, self._on_change = file, feedback, on_change
        self.read()

    def read(self) -> None:
        try:
            stored = json.loads(self._file.read_bytes()) if self._file.exists() else {}
            self.transcript = _TRANSCRIPT.validate_python(upgrade_chat(stored))
        except (ValueError, KeyError, TypeError):
            raise UsageError(f"{self._file} is damaged. Remove it to start a new chat.") from None

    def messages(self, turn: Exchange, folder: Path = Path()) -> list[Message]:
        """Returns the prompt of a turn, as both models saw it."""
        messages = []
        for earlier in self.transcript.turns[: self._index(turn)]:
            if earlier.continued:
                messages += [earlier.question(folder), *_as_completion(earlier.continued)]
        dropped = max(reply.dropped for reply in turn.replies)
        return [*messages[2 * dropped :], turn.question(folder)]

    def add(self, turn: Exchange) -> None:
        """The chat goes on from the chosen reply, or else from the run's."""
        with self._editing() as transcript:
            for last in transcript.turns[-1:]:
                last.continued = last.chosen or last.replies[0].text
            transcript.turns.append(turn)
            transcript.cleared = []

    def save_replies(self, turn: Exchange) -> None:
        with self._editing() as transcript:
            for stored in (*transcript.turns, *transcript.cleared):
                if stored.id == turn.id:
                    stored.replies = turn.replies

    def save_decoding(self, decoding: dict[str, Any], name: str) -> None:
        with self._editing() as transcript:
            transcript.decoding = with_edit(transcript.decoding, decoding, name)

    def clear(self) -> None:
        with self._editing() as transcript:
            transcript.cleared, transcript.turns = transcript.turns or transcript.cleared, []

    def restore(self) -> None:
        with self._editing() as transcript:
            transcript.turns, transcript.cleared = transcript.turns or transcript.cleared, []

    def vote(self, turn: Exchange, side: int) -> None:
        if not turn.can_win(side):
            raise UsageError("A vote needs a finished reply, and another that differs from it.")
        self._prefer(turn, turn.replies[side].text, turn.replies[side].reasoning)

    def correct(self, turn: Exchange, better: str, reasoning: str = "") -> None:
        if not better.strip():
            raise UsageError("The better reply cannot be empty.")
        for reply in turn.replies:
            if reply.is_whole and reply.text.strip() == better.strip():
                raise UsageError("A model has said that already. Change it, or vote for it.")
            # A reply that has no text yet was cut in its reasoning.
            cut, typed = (reply.text, better) if reply.text.strip() else (reply.reasoning, reasoning)
            if not reply.is_whole and cut.strip() and cut.split() == typed.split():
                part = "reply" if reply.text.strip() else "reasoning"
                raise UsageError(
                    f"That {part} was cut off, and a model would learn to stop there. Finish it."
                )
        self._prefer(turn, better, reasoning.strip())

    def take_back(self, turn: Exchange) -> bool:
        """Returns false if the record is not in the feedback file, because someone has edited that."""
        with self._editing() as transcript:
            turn = transcript.turns[self._index(turn)]
            if turn.chosen is None:
                return True
            record, lines = self._record(turn), _read_lines(self._feedback)
            matches = [index for index, line in enumerate(lines) if _holds(line, record)]
            if matches:
                del lines[matches[-1]]
                _write_lines(self._feedback, lines)
            turn.chosen, turn.chosen_reasoning = None, ""
        return bool(matches)

    def _prefer(self, turn: Exchange, better: str, reasoning: str) -> None:
        with self._editing() as transcript:
            turn = transcript.turns[self._index(turn)]
            if turn.chosen is not None:
                raise UsageError("This turn has a vote or a correction already. Take that back first.")
            lines = _read_lines(self._feedback)
            turn.chosen, turn.chosen_reasoning = better, reasoning
            line = as_line(self._record(turn)).encode(errors="backslashreplace")
            _write_lines(self._feedback, [*lines, line])

    def _record(self, turn: Exchange) -> dict[str, Any]:
        """dpo and kto read the record's pair, and sft its completion."""
        assert turn.chosen is not None
        chosen, worse = _as_completion(turn.chosen, turn.chosen_reasoning), turn.worse_than(turn.chosen)[0]
        # Reasoning on the worse side alone would teach that it is worse to reason.
        rejected = _as_completion(worse.text, worse.reasoning if turn.chosen_reasoning else "")
        return {"prompt": self.messages(turn), "chosen": chosen, "rejected": rejected, "completion": chosen}

    def _index(self, turn: Exchange) -> int:
        ids = [stored.id for stored in self.transcript.turns]
        if turn.id not in ids:
            raise UsageError("That turn is gone, because the chat has been cleared.")
        return ids.index(turn.id)

    @contextmanager
    def _editing(self) -> Iterator[Transcript]:
        if not self._file.parents[1].exists():  # saving would bring its folder back
            raise UsageError("The run of this chat has been deleted.")
        try:
            with FileLock(self._feedback.with_name(f".{self._feedback.name}.lock")):
                self.read()
                yield self.transcript
                atomic.write(self._file, json.dumps(asdict(self.transcript), indent=2))
        except OSError:
            self.read()  # so that no tab shows what was not saved
            raise
        finally:
            self._on_change()


def _as_completion(text: str, reasoning: str = "") -> list[Message]:
    return [Reply(text, reasoning=reasoning).message]


def _read_lines(file: Path) -> list[bytes]:
    content = file.read_bytes() if file.exists() else b""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"{file} is in UTF-16, and so is left as it is. Save it as UTF-8.")
    return content.splitlines(keepends=True)


def _write_lines(file: Path, lines: Sequence[bytes]) -> None:
    """An editor may have left the last line without its end."""
    atomic.write(file, b"".join(line if line.endswith(b"\n") else line + b"\n" for line in lines))


def _holds(line: bytes, record: dict[str, Any]) -> bool:
    with suppress(ValueError):
        return json.loads(line) == record
    return False
