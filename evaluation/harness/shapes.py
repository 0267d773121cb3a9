"""The shapes of the models with random weights, at their real size and at one that rehearses on a CPU."""

from dataclasses import dataclass

_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
_QWEN_600M = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000.0},
}
# These are 12 of the 24 layers of Qwen3.5 0.8B. With SmolLM2's vocabulary, they have 300M parameters.
HYBRID = {
    "model_type": "qwen3_5_text",
    "vocab_size": 49152,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
_SHRUNK = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
_SHRUNK_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}


@dataclass(frozen=True)
class Size:
    models: dict[str, dict]
    divisor: int  # of every length and batch size

    def scaled(self, count: int) -> int:
        return max(count // self.divisor, 1)


SIZES = {
    "full": Size({"large": _LLAMA_8B, "small": _QWEN_600M, "hybrid": HYBRID}, 1),
    "tiny": Size(
        {
            "large": _LLAMA_8B | _SHRUNK,
            "small": _QWEN_600M | _SHRUNK,
            "hybrid": HYBRID | _SHRUNK | _SHRUNK_HYBRID,
        },
        8,
    ),
}
