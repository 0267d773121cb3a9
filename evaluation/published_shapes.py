"""The shapes of published models, for traces that need no weights."""

from harness.shapes import SIZES

_LLAMA_8B = SIZES["full"].models["large"]
PUBLISHED = {
    "llama-8b": _LLAMA_8B,
    "llama-70b": _LLAMA_8B
    | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
    "qwen3.5-9b": {"model_type": "qwen3_5_text"},  # transformers' defaults are this model's
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
}
