"""Loads the first generation of Qwen as transformers' `qwen2`."""

import base64
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from tokenizers import normalizers
from transformers import GenerationConfig, PreTrainedTokenizerBase, Qwen2Config, TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.chat.templates import built_in
from llmtune.errors import UsageError
from llmtune.models.families.conversion import Family
from llmtune.models.loading.locations import Location, need_file, read_json

_END, _TURN_START, _TURN_END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_SPECIAL = [_END, _TURN_START, _TURN_END, *(f"<|extra_{number}|>" for number in range(205))]
# The first release of the 7B model had these names.
_EARLY_NAMES = {
    "n_embd": "hidden_size",
    "n_head": "num_attention_heads",
    "n_layer": "num_hidden_layers",
    "ffn_hidden_size": "intermediate_size",
}


class Qwen(Family):
    model_type, native_type, layers = "qwen", "qwen2", "transformer.h"
    outer_modules: ClassVar = {
        "transformer.wte": "model.embed_tokens",
        "transformer.ln_f": "model.norm",
        "lm_head": "lm_head",
    }
    layer_modules: ClassVar = {
        "attn.c_attn": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "attn.c_proj": ["self_attn.o_proj"],
        "mlp.w1": ["mlp.up_proj"],
        "mlp.w2": ["mlp.gate_proj"],
        "mlp.c_proj": ["mlp.down_proj"],
        "ln_1": ["input_layernorm"],
        "ln_2": ["post_attention_layernorm"],
    }

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        super().__init__({_EARLY_NAMES.get(name, name): value for name, value in stored.items()}, at, options)
        others = {"visual": "Qwen-VL", "audio": "Qwen-Audio", "quantization_config": "a GPTQ Qwen"}
        for key, what in others.items():
            if stored.get(key):
                self.refuse(what)
        self.require(rotary_pct=1, no_bias=True, scale_attn_weights=True)

    def config(self) -> Qwen2Config:
        stored = self.stored
        return Qwen2Config(
            architectures=["Qwen2ForCausalLM"],
            vocab_size=stored["vocab_size"],
            hidden_size=stored["hidden_size"],
            intermediate_size=stored["intermediate_size"] // 2,
            num_hidden_layers=stored["num_hidden_layers"],
            num_attention_heads=stored["num_attention_heads"],
            num_key_value_heads=stored["num_attention_heads"],
            head_dim=stored["kv_channels"],
            rms_norm_eps=stored["layer_norm_epsilon"],
            # Beyond this the original rescales positions and queries, in a way that qwen2 does not have.
            max_position_embeddings=stored["seq_length"],
            rope_parameters={
                "rope_type": "default",
                "rope_theta": float(stored.get("rotary_emb_base", 10_000)),
            },
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        file = need_file(self.at, "qwen.tiktoken", self.options)
        backend = _Converter(str(file), PRETOKENIZE_REGEX, extra_special_tokens=_SPECIAL).converted()
        backend.normalizer = normalizers.NFC()
        return TokenizersBackend(
            tokenizer_object=backend, eos_token=_END, pad_token=_END, chat_template=built_in("qwen")
        )

    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
        stored = read_json(self.at, "generation_config.json", self.options)
        stops = [_END] if stored.get("chat_format") == "raw" else [_TURN_END, _TURN_START, _END]
        return GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stops), **self.sampling())


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(path: str) -> dict[bytes, int]:
        """Reads the vocabulary directly, because tiktoken's reader caches by the file's name."""
        lines = map(bytes.split, filter(None, Path(path).read_bytes().splitlines()))
        try:
            return {base64.b64decode(token): int(rank) for token, rank in lines}
        except ValueError:
            raise UsageError(f"{path} is not a tiktoken vocabulary. Was it downloaded whole?") from None
