"""Shows training examples as the text that the model sees."""

import itertools
from collections.abc import Iterator, Sequence

from rich.text import Text
from transformers import PreTrainedTokenizerBase

from llmtune.core.console import open_console, say
from llmtune.core.redaction import redact
from llmtune.core.text import printable
from llmtune.data.examples import Example
from llmtune.result import Sample

SHOWN = 3


def describe(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> str:
    key = "Loss falls on the text in ⟦ ⟧.\n\n" if any(example.targets for example in examples) else ""
    return key + "".join(f"⟦{text}⟧" if has_loss else text for text, has_loss in spans(examples, tokenizer))


def spans(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, bool]]:
    """Yields pieces of printable text, and whether loss falls on each."""
    for example in examples:
        for sequence in decode(example, tokenizer):
            labels = f", {sequence.trained_tokens} trained" if example.targets else ""
            if context := example.sequences[0].context:
                labels += f", beside a context of {sum(map(len, context))} tokens"
            yield f"--- record {example.index + 1}: {sequence.tokens} tokens{labels}\n", False
            yield from ((printable(text), has_loss) for text, has_loss in sequence.spans)
            yield "\n\n", False


def decode(example: Example, tokenizer: PreTrainedTokenizerBase) -> list[Sample]:
    samples = []
    for sequence in example.sequences:
        runs = itertools.groupby(zip(sequence.ids, sequence.loss_mask, strict=True), key=lambda pair: pair[1])
        texts = [(_as_text([token for token, _ in run], tokenizer), has_loss) for has_loss, run in runs]
        samples.append(Sample(example.index, len(sequence.ids), sum(sequence.loss_mask), texts))
    return samples


def _as_text(ids: list[int], tokenizer: PreTrainedTokenizerBase) -> str:
    runs = ((is_image, list(run)) for is_image, run in itertools.groupby(ids, key=lambda token: token < 0))
    return "".join(
        f"[{len(run)} image tokens]"
        if is_image
        else tokenizer.decode(run, clean_up_tokenization_spaces=False)
        for is_image, run in runs
    )


def show(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> None:
    """Prints examples. Text with loss is in colour on a terminal, and is marked anywhere else."""
    console = open_console()
    if not console.is_terminal or console.no_color:
        say(describe(examples, tokenizer))
        return
    has_targets = any(example.targets for example in examples)
    key = [("Loss falls on the text in green.\n\n", True)] if has_targets else []
    pieces = (*key, *spans(examples, tokenizer))
    parts = ((redact(text), "bold green" if has_loss else "") for text, has_loss in pieces)
    console.print(Text.assemble(*parts), soft_wrap=True)
