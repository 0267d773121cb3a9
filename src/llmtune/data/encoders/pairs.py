"""Encodes preference records. An example holds each distinct completion once, and the pairs among them."""

from dataclasses import dataclass, replace

from llmtune.data.chat.preprocessing import ChatPreprocessor, is_written
from llmtune.data.chat.reasoning import REASONING
from llmtune.data.encoders.chats import ChatEncoder, join_turns
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.examples import Comparison, TokenSequence, shared_length
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.preferences import Ranking, read_ranking
from llmtune.data.readers.records import Record
from llmtune.data.report import Report
from llmtune.errors import UsageError


@dataclass(frozen=True)
class ScoredComparison(Comparison):
    margin: float  # by which a reward model should prefer the chosen completion


@dataclass(frozen=True)
class LabelledComparison(Comparison):
    prompt_labels: list[int]  # for each sequence, the labels that `--train_on_prompt` adds


@dataclass(frozen=True)
class PairEncoder(Encoder):
    preprocessor: ChatPreprocessor
    cutoff_len: int

    def encode(self, index: int, record: Record, report: Report) -> Comparison | None:
        ranking, limit = self._read(record), self.cutoff_len
        report.note_columns(ranking.columns, record)
        for remark in ranking.remarks:
            report.note(remark, record)
        sides = self.preprocessor.with_thinking(ranking.chats, record, report)  # so that they share a prompt
        chats = [chat for side in sides if (chat := self.preprocessor.preprocess(side, record, report))]
        if len(chats) < len(ranking.chats):
            return None
        uncut = self._sequences(chats, record, report)
        cut = [sequence.cut(limit) for sequence in uncut]
        different = [
            (a, b)
            for a, b in ranking.pairs
            if uncut[a].ids != uncut[b].ids or (len(uncut[a].ids) > limit and chats[a] != chats[b])
        ]
        pairs = [(cut[a], cut[b]) for a, b in different if cut[a].ids != cut[b].ids]
        if not ranking.pairs:
            report.note("were dropped: all their completions have one score", record)
        if len(different) < len(ranking.pairs):
            report.note("have a pair of identical completions, which was dropped", record)
        if len(pairs) < len(different):
            report.note(f"have a pair that is identical up to --cutoff_len {limit}, and was dropped", record)
        if not pairs:
            return None
        if cut != uncut:
            self.preprocessor.note_cut(
                f"were cut at --cutoff_len {limit}, and are scored there", record, report
            )

        distinct = list({tuple(sequence.ids): sequence for pair in pairs for sequence in pair}.values())
        ids = [sequence.ids for sequence in distinct]
        indices = [[ids.index(sequence.ids) for sequence in pair] for pair in pairs]
        return ScoredComparison(index, distinct, indices, ranking.margin)

    def _read(self, record: Record) -> Ranking:
        return read_ranking(record.fields)

    def _sequences(self, chats: list[Chat], record: Record, report: Report) -> list[TokenSequence]:
        return [TokenSequence.unlabelled(self._ids(chat, record, report)) for chat in chats]

    def _ids(self, chat: Chat, record: Record, report: Report) -> list[int]:
        renderer, most, limit = self.preprocessor.renderer, self.preprocessor.most_target, self.cutoff_len
        reasoning = renderer.reasoning.extracted(chat.messages[-1]).get(REASONING)
        if reasoning and not is_written(reasoning, renderer.text(chat)):
            report.note("have reasoning that the chat template leaves out, so it is not scored", record)
        if most and len((turn := renderer.turn(chat, len(chat.messages) - 1, limit)).completion) > most:
            self.preprocessor.note_cut(
                f"were cut at --max_target_length {most}, and are scored there", record, report
            )
            return turn.prompt + turn.completion[:most]
        return renderer.ended(chat, limit)


@dataclass(frozen=True)
class LabelledPairEncoder(PairEncoder):
    """Puts loss on the completions, from the message at which the chats differ."""

    train_on_prompt: bool

    def encode(self, index: int, record: Record, report: Report) -> Comparison | None:
        if not (example := super().encode(index, record, report)):
            return None
        if not all(any(sequence.loss_mask) for sequence in example.sequences):
            report.note(f"were dropped: a prompt alone fills --cutoff_len {self.cutoff_len}", record)
            return None
        sequences = [
            _with_loss_on_prompt(sequence) if self.train_on_prompt else sequence
            for sequence in example.sequences
        ]
        pairs = zip(sequences, example.sequences, strict=True)
        counts = [sum(with_prompt.loss_mask) - sum(without.loss_mask) for with_prompt, without in pairs]
        return LabelledComparison(index, sequences, example.pairs, counts)

    def _read(self, record: Record) -> Ranking:
        """Reads a ranking. Its margin is on a reward model's scale, so it is reported as unused."""
        ranking = read_ranking(record.fields)
        return replace(ranking, columns=[name for name in ranking.columns if name != "margin"])

    def _sequences(self, chats: list[Chat], record: Record, report: Report) -> list[TokenSequence]:
        common = min(shared_length(chats[0].messages[:-1], chat.messages[:-1]) for chat in chats)
        sequences, encoder = [], ChatEncoder(self.preprocessor, self.cutoff_len)
        for chat in chats:
            if chat.messages[-1].get("weight") == 0:
                raise UsageError("the last completion of a side is marked as not trained.")
            spoken = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
            turns = encoder.turns(chat, [index for index in spoken if index >= common], record, report)
            sequence, *others = join_turns(turns, self.cutoff_len)
            if others:
                raise UsageError(
                    "the chats differ before their last completion, and the template rewrites earlier ones, "
                    "so no single sequence holds them all."
                )
            sequences.append(sequence)
        if any(message["content"] for message in chats[0].messages[:-1]):
            return sequences
        # If the record has only bare texts, their common prefix is the prompt.
        opening = min(shared_length(sequences[0].ids[:-1], sequence.ids[:-1]) for sequence in sequences)
        return [TokenSequence(side.ids, [False] * opening + side.loss_mask[opening:]) for side in sequences]


def _with_loss_on_prompt(sequence: TokenSequence) -> TokenSequence:
    start = sequence.loss_mask.index(True)
    mask = [False, *[True] * (start - 1), *sequence.loss_mask[start:]]
    return TokenSequence(sequence.ids, mask).without_loss_on_images()
