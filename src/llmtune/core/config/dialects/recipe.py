"""Holds another tool's settings while they are translated, and has the steps that the tools share."""

import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic import PositiveInt

from llmtune.core.config.aliases import current_name
from llmtune.core.config.recipes import Settings, reason_for, without
from llmtune.core.config.types import Names
from llmtune.core.config.values import convert
from llmtune.errors import Refusals

# A key's values, in lower case, each with the flags that it stands for.
Choices = Mapping[str, Mapping[str, Settings]]

_OFF = ("none", "false", "[]", "{}")
_SAME_TEMPLATES = ("chatml", "gemma", "llama3")  # these are built in, with the same text
_TRL_SCALES = {"scale_rewards": {"true": {"scale_rewards": "group"}, "false": {"scale_rewards": "none"}}}


class Recipe:
    """Keys are taken out as they are read. Any that is left wins over what the others imply."""

    def __init__(self, settings: Mapping[str, Any], refusals: Refusals) -> None:
        self.keys = {name: value for name, value in settings.items() if value is not None}
        self.nulls = {current_name(name) for name in settings.keys() - self.keys.keys()}
        self._refusals = refusals
        self._implied: Settings = {}

    def imply(self, **flags: Any) -> None:
        self._implied |= {name: value for name, value in flags.items() if value is not None}

    def implied_flags(self) -> Settings:
        explicit = set(map(current_name, self.keys))
        return {name: value for name, value in self._implied.items() if name not in explicit}

    def refuse(self, what: str, reason: str) -> None:
        self._refusals.add(f"{what} is not supported: {reason}.")

    def take(self, key: str, annotation: Any = Any, default: Any = None) -> Any:
        """Takes a key out. A bad value is refused, and reading goes on with the default."""
        if key in self.keys:
            with self._refusals.collecting():
                return convert(key, self.keys.pop(key), annotation)
        return default

    def get(self, flag: str, annotation: Any = Any, default: Any = None) -> Any:
        """Returns a flag's value so far, under any of its names."""
        values = (value for key, value in self.keys.items() if current_name(key) == flag)
        value = next(values, self._implied.get(flag))
        with Refusals().collecting():  # a bad value is refused later, as any flag's is
            return default if value is None else convert(flag, value, annotation)
        return default

    def remove(self, *flags: str) -> None:
        self.keys = {key: value for key, value in self.keys.items() if current_name(key) not in flags}
        self._implied = {name: value for name, value in self._implied.items() if name not in flags}

    def rename(self, names: Mapping[str, str]) -> None:
        self.imply(**{flag: self.take(key) for key, flag in names.items() if key in self.keys})

    def choose(self, choices: Choices, leaves_others: bool = False) -> None:
        for key in filter(self.keys.__contains__, choices):
            if (value := str(self.keys[key]).lower()) in choices[key]:
                del self.keys[key]
                self.imply(**choices[key][value])
            elif not leaves_others:
                self.refuse(f"--{key} {self.keys.pop(key)}", f"it can be {', '.join(choices[key])}")

    def sift(self, harmless: Mapping[str, str], lacking: Mapping[str, str]) -> None:
        """Drops the keys that change no result, and refuses those that llmtune lacks, unless they are off."""
        self.keys = without(self.keys, harmless)
        for key in list(self.keys):
            if (reason := reason_for(key, lacking)) and str(self.keys.pop(key)).lower() not in _OFF:
                self.refuse(f"--{key}", reason)

    @property
    def stage(self) -> str:
        return str(self.get("stage", default="sft")).lower()

    @property
    def evaluates(self) -> bool:
        return bool(self.get("val_size", float) or self.get("eval_dataset"))

    def drop_idle_schedules(self) -> None:
        """The tools ignore these where they cannot apply, and llmtune would refuse them."""
        if not (self.evaluates or "dataset_name" in self.keys):
            self.remove("eval_steps", "eval_strategy")
        if self.get("streaming", bool):
            self.remove("num_train_epochs")

    def read_template(self, key: str, name: str) -> None:
        """The tools' templates follow a family's own, which only a model of that family and version has."""
        spelling = r"[-_. ]?".join(re.findall(r"[a-z\d]", name)) + r"(?![a-z\d]|\.\d)"  # qwen_25 is Qwen2.5
        model = str(self.get("model_name_or_path")).lower()
        if name in _SAME_TEMPLATES or re.search(spelling, model) or os.path.isfile(name):  # noqa: PTH113
            self.imply(template=name)
        else:
            self.refuse(
                f"--{key} {name}",
                "it is not built in, and the model's name is of another family. Remove it to use the model's "
                "own template, or give a Jinja file as --template",
            )

    def read_quantization(self, **defaults: Any) -> None:
        """transformers, which the tools load with, leaves fused experts as they are."""
        if str(self.keys.get("load_in_4bit")).lower() not in _OFF or str(self.get("quantization_bit")) == "4":
            self.imply(quantize_experts=self.get("quantize_experts", default=False), **defaults)

    def refuse_rewards(self) -> None:
        """Refuses the names of a tool's own reward functions."""
        if names := self.take("reward_funcs", Names):
            self.refuse(
                f"--reward_funcs {','.join(names)}",
                "those functions are not built in. Give your own as --reward_function FILE.py:NAME, or math",
            )
            self.remove("reward_weights")

    def read_grpo(self, beta: float, loss: str) -> None:
        self.choose(_TRL_SCALES, leaves_others=True)
        self.imply(grpo_kl_coef=self.take("beta", float, beta), grpo_loss=self.take("loss_type", str, loss))
        if self.take("generation_batch_size"):
            self.refuse("--generation_batch_size", "a rollout has the completions of one step")

    def read_batch(self, is_packed: bool) -> None:
        """Keeps the size of a step. The tools count packed rows or completions, and a split sequence once."""
        rows = self.get("per_device_train_batch_size", PositiveInt, 1)
        rows *= self.get("gradient_accumulation_steps", PositiveInt, 1)
        divisor = self.get("sequence_parallel_size", PositiveInt, 1)
        if self.stage == "grpo":
            divisor *= self.get("num_generations", PositiveInt, 8)
        if is_packed and self.stage != "pt":  # whose examples are full rows already
            self.remove("per_device_train_batch_size", "gradient_accumulation_steps")
            self.imply(per_device_train_batch_tokens=rows * self.get("cutoff_len", PositiveInt, 1) // divisor)
        elif rows % divisor:
            self.refuse(
                f"A batch of {rows} for each process",
                "llmtune's batch counts whole prompts and sequences, so batch size x "
                f"--gradient_accumulation_steps must be a multiple of {divisor}",
            )
        elif divisor > 1:
            self.remove("per_device_train_batch_size", "gradient_accumulation_steps")
            self.imply(per_device_train_batch_size=rows // divisor)

    def read_dropout(self) -> None:
        """trl's trainers of preferences, on which the tools build, switch all dropout off."""
        if self.stage in ("dpo", "kto", "rm") and self.get("lora_dropout", float):
            self.remove("lora_dropout")
            self.imply(lora_dropout=0.0)
