"""What the report measures: the models' shapes, each part's work, the peer's settings and the targets."""

from dataclasses import dataclass, field

RANK = 8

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
_SHRUNK = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


@dataclass(frozen=True)
class Size:
    models: dict[str, dict]
    divisor: int  # of every length and batch size

    def scaled(self, count: int) -> int:
        return max(count // self.divisor, 1)


SIZES = {
    "full": Size({"large": _LLAMA_8B, "small": _QWEN_600M}, 1),
    "tiny": Size({"large": _LLAMA_8B | _SHRUNK, "small": _QWEN_600M | _SHRUNK}, 8),
}


@dataclass(frozen=True)
class Work:
    """A round is one step, or one rollout with its steps. The first rounds warm up and are not timed."""

    stage: str
    model: str
    records: int  # in a round
    peers: list[dict]  # trl's settings. Its fastest is the one that is compared.
    warm_rounds: int = 2
    timed_rounds: int = 5
    bits: int | None = None
    new_tokens: int = 0
    completions: int = 1  # of each prompt
    steps: int = 1  # in a round
    length: int | None = None  # of every record, instead of a chat's
    memory_cap: float | None = None  # in bytes
    targets: dict[str, float] = field(default_factory=dict)


def _micro_batches(*sizes: int) -> list[dict]:
    return [{"per_device_train_batch_size": size} for size in sizes]


_ONLINE = {"model": "small", "new_tokens": 128, "warm_rounds": 1, "timed_rounds": 3}
WORKS = {
    "sft": Work(
        "sft", "large", 32, _micro_batches(4, 8, 16), targets={"speed": 1.3, "memory": 0.8, "rate": 0.55}
    ),
    "qlora": Work("sft", "large", 32, _micro_batches(8, 16), bits=4),
    "qlora-8gb": Work(
        "sft", "large", 4, [], 1, 2, bits=4, length=2048, memory_cap=8e9, targets={"bytes": 8e9}
    ),
    "dpo": Work("dpo", "large", 16, _micro_batches(1, 2, 4), targets={"speed": 1.8}),
    "grpo": Work(
        "grpo",
        records=8,
        completions=8,
        peers=[
            {"per_device_train_batch_size": 32},
            {
                "per_device_train_batch_size": 32,
                "use_transformers_continuous_batching": True,
                "transformers_continuous_batching_config": {"use_cuda_graph": True},
            },
        ],
        targets={"speed": 2.0},
        **_ONLINE,
    ),
    "ppo": Work("ppo", records=64, steps=2, peers=_micro_batches(16), **_ONLINE),
}
