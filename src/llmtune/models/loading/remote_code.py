"""Works round what models' own code has kept from older releases of transformers."""

import inspect
from types import MethodType

from transformers import GenerationMixin, PreTrainedModel, PreTrainedTokenizerBase


def mend_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """An old `_pad` rejects `padding_side`, which is passed even when nothing is padded."""
    if "padding_side" not in inspect.signature(tokenizer._pad).parameters:
        tokenizer._pad = MethodType(PreTrainedTokenizerBase._pad, tokenizer)


def mend_model(model: PreTrainedModel) -> None:
    """A model's own `generate` may take other arguments, and sample in its own way."""
    if (
        isinstance(model, GenerationMixin)
        and getattr(model.generate, "__func__", None) is not GenerationMixin.generate
    ):
        model.generate = MethodType(GenerationMixin.generate, model)
