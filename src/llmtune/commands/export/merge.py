"""Merges a run's adapters into its base, and saves the result. A reward run becomes a standard classifier."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from llmtune.commands.export.outputs import CHATS
from llmtune.commands.export.tokenizer_files import ancestors, save_tokenizer
from llmtune.commands.export.trained import Trained
from llmtune.core import compat, console
from llmtune.core.file_names import PROCESSOR_FILES
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.distributed.precision import cast
from llmtune.errors import UsageError
from llmtune.models.loading.adapters import merge_layer, merged
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.spare import spare_weights, stored_weights
from llmtune.models.loading.vocabulary import fit_vocabulary, generation_config
from llmtune.models.shards import Shards, save_configs

logger = logging.getLogger(__name__)

_NEW_PAD = "<|pad|>"


def save_merged(trained: Trained, dtype: torch.dtype, folder: Path) -> None:
    """Merges and writes what lies outside the layers first, and then one layer at a time."""
    source = trained.source
    layered, model = trained.load()
    with layered.without_layers():
        model = _ready_to_save(merged(model) if isinstance(model, PeftModel) else model, trained, dtype)
        outside = compat.without_tied_copies(model)
    # The layers have other paths in a classifier.
    paths = {module: path for path, module in model.named_modules()}

    # Buffers stay as they are: a router's bias needs fp32, and a limit may be infinite.
    buffers = {name for name, _ in model.named_buffers()}
    stored = stored_weights(source)
    wider = _wider_than_the_rest(stored, dtype, trained.stored_dtype)

    def as_stored(state: Mapping[str, Tensor], layer: nn.Module | None = None) -> dict[str, Tensor]:
        prefix = f"{paths[layer]}." if layer else ""
        typed = {prefix + name: tensor for name, tensor in state.items()}
        for name in sorted(typed.keys() - buffers):
            typed[name] = _rounded(name, typed[name], dtype)
        renamed = revert_weight_conversion(model, typed)
        return renamed | {name: _unrounded(renamed[name], wider[name]) for name in renamed.keys() & wider}

    def write(tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            shards.write(name, tensor)
            advance(tensor.nbytes / shards.size)

    prefixes = _quantized_towers(model, source)
    towers = as_stored({name: outside.pop(name) for name in list(outside) if name.startswith(prefixes)})
    towers |= {name: stored[name].to(towers[name].dtype) for name in towers.keys() & stored}
    unchanged = towers | ({} if source.gives_scores else spare_weights(source))
    plan = unchanged | as_stored({name: tensor.to("meta") for name, tensor in outside.items()})
    for path, layer in layered.layers.items():
        plan |= as_stored(layered.shapes[path], layer)
    shards = Shards(folder, plan, trained.config.export_size * 1e9)
    with console.task("Merging and writing the weights") as advance:
        write(unchanged | as_stored(outside))
        for path in layered.layers:
            with layered.holding(path) as layer:
                merge_layer(layer)
                write(as_stored(layer.state_dict(), layer))
    assert not shards.unwritten, shards.unwritten
    save_configs(model, folder, dtype)
    save_tokenizer(source, folder)
    save_processor(source, folder)


def _wider_than_the_rest(stored: Mapping[str, Tensor], *dtypes: torch.dtype) -> dict[str, Tensor]:
    """Returns the few weights that a 16-bit base keeps in fp32, such as the decay rates of Qwen3.5."""
    floats = {name: weight for name, weight in stored.items() if weight.is_floating_point()}
    largest = max(floats.values(), key=Tensor.numel, default=torch.empty(0))
    width = max(dtype.itemsize for dtype in (*dtypes, largest.dtype))
    return {name: weight for name, weight in floats.items() if weight.dtype.itemsize > width}


def _unrounded(weight: Tensor, stored: Tensor) -> Tensor:
    """Returns the stored weight, if only rounding has changed it."""
    is_untrained = not weight.is_meta and stored.to(weight).equal(weight)
    return stored if is_untrained else weight.to(stored.dtype)


def _quantized_towers(model: PreTrainedModel, source: ModelSource) -> tuple[str, ...]:
    """Returns the prefixes of the parts beside the language model that were quantized, and not trained."""
    if not (source.quantization and source.images):
        return ()
    base, trained = model.base_model, [key for adapter in source.adapters for key in adapter.keys]
    parts = (name for name, part in base.named_children() if part is not base.get_decoder())
    prefixes = (f"{model.base_model_prefix}.{name}." for name in parts)
    return tuple(prefix for prefix in prefixes if not any(prefix in key for key in trained))


def _rounded(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Refuses a weight that is not finite. The extremes tell, and need no second tensor of that size."""
    if not weight.is_floating_point():
        return weight
    weight = weight.to(dtype)
    if weight.numel() and not weight.is_meta and not torch.stack(weight.aminmax()).isfinite().all():
        kind = str(dtype).removeprefix("torch.")
        raise UsageError(f"The export is not kept: {name} is not finite in {kind}.")
    return weight


