"""Shows training examples as the text that the model sees."""

import itertools
from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from llmtune.data.examples import Example
from llmtune.text import printable

SHOWN = 3


def describe(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> str:
    key = "Loss falls on the text in ⟦ ⟧.\n\n" if any(example.targets for example in examples) else ""
    return key + "".join(f"⟦{text}⟧" if has_loss else text for text, has_loss in spans(examples, tokenizer))


def spans(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> Iterator[tuple[str, bool]]:
    """Yields pieces of printable text, and whether loss falls on each."""
    for example in examples:
        for sequence in example.sequences:
            labels = f", {sum(sequence.loss_mask)} trained" if example.targets else ""
            yield f"--- record {example.index}: {len(sequence.ids)} tokens{labels}\n", False
            pairs = zip(sequence.ids, sequence.loss_mask, strict=True)
            for has_loss, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
                text = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                yield printable(text), has_loss
            yield "\n\n", False
