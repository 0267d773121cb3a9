"""Makes models with random weights, a tokenizer and records. A word is one token, so lengths are exact."""

import math
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from harness.device import DEVICE
from harness.shapes import Size

SPECIAL = ["<pad>", "<unk>", "<user>", "<assistant>", "<end>"]
PAD, _, USER, ASSISTANT, END = range(len(SPECIAL))
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COMPLETION_COLUMNS = {"sft": ["completion"], "rm": ["chosen", "rejected"], "dpo": ["chosen", "rejected"]}
# Lengths are log-normal, with these medians. They average about 500 tokens a chat.
_PROMPT, _COMPLETION, _SIGMA, _LONGEST = 120, 300, 0.6, 1000


def model_config(shape: dict) -> PreTrainedConfig:
    return AutoConfig.for_model(**shape, bos_token_id=None, eos_token_id=END, pad_token_id=PAD, num_labels=1)


def save_model(folder: Path, shape: dict, model_class: type = AutoModelForCausalLM) -> Path:
    """Saves a model with random weights in bf16, unless the folder has it already."""
    if not (folder / "tokenizer.json").exists():
        torch.manual_seed(0)
        with DEVICE:
            model_class.from_config(model_config(shape), dtype=torch.bfloat16).save_pretrained(folder)
        tokenizer(shape["vocab_size"]).save_pretrained(folder)
    return folder


def tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    words = [*SPECIAL, *(f"w{token}" for token in range(len(SPECIAL), vocab_size))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def make_rounds(
    stage: str, size: Size, model: str, records: int, rounds: int = 1, length: int | None = None
) -> list[list[dict]]:
    """Returns each round's records, in trl's conversational formats. `length` gives all the same length.

    A round is sorted by length, which leaves a peer that pads with the least padding that it could have.
    """
    rng, vocab_size = random.Random(0), size.models[model]["vocab_size"]

    def turn(role: str, median: int) -> list[dict]:
        count = size.scaled(min(int(rng.lognormvariate(math.log(median), _SIGMA)), _LONGEST))
        if length:
            count = size.scaled(length) // 2 - 2  # beside the template's two tokens
        words = (f"w{rng.randrange(len(SPECIAL), vocab_size)}" for _ in range(count))
        return [{"role": role, "content": " ".join(words)}]

    def record() -> dict:
        columns = _COMPLETION_COLUMNS.get(stage, [])
        completions = {column: turn("assistant", _COMPLETION) for column in columns}
        return {"prompt": turn("user", _PROMPT), **completions}

    def width(record: dict) -> int:
        return len(prompt_ids(record)) + max(map(len, completion_ids(record)), default=0)

    return [sorted((record() for _ in range(records)), key=width) for _ in range(rounds)]


def prompt_ids(record: dict) -> list[int]:
    return [USER, *_ids(record["prompt"]), END, ASSISTANT]


def completion_ids(record: dict) -> list[list[int]]:
    return [[*_ids(turn), END] for column, turn in record.items() if column != "prompt"]


def _ids(turn: list[dict]) -> list[int]:
    return [int(word[1:]) for word in turn[0]["content"].split()]
