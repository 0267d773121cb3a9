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
from llmtune.models.hypernet.adapter import HypernetAdapter
from llmtune.models.hypernet.network import Hypernet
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
    network = lm.hypernet
    assert isinstance(last, HypernetAdapter) and isinstance(network, Hypernet)
    with network.conditioned_on(ModelWrapper(lm, trained.placement, FastPaths()), context):
        plain = last.written_by(network, len(context))
        expected = logprobs(lm, *trained.sequences)
    del lm, network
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
