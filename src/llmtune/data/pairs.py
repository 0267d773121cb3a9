"""Preference rows as examples: each distinct answer once, and the pairs that compare them."""

from dataclasses import dataclass

from llmtune.data.encoding import Encoder
from llmtune.data.layouts import Chat
from llmtune.data.preferences import read_ranking
from llmtune.data.records import Record
from llmtune.data.report import Report
from llmtune.data.sequences import Example, TokenSequence
from llmtune.data.shaping import Shaper


@dataclass(frozen=True)
class PairEncoder(Encoder):
    """An example's extras are `pairs`, of the indices of a better and a worse sequence, and `margin`."""

    shaper: Shaper
    cutoff_len: int

    def encode(self, row: int, record: Record, report: Report) -> Example | None:
        ranking, limit = read_ranking(record.fields), self.cutoff_len
        report.note_columns(ranking.columns, record)
        chats = [chat for each in ranking.chats if (chat := self.shaper.shape(each, record, report))]
        if len(chats) < len(ranking.chats):
            return None
        whole = [tuple(self._ids(chat, record, report)) for chat in chats]

        different = [(whole[a], whole[b]) for a, b in ranking.pairs if whole[a] != whole[b]]
        pairs = [(a[:limit], b[:limit]) for a, b in different if a[:limit] != b[:limit]]
        if not ranking.pairs:
            report.note("were dropped: all their answers have one score", record)
        if len(different) < len(ranking.pairs):
            report.note("have a pair of identical answers, which was dropped", record)
        if len(pairs) < len(different):
            report.note(f"have a pair that is identical up to --cutoff_len {limit}, and was dropped", record)
        if not pairs:
            return None
        if max(map(len, whole)) > limit:
            report.note_cut(f"were cut at --cutoff_len {limit}, and are scored there", record)
        distinct = list(dict.fromkeys(ids for pair in pairs for ids in pair))
        indices = [[distinct.index(ids) for ids in pair] for pair in pairs]
        sequences = [TokenSequence.unlabelled(list(ids)) for ids in distinct]
        return Example(row, sequences, {"pairs": indices, "margin": ranking.margin})

    def _ids(self, chat: Chat, record: Record, report: Report) -> list[int]:
        renderer, most = self.shaper.renderer, self.shaper.most_target
        if most and len((turn := renderer.turn(chat, len(chat.messages) - 1)).answer) > most:
            report.note_cut(f"were cut at --max_target_length {most}, and are scored there", record)
            return turn.prompt + turn.answer[:most]
        return renderer.ended(chat)
