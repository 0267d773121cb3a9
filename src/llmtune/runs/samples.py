"""Training examples as the model sees them, in text."""

import itertools
import re
from collections.abc import Iterator, Sequence

from transformers import PreTrainedTokenizerBase

from llmtune.data.sequences import Example

SHOWN = 3
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out the characters that a terminal would take as commands."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def describe(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> str:
    key = ["Loss falls on the text in ⟦ ⟧."] * any(example.targets for example in examples)
    return printable("\n\n".join([*key, *_sections(examples, tokenizer)]) + "\n")


def _sections(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for example in examples:
        for sequence in example.sequences:
            text = f"--- row {example.row}: {len(sequence.ids)} tokens"
            text += f", {sum(sequence.trained)} trained\n" if example.targets else "\n"
            pairs = zip(sequence.ids, sequence.trained, strict=True)
            for trained, run in itertools.groupby(pairs, key=lambda pair: pair[1]):
                part = tokenizer.decode([token for token, _ in run], clean_up_tokenization_spaces=False)
                text += f"⟦{part}⟧" if trained else part
            yield text
