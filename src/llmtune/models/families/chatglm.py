"""Loads ChatGLM2 and ChatGLM3 as transformers' `glm`."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from tokenizers import processors
from torch import Tensor
from transformers import GenerationConfig, GlmConfig, PreTrainedTokenizerBase, TokenizersBackend
from transformers.models.glm.modeling_glm import GlmRotaryEmbedding, apply_rotary_pos_emb

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.chat.templates import built_in
from llmtune.errors import UsageError
from llmtune.models.families.conversion import Family
from llmtune.models.families.quirks import Quirks
from llmtune.models.loading.locations import Location, find_file

logger = logging.getLogger(__name__)

# The originals are spelt sop and eop, but as added tokens those would be found inside words.
_COMMANDS = ["[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"]
_ROLES = ["<|system|>", "<|user|>", "<|assistant|>", "<|observation|>"]
_OPENING = ["[gMASK]", "<sop>"]
_GLM4_VOCABULARY = 151552


class ChatGlm(Family):
    model_type, native_type, layers = "chatglm", "glm", "transformer.encoder.layers"
    outer_modules: ClassVar = {
        "transformer.embedding.word_embeddings": "model.embed_tokens",
        "transformer.encoder.final_layernorm": "model.norm",
        "transformer.output_layer": "lm_head",
    }
    layer_modules: ClassVar = {
        "self_attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attention.dense": ["self_attn.o_proj"],
        "mlp.dense_h_to_4h": ["mlp.gate_up_proj"],
        "mlp.dense_4h_to_h": ["mlp.down_proj"],
        "input_layernorm": ["input_layernorm"],
        "post_attention_layernorm": ["post_attention_layernorm"],
    }

    @classmethod
    def takes(cls, stored: Mapping[str, Any]) -> bool:
        return super().takes(stored) and "inner_hidden_size" not in stored

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        super().__init__({"multi_query_attention": False, **stored}, at, options)
        if stored.get("padded_vocab_size") == _GLM4_VOCABULARY:
            raise UsageError(f"{at.name} is GLM-4 in its original layout. Use its release that ends in -hf.")
        self.require(rmsnorm=True, post_layer_norm=True, apply_residual_connection_post_layernorm=False)
        self.require(multi_query_attention=True, add_bias_linear=False, quantization_bit=0, pre_seq_len=None)
        self.version = self._find_version()
        logger.info("%s is read as ChatGLM%d.", at.name, self.version)

    def config(self) -> GlmConfig:
        stored, ratio = self.stored, float(self.stored.get("rope_ratio", 1))
        rope = {"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 0.5}
        if ratio != 1:  # the long-context releases: version 2 divides the positions, and 3 multiplies theta
            rope |= (
                {"rope_type": "linear", "factor": ratio} if self.version == 2 else {"rope_theta": 1e4 * ratio}
            )
        return GlmConfig(
            architectures=["GlmForCausalLM"],
            vocab_size=stored["padded_vocab_size"],
            hidden_size=stored["hidden_size"],
            intermediate_size=stored["ffn_hidden_size"],
            num_hidden_layers=stored["num_layers"],
            num_attention_heads=stored["num_attention_heads"],
            num_key_value_heads=stored["multi_query_group_num"],
            head_dim=stored["kv_channels"],
            rms_norm_eps=stored["layernorm_epsilon"],
            max_position_embeddings=stored["seq_length"],
            attention_bias=stored.get("add_qkv_bias", False),
            rope_parameters=rope,
            pad_token_id=0,
            eos_token_id=2,
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        backend = self.sentencepiece_backend()
        added = _COMMANDS + _ROLES if self.version == 3 else _COMMANDS
        backend.add_special_tokens(["<unk>", "<s>", "</s>", *added])
        backend.post_processor = processors.TemplateProcessing(
            single=[*_OPENING, "$A"],
            special_tokens=[(token, backend.token_to_id(token)) for token in _OPENING],
        )
        return TokenizersBackend(
            tokenizer_object=backend,
            unk_token="<unk>",
            pad_token="<unk>",
            eos_token="</s>",
            chat_template="".join(_OPENING) + built_in(f"chatglm{self.version}"),
        )

    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
        stops = ["</s>", "<|user|>", "<|observation|>"] if self.version == 3 else ["</s>"]
        return GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops))

    def _find_version(self) -> int:
        """The configs are alike, but only version 3's tokenizer has roles. Its code is read, never run."""
        code, settings = (
            find_file(self.at, name, self.options)
            for name in ("tokenization_chatglm.py", "tokenizer_config.json")
        )
        if any(file and b"<|user|>" in file.read_bytes() for file in (code, settings)):
            return 3
        for name in (self.stored.get("_name_or_path", ""), self.at.name):
            for version in (3, 2):
                if f"glm{version}" in name.lower():
                    return version
        return 2 if code else 3


class GlmQuirks(Quirks):
    model_type, takes_ptuning = ChatGlm.native_type, True

    def adjust_ptuning_keys(self, keys: Tensor) -> None:
        """ChatGLM counts the text's positions from 0, and peft from the prefix's end. RoPE is relative."""
        cos, sin = GlmRotaryEmbedding(self.config)(keys, torch.tensor([[len(keys)]]))
        keys.copy_(apply_rotary_pos_emb(keys, keys, cos, sin)[1])
