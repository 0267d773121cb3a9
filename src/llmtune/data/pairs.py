"""Preference rows as examples: each distinct answer once, and the pairs that compare them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from llmtune.data.files import Record
from llmtune.data.preferences import read_ranking
from llmtune.data.rendering import ChatRenderer
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder, Example, TokenSequence, blaming
from llmtune.data.template_support import TemplateSupport


@dataclass(frozen=True)
class PairEncoder(Encoder):
    """An example's extras are `pairs`, of the indices of a better and a worse sequence, and `margin`."""

    renderer: ChatRenderer
    cutoff_len: int

    @property
    def settings(self) -> dict[str, Any]:
        return {"cutoff_len": self.cutoff_len, **self.renderer.settings}

    def encode(self, records: Iterable[Record], report: Report) -> Iterator[Example]:
        support, limit = TemplateSupport(self.renderer), self.cutoff_len
        for row, record in enumerate(records):
            with blaming(record):
                ranking = read_ranking(record.fields)
                for chat in ranking.chats:
                    support.check(chat)
                whole = [tuple(self.renderer.ended(chat)) for chat in ranking.chats]
            report.note_columns(ranking.columns, record)

            different = [(whole[a], whole[b]) for a, b in ranking.pairs if whole[a] != whole[b]]
            pairs = [(a[:limit], b[:limit]) for a, b in different if a[:limit] != b[:limit]]
            if not ranking.pairs:
                report.note("were dropped: all their answers have one score", record)
            if len(different) < len(ranking.pairs):
                report.note("have a pair of identical answers, which was dropped", record)
            if len(pairs) < len(different):
                report.note(
                    f"have a pair that is identical up to --cutoff_len {limit}, and was dropped", record
                )
            if pairs and max(map(len, whole)) > limit:
                report.note(f"were cut at --cutoff_len {limit}, and are scored there", record)
            if pairs:
                distinct = list(dict.fromkeys(ids for pair in pairs for ids in pair))
                indices = [[distinct.index(ids) for ids in pair] for pair in pairs]
                sequences = [TokenSequence.unlabelled(list(ids)) for ids in distinct]
                yield Example(row, sequences, {"pairs": indices, "margin": ranking.margin})
