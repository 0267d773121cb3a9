"""Brings other tools' adapters into the form in which llmtune loads and continues them."""

import dataclasses
import logging
import re

from transformers import PreTrainedConfig

from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.file_names import REWARD_HEAD
from llmtune.errors import UsageError
from llmtune.models.families.conversion import Conversion, Family
from llmtune.models.loading.lineage import Adapter
from llmtune.models.loading.locations import locate
from llmtune.models.loading.nesting import IN_PEFT, Nesting
from llmtune.models.loading.ptuning import read_ptuning
from llmtune.models.methods.stacking import is_stackable

logger = logging.getLogger(__name__)

_INNER = re.compile(r"\.(original_module|modules_to_save)\.")
_EMBEDDINGS = re.compile(
    r"\b(embed_tokens|wte|word_embeddings|lm_head|embed_in|embed_out)(\.base_layer)?\.weight$"
)


def as_loadable(
    adapters: list[Adapter],
    config: PreTrainedConfig,
    tokens: int,
    options: LoaderConfig,
    conversion: Conversion | None,
    nesting: Nesting | None,
    with_towers: bool = False,
) -> list[Adapter]:
    """Returns the adapters, followed by any P-tuning checkpoint. `tokens` is the tokenizer's size."""
    if conversion:
        adapters = [on_native_model(adapter, conversion.family, config) for adapter in adapters]
    if options.ptuning_checkpoint:
        adapters = [
            *adapters,
            read_ptuning(locate(options.ptuning_checkpoint, None, options), config, options),
        ]
    if nesting:
        adapters = [
            (on_whole_model if with_towers else on_language_model)(adapter, nesting) for adapter in adapters
        ]
    if options.has_value_head:
        adapters = list(map(without_head, adapters))
    rows = max(tokens, getattr(config.get_text_config(), "vocab_size", 0))
    return [with_embeddings_noted(without_copies(adapter), rows) for adapter in adapters]


def on_native_model(adapter: Adapter, family: Family, config: PreTrainedConfig) -> Adapter:
    """Converts a LoRA that was trained on a family's own code. A fused layer's parts all get its A."""
    if not any(map(family.is_original, adapter.keys)):
        return adapter
    lora, weights = adapter.config, {}
    if not is_stackable(lora, adapter.keys) or lora.rank_pattern or lora.alpha_pattern:
        raise UsageError(
            f"{adapter.at.name} was trained on the model's own code, and only a plain LoRA carries over."
        )
    stored = adapter.weights()
    for key in (key for key in stored if key.endswith(".lora_B.weight")):
        module = key.removeprefix(IN_PEFT).removesuffix(".lora_B.weight")
        for name, part in family.weights(f"{module}.lora_B", stored[key], config):
            weights[f"{IN_PEFT}{name}.weight"] = part
            weights[f"{IN_PEFT}{name.removesuffix('_B')}_A.weight"] = stored[key.replace("lora_B", "lora_A")]
    targets = {key.removeprefix(IN_PEFT).rpartition(".lora_")[0] for key in weights}
    return adapter.rewritten(
        dataclasses.replace(lora, target_modules=targets, layers_to_transform=None, layers_pattern=None),
        weights,
    )


def on_whole_model(adapter: Adapter, nesting: Nesting) -> Adapter:
    if not nesting.has_text_names(adapter.keys):
        return adapter
    return adapter.rewritten(*nesting.published(adapter.config, adapter.weights()))


def on_language_model(adapter: Adapter, nesting: Nesting) -> Adapter:
    if not any(map(nesting.is_published, adapter.keys)):
        return adapter
    config, weights = nesting.for_language_model(adapter.config, adapter.weights())
    if lost := len(adapter.keys) - len(weights):
        logger.warning("%d weights of %s are left out: no text reaches their modules.", lost, adapter.at.name)
    return adapter.rewritten(config, weights)


def without_head(adapter: Adapter) -> Adapter:
    """Turns a classifier's adapter into a language model's. The head is read apart from it."""
    if adapter.config.task_type != "SEQ_CLS":
        return adapter
    to_save = [name for name in adapter.config.modules_to_save or () if name not in ("score", "classifier")]
    config = dataclasses.replace(adapter.config, task_type="CAUSAL_LM", modules_to_save=to_save or None)
    return adapter.rewritten(
        config, {key: weight for key, weight in adapter.weights().items() if not REWARD_HEAD.fullmatch(key)}
    )


def without_copies(adapter: Adapter) -> Adapter:
    """peft saves resized embeddings under their inner names too, and does not read those again."""
    if not any(map(_INNER.search, adapter.keys)):
        return adapter
    weights = {key: weight for key, weight in adapter.weights().items() if not _INNER.search(key)}
    return adapter.rewritten(adapter.config, weights)


def with_embeddings_noted(adapter: Adapter, rows: int) -> Adapter:
    """Marks an adapter whose embeddings do not have the model's `rows`, or take the place of the base's."""
    found = {key: match for key in adapter.keys if (match := _EMBEDDINGS.search(key))}
    if not found:
        return adapter
    to_save = [name.rpartition(".")[2] for name in getattr(adapter.config, "modules_to_save", None) or ()]
    stored_rows = len(adapter.weights()[next(iter(found))])
    is_apart = stored_rows == rows and all(match[1] in to_save for match in found.values())
    return adapter if is_apart else dataclasses.replace(adapter, embedding_rows=stored_rows)
