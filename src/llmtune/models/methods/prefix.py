"""P-tuning v2: trained keys and values, which every layer sees before each sequence."""

import itertools
from collections.abc import Sequence

import torch
from peft import PeftModel, PrefixTuningConfig, get_peft_model
from peft.tuners.cartridge.utils import prompt_embeddings_from_past_key_values
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from llmtune.config.options import PrefixOptions
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.lineage import Adapter
from llmtune.models.modules import other_layer_types

DEFAULT_LENGTH = 32
OPENING = (
    "Here is a conversation between a person and an assistant, who reads with care and answers well.\n\n"
)


def length_of(options: PrefixOptions, earlier: Adapter | None) -> int:
    return earlier.config.num_virtual_tokens if earlier else options.pre_seq_len or DEFAULT_LENGTH


def has_prefix(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


def prefix_length(model: PreTrainedModel | PeftModel) -> int:
    return model.active_peft_config.num_virtual_tokens if has_prefix(model) else 0


def add_prefix(
    model: PreTrainedModel, options: PrefixOptions, ids: Sequence[int], earlier: Adapter | None = None
) -> PeftModel:
    """It starts as the `earlier` one, or as the keys and values of `ids`: random ones ruin the model."""
    length = length_of(options, earlier)
    table = earlier.weights()["prompt_embeddings"] if earlier else _read_in(model, ids, length)
    settings = PrefixTuningConfig(
        task_type="CAUSAL_LM",
        num_virtual_tokens=length,
        prefix_projection=options.prefix_projection,
        encoder_hidden_size=max(2 * length, 256),  # wide enough to give any table exactly
    )
    adapted = get_peft_model(model, settings)
    encoder = adapted.prompt_encoder[adapted.active_adapter]
    with torch.no_grad():
        places = torch.arange(length, device=model.device)
        if (present := encoder(places)).shape != table.shape:
            raise UsageError("The prefix does not fit this model's keys and values.")
        if options.prefix_projection:
            features = encoder.transform[:-1](encoder.embedding(places))
            encoder.transform[-1].weight += (features.pinverse() @ (table.to(present) - present)).T
        else:
            encoder.embedding.weight.copy_(table)
    return adapted


@torch.no_grad()
def _read_in(model: PreTrainedModel, ids: Sequence[int], length: int) -> Tensor:
    if other_layer_types(model.config):
        raise UsageError("--finetuning_type prefix needs a model whose layers all have attention.")
    inputs = torch.tensor([list(itertools.islice(itertools.cycle(ids), length))], device=model.device)
    cache = DynamicCache()  # with no config, so that no window cuts it
    try:
        with runnable(model):
            model(input_ids=inputs, cache=cache, use_cache=True)
        return prompt_embeddings_from_past_key_values(cache, num_virtual_tokens=length)
    except (ValueError, TypeError, IndexError) as error:
        raise UsageError(f"This model cannot take a prefix: {first_line(error)}") from None
