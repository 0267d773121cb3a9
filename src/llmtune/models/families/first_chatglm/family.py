"""Loads the first ChatGLM-6B into llmtune's own class."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors
from torch import Tensor
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase, TokenizersBackend

from llmtune.core.config.model_options import ModelOptions
from llmtune.data.chat.templates import built_in
from llmtune.errors import UsageError
from llmtune.models.families.conversion import Family
from llmtune.models.families.first_chatglm.modeling import FirstGlmConfig
from llmtune.models.loading.locations import Location

_SPECIAL = ["<unk>", "<pad>", "[MASK]", "[gMASK]", "<sop>", "<eop>"]
# The vocabulary has a piece for each of these. Longer runs of spaces come first.
_SPELT = {"\n": "<n>", "\t": "<|tab|>", **{" " * count: f"<|blank_{count}|>" for count in range(80, 1, -1)}}


class FirstChatGlm(Family):
    model_type, native_type = "chatglm", FirstGlmConfig.model_type

    @classmethod
    def takes(cls, stored: Mapping[str, Any]) -> bool:
        return super().takes(stored) and "inner_hidden_size" in stored

    def __init__(self, stored: Mapping[str, Any], at: Location, options: ModelOptions) -> None:
        super().__init__(stored, at, options)
        self.require(position_encoding_2d=True, quantization_bit=0, pre_seq_len=None)
        if "gmask_token_id" not in stored:
            raise UsageError(
                f"{at.name} is an early revision of ChatGLM-6B, with image tokens. Use the last one."
            )

    def config(self) -> FirstGlmConfig:
        stored = self.stored
        return FirstGlmConfig(
            architectures=["FirstGlmForCausalLM"],
            vocab_size=stored["vocab_size"],
            hidden_size=stored["hidden_size"],
            intermediate_size=stored["inner_hidden_size"],
            num_hidden_layers=stored["num_layers"],
            num_attention_heads=stored["num_attention_heads"],
            max_position_embeddings=stored["max_sequence_length"],
            layer_norm_eps=stored["layernorm_epsilon"],
            sop_token_id=stored["bos_token_id"],
            published=asdict(self.at),
        )

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """It is built by hand, because its pieces for white space must not split a text like added tokens."""
        proto = self.sentencepiece("ice_text.model")
        spec, pieces = proto.normalizer_spec, [(piece.piece, piece.score) for piece in proto.pieces]
        has_bytes = any(piece.type == piece.BYTE for piece in proto.pieces)
        backend = Tokenizer(models.Unigram(pieces, proto.trainer_spec.unk_id, has_bytes))
        steps: list[Any] = [normalizers.Replace(text, piece) for text, piece in _SPELT.items()]
        if spec.precompiled_charsmap:
            steps.append(normalizers.Precompiled(spec.precompiled_charsmap))
        if spec.remove_extra_whitespaces:
            steps.append(normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""))
        backend.normalizer = normalizers.Sequence(
            [*steps, normalizers.Prepend(" "), normalizers.Replace(" ", "▁")]
        )
        joining = [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", left=1),
        ]
        backend.decoder = decoders.Sequence(
            [*joining, *(decoders.Replace(*pair[::-1]) for pair in _SPELT.items())]
        )
        backend.add_special_tokens(_SPECIAL)
        closing = [(token, backend.token_to_id(token)) for token in ("[gMASK]", "<sop>")]
        backend.post_processor = processors.TemplateProcessing(
            single="$A [gMASK] <sop>", special_tokens=closing
        )
        names = {"unk_token": "<unk>", "pad_token": "<pad>", "eos_token": "<eop>"}
        return TokenizersBackend(tokenizer_object=backend, chat_template=built_in("chatglm"), **names)

    def generation(self, tokenizer: PreTrainedTokenizerBase) -> GenerationConfig:
        return GenerationConfig(eos_token_id=tokenizer.eos_token_id)

    def weights(self, name: str, weight: Tensor, config: PreTrainedConfig) -> Iterator[tuple[str, Tensor]]:
        if not name.endswith(("inv_freq", "lm_head.weight")):  # the original ties lm_head as it loads
            yield name, weight
