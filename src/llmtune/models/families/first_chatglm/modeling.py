"""Implements the first ChatGLM-6B, which transformers lacks. See Du et al. (2022), arxiv.org/abs/2103.10360.

Its modules have the published names, so that weights and adapters carry over in both directions.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, scaled_dot_product_attention
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Cache,
    DynamicCache,
    GenerationMixin,
    GradientCheckpointingLayer,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_outputs import CausalLMOutputWithPast

from llmtune.core import compat

_RESIDUAL_SCALE = (2 * 28) ** 0.5  # DeepNorm's, for 28 layers, whatever the config says


class FirstGlmConfig(PreTrainedConfig):
    model_type = "llmtune_chatglm"

    vocab_size: int = 130528
    hidden_size: int = 4096
    intermediate_size: int = 16384
    num_hidden_layers: int = 28
    num_attention_heads: int = 32
    max_position_embeddings: int = 2048
    layer_norm_eps: float = 1e-5
    sop_token_id: int = 130004  # it starts the completion, right after [gMASK]
    tie_word_embeddings: bool = True
    published: dict[str, Any] | None = None  # the location of the original, whose code an export takes


class _Layer(GradientCheckpointingLayer):
    def __init__(self, config: FirstGlmConfig, index: int) -> None:
        super().__init__()
        size, inner = config.hidden_size, config.intermediate_size
        self.index, self.heads = index, config.num_attention_heads
        self.input_layernorm = nn.LayerNorm(size, config.layer_norm_eps)
        self.attention = nn.ModuleDict(
            {"query_key_value": nn.Linear(size, 3 * size), "dense": nn.Linear(size, size)}
        )
        self.post_attention_layernorm = nn.LayerNorm(size, config.layer_norm_eps)
        self.mlp = nn.ModuleDict(
            {"dense_h_to_4h": nn.Linear(size, inner), "dense_4h_to_h": nn.Linear(inner, size)}
        )

    def forward(self, hidden: Tensor, angles: Tensor, mask: Tensor, cache: Cache | None) -> Tensor:
        hidden = self.input_layernorm(hidden)
        heads = self.attention["query_key_value"](hidden).unflatten(2, (self.heads, 3, -1))
        query, key, value = heads.transpose(1, 2).unbind(3)
        query, key = _rotated(query, angles), _rotated(key, angles)
        if cache is not None:
            key, value = cache.update(key, value, self.index)
        attended = (
            scaled_dot_product_attention(query, key.to(query), value.to(query), mask)
            .transpose(1, 2)
            .flatten(2)
        )
        hidden = self.post_attention_layernorm(_RESIDUAL_SCALE * hidden + self.attention["dense"](attended))
        inner = gelu(self.mlp["dense_h_to_4h"](hidden), approximate="tanh")
        return _RESIDUAL_SCALE * hidden + self.mlp["dense_4h_to_h"](inner)


def _rotated(states: Tensor, angles: Tensor) -> Tensor:
    """Turns each half of a head by one of the two positions. `angles` is [batch, 1, tokens, 2, pairs]."""
    first, second = states.unflatten(3, (2, 2, -1)).unbind(4)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([first * cos - second * sin, second * cos + first * sin], dim=4).flatten(3).to(states)


class FirstGlmForCausalLM(PreTrainedModel, GenerationMixin):
    """The prompt attends both ways, and the tokens from <sop> on are causal. Without <sop>, all are."""

    config_class, base_model_prefix, supports_gradient_checkpointing = FirstGlmConfig, "transformer", True
    _supports_sdpa = True
    _no_split_modules: ClassVar = ["_Layer"]
    _tied_weights_keys: ClassVar = {"lm_head.weight": "transformer.word_embeddings.weight"}

    def __init__(self, config: FirstGlmConfig) -> None:
        super().__init__(config)
        self.transformer: Any = nn.Module()
        self.transformer.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.transformer.layers = nn.ModuleList(
            _Layer(config, index) for index in range(config.num_hidden_layers)
        )
        self.transformer.final_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.transformer.word_embeddings

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.transformer.word_embeddings = value

    def prepare_inputs_for_generation(self, input_ids: Tensor, *others: Any, **kwargs: Any) -> dict[str, Any]:
        """A step gets the earlier ids too, because its positions depend on where the prompt ended."""
        return super().prepare_inputs_for_generation(input_ids, *others, **kwargs) | {"all_ids": input_ids}

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        all_ids: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int = 0,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        ids, new, cache = (
            input_ids if all_ids is None else all_ids,
            input_ids.shape[1],
            compat.cache_in(others),
        )
        cache = DynamicCache() if cache is None and use_cache else cache
        prefix = new - ids.shape[1] + (0 if cache is None else cache.get_seq_length())
        is_real = torch.ones_like(ids) if attention_mask is None else attention_mask[:, -ids.shape[1] :]
        angles, mask = self._angles_and_mask(ids, is_real.bool(), new)
        hidden, mask = self.transformer.word_embeddings(input_ids), pad(mask, (prefix, 0), value=True)
        for layer in self.transformer.layers:
            hidden = layer(hidden, angles, mask, cache)
        hidden = self.transformer.final_layernorm(hidden)
        logits = self.lm_head(hidden[:, -logits_to_keep:])
        return CausalLMOutputWithPast(logits=logits, hidden_states=(hidden,), **compat.cache_keyword(cache))

    def _angles_and_mask(self, ids: Tensor, is_real: Tensor, new: int) -> tuple[Tensor, Tensor]:
        """Returns the `new` last tokens' angles, and their mask [batch, 1, new, tokens]."""
        is_sop = (ids == self.config.sop_token_id) & is_real
        in_prompt = (is_sop.cumsum(1) == 0) & is_sop.any(1, keepdim=True) & is_real
        # A completion's tokens all have the position of [gMASK], and count from 1 in the second dimension.
        positions = torch.stack(
            [(in_prompt.cumsum(1) - 1).clamp(min=0), (is_real & ~in_prompt).cumsum(1)], dim=2
        )
        pairs = self.config.hidden_size // self.config.num_attention_heads // 4
        frequencies = (
            (10_000 ** -(torch.arange(pairs, device=ids.device) / pairs)).half().float()
        )  # as published
        indices = torch.arange(ids.shape[1], device=ids.device)
        sees = ((indices[-new:, None] >= indices) | in_prompt[:, None]) & is_real[:, None]
        sees |= indices[-new:, None] == indices  # so that padding has a key too
        return positions[:, None, -new:, :, None] * frequencies, sees[:, None]


AutoConfig.register(FirstGlmConfig.model_type, FirstGlmConfig)
AutoModelForCausalLM.register(FirstGlmConfig, FirstGlmForCausalLM)
