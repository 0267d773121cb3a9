"""Turns on `--sequence_parallel_size` for each model on which it gives the results of one process."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers import PreTrainedConfig

from llmtune.core.config.options import Config
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError
from llmtune.models.families import quirks_of
from llmtune.models.kernels.comparison import logprobs_agree, problem_of
from llmtune.models.wrapper import ModelWrapper

logger = logging.getLogger(__name__)

_TOKENS_COMPARED = 32


def check_splitting(model: PreTrainedConfig, has_images: bool) -> None:
    """Refuses what is known before the weights load."""
    if problem := _problem_in(model):
        raise _refusal(model, problem)
    if has_images:
        raise UsageError("The data has images, which cannot go with --sequence_parallel_size.")


def split_sequences(model: ModelWrapper, auxiliary_models: Sequence[nn.Module], ids: Sequence[int]) -> None:
    """Refuses a trained model that fails the comparison on `ids`. A frozen one then stays unsplit."""
    if mesh.sequence.size == 1:
        return
    text = list(itertools.islice(itertools.cycle(ids), _TOKENS_COMPARED))
    for trained in filter(None, (model, model.critic)):
        if problem := _turn_on(trained, text, model.placement.device):
            raise _refusal(trained.config, problem)
    for frozen in auxiliary_models:
        problem = "it is not a language model"
        if isinstance(frozen, ModelWrapper):
            problem = _turn_on(frozen, text, model.placement.device)
        if problem:
            name = type(getattr(frozen, "lm", frozen)).__name__
            logger.warning("The frozen %s reads whole sequences in each process: %s.", name, problem)


def split_noise(config: Config, seed: int, device: torch.device) -> None:
    """Seeds the ranks of the sequence axis apart, or neighbouring tokens would all get the same noise."""
    has_noise = config.lora_dropout or not config.disable_dropout or config.trainer.get("neftune_noise_alpha")
    if has_noise and (rank := mesh.sequence.rank):
        (torch if device.type == "cpu" else torch.get_device_module(device)).manual_seed(seed + rank)


def _refusal(model: PreTrainedConfig, problem: str) -> UsageError:
    return UsageError(f"--sequence_parallel_size cannot go with this {model.model_type} model: {problem}.")


def _problem_in(model: PreTrainedConfig) -> str | None:
    quirks = quirks_of(model)
    if layer_types := quirks.other_layer_types:
        return f"it has {' and '.join(sorted(layer_types))} layers"
    return "it has ALiBi" if quirks.has_alibi else None


def _turn_on(model: ModelWrapper, ids: list[int], device: torch.device) -> str | None:
    """Returns the reason, if the model cannot be split."""
    if model.placement.device != device:
        return "it is on another device"
    if problem := _problem_in(model.config):
        return problem
    if not model.paths.kernels:
        return "its sequences cannot be packed"

    # The text is the policy's, and a reward model may have a smaller vocabulary.
    vocabulary, was_training = model.config.get_text_config().vocab_size, model.lm.training
    example = Example(0, [TokenSequence.labelled([token % vocabulary for token in ids])])
    with runnable(model):
        problem = problem_of(partial(_compare, model, example))
    model.lm.train(was_training)
    if not (problem := next(filter(None, mesh.gather(lambda: problem)), None)):
        model.paths = replace(model.paths, splits_sequences=True)
    return problem


@torch.no_grad()
def _compare(model: ModelWrapper, example: Example) -> None:
    dtype = model.placement.precision.compute
    whole, split = (
        ModelWrapper(model.lm, model.placement, replace(model.paths, splits_sequences=splits))
        for splits in (False, True)
    )
    expected, found = (version.infer([example], example.tokens)[0].logprobs for version in (whole, split))
    if not logprobs_agree(found, expected, dtype):
        raise ArithmeticError("split and whole sequences gave different results")
