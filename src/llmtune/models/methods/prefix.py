"""Implements P-tuning v2: trained keys and values, which every layer sees before each sequence."""

import itertools
from collections.abc import Sequence

import torch
from peft import PeftModel, PrefixTuningConfig, get_peft_model
from peft.tuners.cartridge.utils import prompt_embeddings_from_past_key_values
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from llmtune.core import compat
from llmtune.core.config.tuning_options import TuningConfig
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError, first_line
from llmtune.models.families import quirks_of
from llmtune.models.loading.lineage import Adapter, Start
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method

DEFAULT_LENGTH = 32
OPENING = (
    "Here is a conversation between a person and an assistant, who reads with care and answers well.\n\n"
)


class Prefix(Method):
    trains_adapter = True
    takes_images = False

    def __init__(self, config: TuningConfig, source: ModelSource) -> None:
        super().__init__(config, source)
        earlier, length = self.start.continued, config.pre_seq_len or DEFAULT_LENGTH
        self.prefix_length = earlier.config.num_virtual_tokens if earlier else length

    def plan_start(self, adapters: Sequence[Adapter]) -> Start:
        *earlier, last = adapters
        if last.config.peft_type != "PREFIX_TUNING":
            return Start(merged=adapters)
        if self.config.pre_seq_len not in (None, last.config.num_virtual_tokens):
            raise UsageError(f"--pre_seq_len must be {last.config.num_virtual_tokens}, as in {last.at.name}.")
        return Start(merged=earlier, continued=last)

    def apply(self, model: PreTrainedModel, token_ids: Sequence[int] = ()) -> PeftModel:
        """A new prefix starts as the keys and values of real text, because random ones ruin the model."""
        table = _read_in(model, self.source.tokenizer.encode(OPENING), self.prefix_length)
        return _add_prefix(model, table, self.config)

    def resume(self, model: PreTrainedModel) -> PeftModel:
        assert self.start.continued is not None
        return _add_prefix(model, self.start.continued.weights()["prompt_embeddings"], self.config)

    def describe(self, model: PeftModel) -> str:
        return f"a prefix of {self.prefix_length}{', projected' if self.config.prefix_projection else ''}"


def _add_prefix(model: PreTrainedModel, table: Tensor, options: TuningConfig) -> PeftModel:
    """Adds a prefix whose keys and values start as `table`, which has a row for each position."""
    length = len(table)
    settings = PrefixTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=length,
        prefix_projection=options.prefix_projection,
        encoder_hidden_size=max(2 * length, 256),  # wide enough to give any table exactly
    )
    adapted = get_peft_model(model, settings)
    encoder = adapted.prompt_encoder[adapted.active_adapter]
    with torch.no_grad():
        positions = torch.arange(length, device=model.device)
        if (present := encoder(positions)).shape != table.shape:
            raise UsageError("The prefix does not fit this model's keys and values.")
        if options.prefix_projection:
            features = encoder.transform[:-1](encoder.embedding(positions))
            encoder.transform[-1].weight += (features.pinverse() @ (table.to(present) - present)).T
        else:
            encoder.embedding.weight.copy_(table)
    return adapted


@torch.no_grad()
def _read_in(model: PreTrainedModel, ids: Sequence[int], length: int) -> Tensor:
    if quirks_of(model.config).other_layer_types:
        raise UsageError("--finetuning_type prefix needs a model whose layers all have attention.")
    inputs = torch.tensor([list(itertools.islice(itertools.cycle(ids), length))], device=model.device)
    cache = DynamicCache()  # with no config, so that no window cuts it
    try:
        with runnable(model):
            model(input_ids=inputs, use_cache=True, **compat.cache_keyword(cache))
        return prompt_embeddings_from_past_key_values(cache, num_virtual_tokens=length)
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(f"This model cannot take a prefix: {first_line(error)}") from None
