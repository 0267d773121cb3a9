"""Makes the report's models, tokenizer and records. A word is one token, so lengths are known exactly."""

import math
import random
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from gpu.job import DEVICE
from gpu.works import Size, Work

SPECIAL = ["<pad>", "<unk>", "<user>", "<assistant>", "<end>"]
PAD, _, USER, ASSISTANT, END = range(len(SPECIAL))
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
# Lengths are log-normal, with these medians. They average about 500 tokens a chat.
_PROMPT, _COMPLETION, _SIGMA, _LONGEST = 120, 300, 0.6, 1000


def model_folder(folder: Path, size: Size, name: str, kind: type = AutoModelForCausalLM) -> Path:
    """Returns the folder of a model with random weights in bf16, which is built the first time."""
    place, shape = folder / f"{name}-{kind.__name__}", size.models[name]
    if not (place / "tokenizer.json").exists():
        tokens = {"bos_token_id": None, "eos_token_id": END, "pad_token_id": PAD}
        config = AutoConfig.for_model(**shape, **tokens, num_labels=1)
        torch.manual_seed(0)
        with DEVICE:
            kind.from_config(config, dtype=torch.bfloat16).save_pretrained(place)
        tokenizer(shape["vocab_size"]).save_pretrained(place)
    return place


def tokenizer(size: int) -> PreTrainedTokenizerFast:
    words = [*SPECIAL, *(f"w{token}" for token in range(len(SPECIAL), size))]
    backend = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(SPECIAL)
    special = {"pad_token": "<pad>", "unk_token": "<unk>", "eos_token": "<end>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=_TEMPLATE, **special)


def records(work: Work, size: Size, rounds: int) -> list[list[dict]]:
    """Returns each round's records, in trl's conversational formats.

    A round is sorted by length, which leaves a peer that pads with the least padding that it could have.
    """
    noise, vocabulary = random.Random(0), size.models[work.model]["vocab_size"]

    def turn(role: str, median: int) -> list[dict]:
        length = size.scaled(min(int(noise.lognormvariate(math.log(median), _SIGMA)), _LONGEST))
        if work.length:
            length = size.scaled(work.length) // 2 - 2  # beside the template's two tokens
        words = (f"w{noise.randrange(len(SPECIAL), vocabulary)}" for _ in range(length))
        return [{"role": role, "content": " ".join(words)}]

    def record() -> dict:
        columns = {"sft": ["completion"], "rm": ["chosen", "rejected"], "dpo": ["chosen", "rejected"]}
        answers = {column: turn("assistant", _COMPLETION) for column in columns.get(work.stage, [])}
        return {"prompt": turn("user", _PROMPT), **answers}

    def width(record: dict) -> int:
        return len(prompt_ids(record)) + max(map(len, completion_ids(record)), default=0)

    return [sorted((record() for _ in range(size.scaled(work.records))), key=width) for _ in range(rounds)]


def prompt_ids(record: dict) -> list[int]:
    return [USER, *_ids(record["prompt"]), END, ASSISTANT]


def completion_ids(record: dict) -> list[list[int]]:
    return [[*_ids(turn), END] for column, turn in record.items() if column != "prompt"]


def _ids(turn: list[dict]) -> list[int]:
    return [int(word[1:]) for word in turn[0]["content"].split()]


def token_sum(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that costs nothing, and hardly ever ties."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]
