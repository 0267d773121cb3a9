"""What is timed, and with which settings. llmtune always runs at its defaults."""

from dataclasses import dataclass, field

TRL, FACTORY, OLD_TRL = "trl", "LLaMA-Factory", "trl 0.24"


@dataclass(frozen=True)
class Contender:
    tool: str
    setting: str = "defaults"
    options: dict = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.tool}, {self.setting}"


@dataclass(frozen=True)
class Work:
    """`flags` are llmtune's, and the peers' runners translate them."""

    data: str
    flags: dict
    peers: list[Contender]

    @property
    def contenders(self) -> list[Contender]:
        return [Contender("llmtune"), *self.peers]


def tuned(tool: str, size: int, **options: object) -> Contender:
    """Without activation checkpointing, and in micro-batches so small that little is padding."""
    switch = {TRL: {"activation_checkpointing": False}, FACTORY: {"disable_gradient_checkpointing": True}}
    setting = ", ".join([f"micro-batch {size}", *options])
    return Contender(tool, setting, {"per_device_train_batch_size": size, **switch.get(tool, {}), **options})


def both(*settings: Contender) -> list[Contender]:
    return [Contender(TRL), Contender(FACTORY), *settings]


_STEP = {"per_device_train_batch_size": 8}
_SFT, _PAIRS = {"stage": "sft", **_STEP}, {"per_device_train_batch_size": 4}
_ONLINE = {"max_new_tokens": 32, "temperature": 1.0}
_SMALL = both(tuned(TRL, 2, padding_free=True), tuned(FACTORY, 1))

WORKS = {
    "sft": Work("bench/sft32.json", _SFT, [*_SMALL, tuned(TRL, 1)]),
    "rm": Work("bench/pair16.json", {"stage": "rm", **_PAIRS}, both(tuned(TRL, 1), tuned(FACTORY, 1))),
    "ppo": Work(
        "bench/sft32.json",
        {"stage": "ppo", "max_samples": 16, "ppo_buffer_size": 1, "ppo_epochs": 2, **_STEP, **_ONLINE},
        [Contender(OLD_TRL), tuned(OLD_TRL, 4, adapts_critic=True)],
    ),
    "tools": Work(
        "sft/openai_drone_tools.jsonl",
        {**_SFT, "max_samples": 32, "template": "chatml"},
        both(tuned(TRL, 1), tuned(FACTORY, 1)),
    ),
    "pt": Work(
        "pretrain/c4_demo.jsonl",
        {"stage": "pt", "max_samples": 8, "cutoff_len": 512, "per_device_train_batch_size": 4},
        both(tuned(TRL, 1), tuned(FACTORY, 1)),
    ),
    "full": Work("bench/sft32.json", {**_SFT, "max_samples": 16, "finetuning_type": "full"}, _SMALL),
    "qlora": Work(
        "bench/sft32.json",
        {**_SFT, "max_samples": 16, "quantization_bit": 4},
        [*_SMALL, tuned(TRL, 8, padding_free=True)],
    ),
    "dpo": Work("bench/pair16.json", {"stage": "dpo", **_PAIRS}, [Contender(TRL), tuned(TRL, 1)]),
    "grpo": Work(
        "bench/sft32.json",
        {
            "stage": "grpo",
            "max_samples": 4,
            "num_generations": 8,
            "per_device_train_batch_size": 2,
            **_ONLINE,
        },
        [Contender(TRL), tuned(TRL, 8)],
    ),
    # For memory alone: it should not grow with the batch.
    "step-of-80": Work(
        "sft/alpaca_en_demo.json", {**_SFT, "max_samples": 80, "per_device_train_batch_size": 80}, []
    ),
}
