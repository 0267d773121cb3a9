"""Defines the network that reads a context and writes a LoRA.

It is a part of a PEFT model whose own LoRA is blank and switched off. That LoRA says which layers are
adapted, at what rank and scale, so a run is stored and found as any adapter is.
"""

import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import layer_norm, scaled_dot_product_attention

from llmtune.core.file_names import HYPERNET
from llmtune.data.batches import Collate, Contexts, TokenBatch, pack, pad
from llmtune.data.examples import Context
from llmtune.models.extension import TrainedExtension
from llmtune.models.modules import decoder_layers, without_peft
from llmtune.models.wrapper import ModelWrapper

_DEPTHS = (0.0, 0.25, 0.5, 0.75)  # of the layers whose inputs are read
_BLOCKS, _HEAD_SIZE, _EPSILON = 2, 32, 1e-4


class HypernetShape(NamedTuple):
    size: int
    chunk_len: int


class Adapters(NamedTuple):
    """Holds the adapters of several contexts side by side in rank. Each chunk adds some ranks."""

    factors: list[tuple[Tensor, Tensor]]  # for each target, A [ranks, in] and the transposed B [ranks, out]
    owners: Tensor  # [ranks], the context that each belongs to


class Hypernet(TrainedExtension):
    """Each of `rank` learned queries attends to a chunk's activations, and gives one rank of every target."""

    def __init__(self, model: PeftModel, shape: HypernetShape) -> None:
        super().__init__()
        lora, size = model.active_peft_config, shape.size
        layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
        self.shape, self.targets, self.scale = shape, list(layers), lora.lora_alpha / lora.r
        self.inlet = nn.Linear(len(_DEPTHS) * model.get_input_embeddings().embedding_dim, size)
        self.queries = nn.Parameter(0.2 * torch.randn(lora.r, size))  # small beside what they read
        # Not lists, which the rest of llmtune would take for the model's layers.
        self.blocks = nn.ModuleDict({str(number): _Block(size) for number in range(_BLOCKS)})
        self.heads = nn.ModuleDict(
            {
                str(number): _Head(size, lora.r, layer.in_features, layer.out_features)
                for number, layer in enumerate(layers.values())
            }
        )
        self._adapters: Adapters | None = None  # they stay for the backward pass, which may run layers again
        self._mask: Tensor | None = None
        self._is_conditioned = False

    def attach(self, model: PeftModel) -> "Hypernet":
        """Makes the model take the keyword `contexts`. Without it, the model is its frozen base."""
        model.base_model.disable_adapter_layers()
        model.hypernet = self.to(model.device)
        model.register_forward_pre_hook(self._before_pass, with_kwargs=True)
        for number, name in enumerate(self.targets):
            model.get_submodule(name).base_layer.register_forward_hook(partial(self._adapt, number))
        return self

    def forward(self, states: Tensor, is_real: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Takes states [chunks, tokens, depths x hidden], and gives the factors for all the chunks."""
        # A model's few huge dimensions would drown the others, so each is scaled by its size in the chunk.
        weights = (is_real / is_real.sum(1, keepdim=True))[..., None]
        states = states * ((weights * states.square()).sum(1, keepdim=True) + _EPSILON).rsqrt()
        tokens = self.inlet(states.to(self.queries.dtype))
        tokens = _normed(tokens) + _sinusoids(*tokens.shape[1:]).to(tokens)
        latents = self.queries.expand(len(states), -1, -1)
        for block in self.blocks.values():
            latents = block(latents, tokens, is_real)
        latents = _normed(latents)
        return [head(latents) for head in self.heads.values()]

    def _read(self, model: PeftModel, contexts: Contexts, inputs: dict[str, Any]) -> Adapters:
        """Runs the frozen model on the chunks, whose keywords are `inputs`, and writes their adapters."""
        self._adapters, layers, states = None, decoder_layers(without_peft(model)), list[Tensor]()

        def catch(_: nn.Module, args: tuple[Tensor, ...], keywords: dict[str, Any]) -> None:
            hidden = (args[0] if args else keywords["hidden_states"]).flatten(0, 1)
            states.append(_normed(hidden.float()).to(contexts.token_indices.device)[contexts.token_indices])

        with torch.no_grad(), ExitStack() as hooks:
            for depth in _DEPTHS:
                hooks.enter_context(
                    layers[int(depth * len(layers))].register_forward_pre_hook(catch, with_kwargs=True)
                )
            without_peft(model).get_decoder()(**inputs, use_cache=False)
        factors = self(torch.cat(states, dim=2), contexts.token_indices >= 0)
        return Adapters(
            factors, contexts.owners.repeat_interleave(len(factors[0][0]) // len(contexts.owners))
        )

    def inputs(self, model: ModelWrapper, batch: TokenBatch) -> dict[str, Any]:
        return {"contexts": (batch.contexts, model.inputs(batch.contexts.chunks))} if batch.contexts else {}

    @contextmanager
    def conditioned_on(self, model: ModelWrapper, context: Context) -> Iterator[None]:
        collate: Collate = partial(pack, span=model.span) if model.paths.kernels else pad
        contexts = Contexts.of([context], collate).to(model.placement.device)
        with torch.no_grad(), model.eval().fast_paths(), model.autocast():
            self._adapters = self._read(model.lm, contexts, model.inputs(contexts.chunks))
        self._mask, self._is_conditioned = None, True
        try:
            yield
        finally:
            self._adapters, self._is_conditioned = None, False

    def as_lora(self) -> dict[str, Tensor]:
        """Returns the adapter under peft's key names. Call this inside `conditioned_on`."""
        assert self._adapters is not None
        weights: dict[str, Tensor] = {}
        for name, (down, up) in zip(self.targets, self._adapters.factors, strict=True):
            weights |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up.T}
        return weights

    def train(self, mode: bool = True) -> "Hypernet":
        if not self._is_conditioned:
            self._adapters = None
        return super().train(mode)

    def save(self, folder: Path) -> None:
        weights = {name: weight.detach().cpu().contiguous() for name, weight in self.named_parameters()}
        save_file(weights, folder / HYPERNET, {"shape": json.dumps(self.shape._asdict())})

    def load(self, folder: Path) -> None:
        self.load_state_dict(load_file(folder / HYPERNET))

    def _before_pass(
        self, model: PeftModel, args: Any, keywords: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        if "contexts" in keywords:
            contexts, inputs = keywords.pop("contexts")
            self._adapters = self._read(model, contexts, inputs)
            self._mask = contexts.of_tokens.reshape(-1, 1) == self._adapters.owners
        elif not self._is_conditioned:
            self._adapters = None
        return args, keywords

    def _adapt(self, number: int, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if not self._adapters:
            return output
        down, up = (factor.to(output) for factor in self._adapters.factors[number])
        low = args[0].flatten(0, -2).to(down.dtype) @ down.T * self.scale
        low = low if self._mask is None else low * self._mask.to(low.device)
        return output + (low @ up).view(output.shape)


class _Block(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.query, self.key_value, self.out = (
            nn.Linear(size, size),
            nn.Linear(size, 2 * size),
            nn.Linear(size, size),
        )
        self.mlp = nn.Sequential(nn.Linear(size, 4 * size), nn.GELU(), nn.Linear(4 * size, size))
        for layer in (self.query, self.key_value, self.out):  # so that the queries start on different tokens
            nn.init.normal_(layer.weight, std=size**-0.5)

    def forward(self, latents: Tensor, tokens: Tensor, is_real: Tensor) -> Tensor:
        parts = (self.query(_normed(latents)), *self.key_value(tokens).chunk(2, dim=2))
        query, key, value = (part.unflatten(2, (-1, _HEAD_SIZE)).transpose(1, 2) for part in parts)
        seen = scaled_dot_product_attention(query, key, value, is_real[:, None, None])
        latents = latents + self.out(seen.transpose(1, 2).flatten(2))
        return latents + self.mlp(_normed(latents))


class _Head(nn.Module):
    """A starts as LoRA's usual random one and B as zero, whatever the context."""

    def __init__(self, size: int, rank: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = nn.Parameter(torch.empty(rank, inputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.weight = nn.Parameter(torch.zeros(inputs + outputs, size))

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        # Adam moves every weight about equally far, so a wider network would otherwise take longer steps.
        written, inputs = latents @ self.weight.T / math.sqrt(latents.shape[2]), self.down.shape[1]
        return (self.down + written[..., :inputs] / math.sqrt(inputs)).flatten(0, 1), written[
            ..., inputs:
        ].flatten(0, 1)


def _normed(states: Tensor) -> Tensor:
    return layer_norm(states, states.shape[-1:])


def _sinusoids(length: int, size: int) -> Tensor:
    angles = torch.arange(length)[:, None] * 10_000 ** -torch.linspace(0, 1, size // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1)