def _ready_to_save(model: PreTrainedModel, trained: Trained, dtype: torch.dtype) -> PreTrainedModel:
    source = trained.source
    cast(model.parameters(), dtype)
    if source.is_classifier:
        return model
    model.generation_config = generation_config(source, [])
    if stops := source.stops:  # some servers read them here
        model.config.eos_token_id = stops if len(stops) > 1 else stops[0]
    return _as_classifier(model, trained) if trained.is_reward else model


def save_processor(source: ModelSource, folder: Path) -> None:
    if not (images := source.images):  # a model may have one all the same, as Phi-4-multimodal does
        for name in () if source.nesting else PROCESSOR_FILES:
            files = (find_file(at, name, source.options) for at in ancestors(source))
            if file := next(filter(None, files), None):
                shutil.copyfile(file, folder / name)
        return
    images.save(folder)
    if images.scales_first:
        flags = " and ".join(f"--{name} {value}" for name, value in images.bounds.items())
        logger.warning(
            "This model's processor has no place for %s. Scale images before a server gets them.", flags
        )


def _as_classifier(lm: PreTrainedModel, trained: Trained) -> PreTrainedModel:
    """Builds the classifier, and sets up the tokenizer so that it reads the score where the run did."""
    head, renderer, tokenizer = trained.value_head(lm), trained.renderer, trained.renderer.tokenizer
    _choose_pad(tokenizer, renderer)
    fit_vocabulary(lm, tokenizer)
    if closing := renderer.closing:
        end = tokenizer.decode(closing)
        logger.info("The template now closes a finished chat with %s, where the score is read.", end)
        tokenizer.chat_template += "{{- '' if add_generation_prompt else " + repr(end) + " -}}"

    config = lm.config
    config.num_labels, config.pad_token_id = 1, tokenizer.pad_token_id
    config.get_text_config().pad_token_id = tokenizer.pad_token_id
    vars(config).pop("normalize_reward", None)  # OpenRLHF's, which the head includes by now
    vars(config).pop("llmtune_score_stats", None)  # of the model that the run began from
    if head.score_stats:  # with which PPO normalises the scores
        config.llmtune_score_stats = list(head.score_stats)
    if head.bias:
        logger.info("The head has a bias, so the export is a token classifier. Read its last token's score.")
        config.token_classification_bias = True
    try:
        with torch.device("meta"):
            classifier = trained.exported_kind.from_config(config, trust_remote_code=False)
    except ValueError:
        classifier = None
    score = getattr(classifier, "score", None) or getattr(classifier, "classifier", None)
    if not isinstance(score, nn.Linear) or (score.bias is not None) != bool(head.bias):
        form = "with a bias" if head.bias else "of the usual form"
        raise UsageError(f"transformers has no classifier {form} for a {config.model_type} model.")
    setattr(classifier, classifier.base_model_prefix, lm.base_model)
    score.weight = nn.Parameter(head.weight.detach().to(lm.device, lm.dtype))
    if head.bias:
        score.bias = nn.Parameter(score.weight.new_tensor([head.bias]))
    return classifier


def _choose_pad(tokenizer: PreTrainedTokenizerBase, renderer: ChatRenderer) -> None:
    """A classifier scores the last token that is not padding, which must be the chat's own last."""
    in_use = {*renderer.stops, *renderer.ended(CHATS[0]), None}
    if tokenizer.pad_token_id in in_use:
        tokenizer.add_special_tokens(
            {"pad_token": _NEW_PAD if tokenizer.unk_token_id in in_use else tokenizer.unk_token}
        )
        logger.info("The pad token is now %s, since it may not be one that ends a chat.", tokenizer.pad_token)
