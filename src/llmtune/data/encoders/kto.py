"""Encodes completions that each have a thumbs-up or a thumbs-down, and takes pairs apart into those."""

from dataclasses import dataclass

from llmtune.data.chat.preprocessing import ChatPreprocessor
from llmtune.data.encoders.chats import ChatEncoder, join_turns
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.pairs import LabelledPairEncoder
from llmtune.data.examples import Example
from llmtune.data.formats.layouts import LABEL_COLUMNS, UnknownLayout, read_chat
from llmtune.data.formats.preferences import has_ranking
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError

_VERDICTS = dict.fromkeys(("true", "1", "1.0", "yes", "up"), True) | dict.fromkeys(
    ("false", "0", "0.0", "-1", "no", "down"), False
)


@dataclass(frozen=True)
class KTOExample(Example):
    desirable: list[bool]  # for each sequence

    def parts(self) -> list[Example]:
        return [self]


@dataclass(frozen=True)
class KTOEncoder(Encoder):
    preprocessor: ChatPreprocessor
    cutoff_len: int

    def encode(self, index: int, record: Record, report: Report) -> KTOExample | None:
        column = next((name for name in LABEL_COLUMNS if record.fields.get(name, "") != ""), None)
        if has_ranking(record.fields):
            return self._from_ranking(index, record, report)
        if not column:
            raise UnknownLayout(
                "there is no verdict.",
                "It is in `label` or `kto_tag`, or name its column with --label_column.",
            )
        if (verdict := _VERDICTS.get(str(record.fields[column]).strip().lower())) is None:
            raise UsageError(
                f"the field {column!r} must be true or false, not {record.fields[column]!r:.60}."
            )
        read, columns = read_chat(record.fields)
        report.note_columns([*columns, column], record)
        if not (chat := self.preprocessor.preprocess(read, record, report)):
            return None
        if len(chat.messages) < 2 or chat.messages[-1]["role"] != "assistant":
            raise UsageError("the chat does not end in a completion, so the verdict is about nothing.")
        if chat.messages[-1].get("weight") == 0:
            raise UsageError("the completion that has the verdict is marked as not trained.")
        # The verdict is about a completion column's messages, or else about the chat's last one.
        judged = range(max(len(chat.messages) - (chat.completed or 1), 1), len(chat.messages))
        completions = [position for position in judged if chat.messages[position]["role"] == "assistant"]
        turns = ChatEncoder(self.preprocessor, self.cutoff_len).turns(chat, completions, record, report)
        uncut, *others = join_turns(turns, self.cutoff_len)
        if others:
            raise UsageError(
                "the template rewrites the completion's earlier messages, so no sequence holds them all."
            )
        if not any((sequence := uncut.cut(self.cutoff_len)).loss_mask):
            report.note(f"were dropped: the prompt alone fills --cutoff_len {self.cutoff_len}", record)
            return None
        if any(uncut.loss_mask[self.cutoff_len :]):
            self.preprocessor.note_cut(
                f"were cut at --cutoff_len {self.cutoff_len}, and are scored there", record, report
            )
        return KTOExample(index, [sequence], [verdict])

    def _from_ranking(self, index: int, record: Record, report: Report) -> KTOExample | None:
        """A completion that only wins is desirable, and one that only loses is not."""
        if not (
            ranked := LabelledPairEncoder(self.preprocessor, self.cutoff_len, False).encode(
                index, record, report
            )
        ):
            return None
        winners, losers = map(set, zip(*ranked.pairs, strict=True))
        if not (extremes := sorted(winners ^ losers)):
            report.note("were dropped: each of their completions is both chosen and rejected", record)
            return None
        if winners & losers:
            report.note("rank completions between the best and the worst, which are left out", record)
        return KTOExample(
            index, [ranked.sequences[side] for side in extremes], [side in winners for side in extremes]
        )
