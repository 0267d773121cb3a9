"""Keeps a chat with a run and its base, and saves what the user prefers as training data."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from llmtune.commands.output_file import as_line
from llmtune.core import atomic
from llmtune.errors import UsageError

Message = dict[str, Any]


@dataclass
class Exchange:
    """Its lists have the run's reply and then the base's."""

    prompt: str
    replies: list[str] = field(default_factory=lambda: ["", ""])
    is_whole: list[bool] = field(default_factory=lambda: [False, False])
    chosen: str | None = None
    images: list[str] = field(default_factory=list)  # paths from the folder of the feedback file

    def question(self, folder: Path) -> Message:
        images = {"images": [str(folder / image) for image in self.images]} if self.images else {}
        return {"role": "user", "content": self.prompt, **images}


class Conversation:
    """Both models see one history, or a vote would compare replies to different chats."""

    def __init__(self, file: Path, feedback: Path) -> None:
        self._file, self._feedback = file, feedback
        self.turns = [Exchange(**fields) for fields in json.loads(file.read_bytes())] if file.exists() else []

    def messages(self, turn: Exchange, folder: Path = Path()) -> list[Message]:
        """Returns the prompt of a turn. The chat went on from each chosen reply, or else from the run's."""
        messages = []
        for earlier in self.turns[: next(index for index, other in enumerate(self.turns) if other is turn)]:
            if reply := earlier.chosen or earlier.replies[0]:
                messages += [
                    earlier.question(folder),
                    {"role": "assistant", "content": reply},
                ]
        return [*messages, turn.question(folder)]

    def prefer(self, turn: Exchange, chosen: str) -> None:
        """Saves a vote or a correction. dpo and kto read the record's pair, and sft its completion."""
        if not chosen.strip():
            raise UsageError("The better reply cannot be empty.")
        worse = [reply for reply in turn.replies if reply.strip() not in ("", chosen.strip())]
        if not worse:
            raise UsageError("That is what the models have said, so there is no worse reply to learn from.")
        better, rejected = ([{"role": "assistant", "content": reply}] for reply in (chosen, worse[0]))
        record = {"prompt": self.messages(turn), "chosen": better, "rejected": rejected, "completion": better}
        self._feedback.parent.mkdir(parents=True, exist_ok=True)
        with self._feedback.open("a", encoding="utf-8", errors="backslashreplace") as file:
            print(as_line(record), file=file)
        turn.chosen = chosen
        self.save()

    def save(self) -> None:
        atomic.write(self._file, json.dumps(list(map(asdict, self.turns)), indent=2))
