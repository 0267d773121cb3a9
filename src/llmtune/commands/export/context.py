"""Has a run's hypernetwork write the plain adapter for one context."""

import dataclasses
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import save_file

from llmtune.commands.export.outputs import OutputGap, logprobs
from llmtune.commands.export.trained import Trained
from llmtune.commands.export.verification import require_close
from llmtune.errors import UsageError
from llmtune.models.hypernet.network import hypernet_of
from llmtune.models.loading.loader import load_base, load_frozen
from llmtune.models.loading.source import ModelSource
from llmtune.models.loading.vocabulary import generation_config
from llmtune.models.wrapper import FastPaths, ModelWrapper


@torch.no_grad()
def with_context(trained: Trained, file: str) -> ModelSource:
    """Returns the same model, with the file's adapter in the place of the hypernetwork."""
    source = trained.source
    if not source.contexts:
        raise UsageError("--context has no effect: the model has no hypernetwork.")
    context, (*earlier, last) = source.contexts.read_file(file), source.adapters
    lm = load_frozen(source, trained.placement, trained.dtype)
    hypernet, adapters = (
        hypernet_of(lm),
        ModelWrapper(lm, trained.placement, FastPaths()).read_context(context),
    )
    assert hypernet is not None
    config = dataclasses.replace(
        last.config, r=last.config.r * len(context), lora_alpha=last.config.lora_alpha * len(context)
    )
    plain = dataclasses.replace(last.rewritten(config, hypernet.as_lora(adapters)), hypernet=None)
    with hypernet.holding(adapters):
        expected = logprobs(lm, *trained.sequences)
    del lm
    written = Trained(dataclasses.replace(source, adapters=[*earlier, plain]), trained.config)
    require_close(OutputGap.between(expected, written.outputs("the written adapter")), trained.dtype)
    return written.source


def save_adapter(trained: Trained, folder: Path) -> dict[str, str]:
    """Saves and verifies that adapter in peft's format, and returns a description of it."""
    source = trained.source
    if len(source.adapters) > 1:
        raise UsageError("This hypernetwork goes on other adapters, so it can be exported only merged.")
    [adapter], base = source.adapters, source.base
    assert base is not None
    dataclasses.replace(
        adapter.config, base_model_name_or_path=base.name, revision=base.revision
    ).save_pretrained(folder)
    save_file(adapter.weights(), folder / adapter.file.name, {"format": "pt"})
    source.tokenizer.save_pretrained(folder)
    generation_config(source, []).save_pretrained(folder)
    expected = trained.outputs("the run")
    reloaded = PeftModel.from_pretrained(load_base(source, trained.placement, trained.dtype), folder)
    require_close(
        difference := OutputGap.between(expected, logprobs(reloaded, *trained.sequences)),
        torch.float32,
    )
    return {
        "model": trained.config.model_name_or_path,
        "type": f"LoRA of rank {adapter.config.r}",
        "difference": f"{difference}, between the reloaded adapter's log-probabilities and the run's",
    }
