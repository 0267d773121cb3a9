"""Loads Baichuan's 7B models as transformers' `llama`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.nn.functional import normalize
from transformers import (
    GenerationConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.chat.templates import built_in
from llmtune.models.families.conversion import Family
from llmtune.models.loading.locations import Location, find_file, read_json

_SECOND_VOCABULARY = 125696
_ROLES = ["<reserved_106>", "<reserved_107>"]
_UNCHANGED = (
    "self_attn.o_proj",
    "mlp.gate_proj",
    "mlp.up_proj",
    "mlp.down_proj",
    "input_layernorm",
    "post_attention_layernorm",
)


class Baichuan(Family):
    model_type, native_type, layers = "baichuan", "llama", "model.layers"
    outer_modules: ClassVar = {name: name for name in ("model.embed_tokens", "model.norm", "lm_head")}
    layer_modules: ClassVar = {
        "self_attn.W_pack": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        **{name: [name] for name in _UNCHANGED},
    }

    @classmethod
    def takes(cls, stored: Mapping[str, Any]) -> bool:
        """The 13B models have ALiBi instead of positions, which `llama` cannot express."""
        return super().takes(stored) and "max_position_embeddings" in stored

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        super().__init__(stored, at, options)
        self.require(quantization_config=None, hidden_act="silu", tie_word_embeddings=False)
        code = find_file(at, "modeling_baichuan.py", options)  # it is read, never run
        self.is_second = (
            b"NormHead" in code.read_bytes() if code else stored["vocab_size"] == _SECOND_VOCABULARY
        )

    def config(self) -> LlamaConfig:
        sizes = ("vocab_size", "hidden_size", "intermediate_size", "max_position_embeddings")
        same = (*sizes, "num_hidden_layers", "num_attention_heads", "rms_norm_eps")
        return LlamaConfig(architectures=["LlamaForCausalLM"], **{name: self.stored[name] for name in same})

    def tokenizer(self) -> PreTrainedTokenizerBase:
        is_chat = self.is_second and "user_token_id" in read_json(
            self.at, "generation_config.json", self.options
        )
        backend = self.sentencepiece_backend()
        backend.add_special_tokens(["<unk>", "<s>", "</s>", *(_ROLES if self.is_second else [])])
        names = {"unk_token": "<unk>", "pad_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
        template = built_in("baichuan2") if is_chat else None
        return TokenizersBackend(tokenizer_object=backend, chat_template=template, **names)

    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
        return GenerationConfig(eos_token_id=tokenizer.eos_token_id, **self.sampling())

    def weights(self, name: str, weight: Tensor, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
        if self.is_second and name == "lm_head.weight":  # the original does this in every pass
            weight = normalize(weight.float()).to(weight.dtype)
        return super().weights(name, weight, config)
