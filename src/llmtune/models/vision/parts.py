"""Finds the vision tower and the projector of a multimodal model."""

from torch import nn
from transformers import PreTrainedModel

from llmtune.errors import UsageError
from llmtune.models.modules import text_modules


def image_parts(model: PreTrainedModel) -> tuple[dict[str, nn.Module], dict[str, nn.Module]]:
    """Returns the top modules of a multimodal model's vision tower and of its projector, by name."""
    names, text = {module: name for name, module in model.named_modules()}, text_modules(model).values()
    tower = model.get_encoder("image")
    beside = [child for child in model.base_model.children() if child is not tower and child not in text]
    mergers = [child for name, child in tower.named_children() if "merger" in name]  # Qwen's projector
    parts = (module if isinstance(module, nn.ModuleList) else [module] for module in (*beside, *mergers))
    projector = [module for part in parts for module in part if "audio" not in names[module]]
    tower_parts = [child for child in tower.children() if child not in mergers] if mergers else [tower]
    if tower is model:
        raise UsageError(
            f"transformers does not say which part of a {model.config.model_type} model reads images."
        )
    return {names[module]: module for module in tower_parts}, {names[module]: module for module in projector}


def image_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """Lists the weights outside the language model."""
    inside = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [weight for weight in model.parameters() if weight not in inside]
