"""The rows that a run will make of its examples."""

import functools
from collections.abc import Iterator, Sequence

from llmtune.checking.survey import sample_steps
from llmtune.data.packing import group_for_packing, group_for_padding, share_of_rank
from llmtune.data.rows import packed_row
from llmtune.data.sequences import Example, TokenSequence
from llmtune.engine.plan import Plan
from llmtune.engine.stage import Stage

_STEPS_SAMPLED = 500


def foresee_rows(plan: Plan, tokens: int) -> tuple[float, list[Example], int]:
    """The share of tokens that sharing saves, and the largest row with its size."""
    config, stage = plan.config, plan.stage
    packs = config.packing and config.finetuning_type != "prefix"
    shares = packs and not config.shift_attn

    def rows_of(step: Sequence[Example]) -> Iterator[tuple[int, list[Example]]]:
        divide = functools.partial(_answered, stage) if stage.generated_tokens else stage.divide
        parts = [part for example in share_of_rank(step, 0, plan.args.world_size) for part in divide(example)]
        for group in group_for_packing(parts, tokens, shares) if packs else group_for_padding(parts, tokens):
            sequences = [sequence for example in group for sequence in example.sequences]
            yield packed_row(sequences).input_ids.numel() if shares else _length(sequences, packs), group

    rows = [row for step in sample_steps(plan, _STEPS_SAMPLED) for row in rows_of(step)]
    saved = 1 - sum(size for size, _ in rows) / sum(example.tokens for _, group in rows for example in group)
    size, largest = max([*rows, *rows_of([plan.largest_example()])], key=lambda row: row[0])
    return max(saved, 0), largest, size


def _length(sequences: Sequence[TokenSequence], packed: bool) -> int:
    lengths = [len(sequence.ids) for sequence in sequences]
    return sum(lengths) if packed else max(lengths) * len(lengths)


def _answered(stage: Stage, example: Example) -> list[Example]:
    """A prompt with each of the longest answers that it could get."""
    prompt = example.sequences[0].ids
    answers = ([token] * stage.generated_tokens for token in range(stage.answers_per_prompt))
    return [Example(example.row, [TokenSequence.labelled(prompt + ids, len(prompt))]) for ids in answers]
