"""Writes the model card of a run or an export."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from llmtune.core.redaction import redact
from llmtune.data.readers.records import texts_in
from llmtune.models.families import quirks_of
from llmtune.models.loading.locations import Location, find_file
from llmtune.models.loading.quantization import Quantization
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.tuning import METHODS
from llmtune.runs.store.outcome import results_in

_CHAT = """
chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]
inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")"""
_CLOSING = 'inputs = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([%s])], dim=1)}'
_BY_VALUE_HEAD = """head = load_file(f"{folder}/value_head.safetensors")["weight"][0]
score = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1].float() @ head"""

_WITH_BIAS = 'score += load_file(f"{folder}/value_head.safetensors")["bias"][0]'

_ON_NESTED_BASE = """config = PeftConfig.from_pretrained(folder)
base = AutoModelForImageTextToText.from_pretrained(config.base_model_name_or_path, revision=config.revision%s)
base.resize_token_embeddings(max(len(tokenizer), base.get_input_embeddings().num_embeddings))
model = PeftModel.from_pretrained(base, folder)"""


_QUESTION = """
chat = [{"role": "user", "content": "Hello"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")"""
_OPENING = '\ninputs = tokenizer("Once upon a time", return_tensors="pt")'
_GENERATING = """output = model.generate(**inputs.to(model.device), max_new_tokens=64)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""
_IN_OLLAMA = (
    "ollama create {name} -f Modelfile\nollama run {name} Hello\n\n# or\nllama-server --model {file} --jinja"
)

_SETS_NAMED = 3
_TEXTS = (
    "system_prompt",
    "source_prefix",
    "answer_pattern",
    "chat_template_kwargs",
    "prompt_jinja",
    "response_jinja",
    "judge_criteria",
)
_UNQUANTIZED = (
    "This code loads {} unquantized, because transformers cannot quantize this model as the run did. That "
    "takes more memory, and gives slightly different outputs. llmtune's own commands load the model that was "
    "trained, and `llmtune export` saves it for other tools."
)


@dataclass(frozen=True)
class Card:
    name: str
    source: ModelSource  # that was tuned or exported
    run: Mapping[str, Any]  # the settings of the run that trained it last, if there is one
    base: str | None  # a Hub name, because the Hub rejects a card whose base is a local path
    is_adapter: bool = False
    is_nested: bool = False  # the adapter has the key names of a class that also reads images
    has_bias: bool = False  # in the value head
    quantization: Quantization | None = None  # it was trained with this, and should be loaded with it
    is_export: bool = False
    gguf: str | None = None  # the file's name
    gives_scores: bool = False
    closing: Sequence[int] = ()  # the tokens up to a reward model's score, where its template writes none
    settings: Sequence[Mapping[str, Any]] = ()  # the paths among these are shown without their folders

    def write(self, folder: Path, sections: Mapping[str, Mapping[str, str]]) -> None:
        stage, licence = (
            self.run.get("stage"),
            {} if self.run.get("train_from_scratch") else licence_of(self.source),
        )
        metadata = {
            "library_name": "gguf" if self.gguf else "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "text-classification" if self.gives_scores else "text-generation",
            "tags": ["llmtune", *filter(None, [stage])],
            **({"base_model": self.base} if self.base else {}),
            **licence,
        }
        paths = self._paths()
        blocks = [
            f"## {_escaped(title)}\n\n{_verbatim(lines, paths)}" for title, lines in sections.items() if lines
        ]
        usage = (
            f"```sh\n{_IN_OLLAMA.format(file=self.gguf, name=self.gguf.rpartition('-')[0])}\n```"
            if self.gguf
            else f"```python\n{self._usage()}\n```"
        )
        method = METHODS.get(self.run.get("finetuning_type", ""))
        if method and method.usage and not self.is_export:
            usage = method.usage
        parts = [
            f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
            f"# {_escaped(self._title())}",
            self._introduction(licence),
            *blocks,
            f"## Use\n\n{usage}",
        ]
        if self.quantization and (self.quantization.experts or self.quantization.from_mxfp4):
            what = "the whole base" if self.quantization.from_mxfp4 else "the fused experts"
            parts.append(_UNQUANTIZED.format(what))
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    def _title(self) -> str:
        origin = self.source.origin
        base = Path(self.base or (origin.name if origin else self.source.config.model_type)).name
        if not self.run:
            return f"{self.name}: an export of {base}"
        sets = [Path(dataset).name for dataset in self.run.get("dataset", [])]
        data = (
            f" on {', '.join(sets[:_SETS_NAMED])}{' and more' if len(sets) > _SETS_NAMED else ''}"
            if sets
            else ""
        )
        if self.run.get("train_from_scratch"):
            return f"{self.name}: a model that was trained from scratch{data}"
        stage = self.run["stage"].rpartition(":")[2]
        done = "trained as a reward model" if self.gives_scores else f"tuned with {stage}"
        return f"{self.name}: {base} {done}{data}"

    def _introduction(self, licence: Mapping[str, str]) -> str:
        kind = "a GGUF file" if self.gguf else "an adapter" if self.is_adapter else "a model"
        sentences = [
            f"This is {kind} "
            + (f"from llmtune's {self.run['stage']} stage." if self.run else "that llmtune exported.")
        ]
        if name := licence.get("license_name") or licence.get("license"):
            sentences.append(
                f"Its base is licensed under {_escaped(name)}, and the data may have terms of its own."
            )
        elif not self.run.get("train_from_scratch"):
            sentences.append("Its base's card names no licence.")
        return " ".join([*sentences, *([] if self.is_export else ["`llmtune.yaml` holds every setting."])])

    def _paths(self) -> list[str]:
        """Lists the local paths, longest first. A card is shared, and a path may name a client."""
        values = [
            value for settings in self.settings for name, value in settings.items() if name not in _TEXTS
        ]
        paths = filter(_is_local, texts_in(values))
        forms = {form for path in paths for form in (path.rstrip(os.sep), str(Path(path)))}
        return sorted((form for form in forms if os.sep in form and Path(form).name), key=len, reverse=True)

    def _usage(self) -> str:
        quirks = quirks_of(self.source.config)
        if self.is_export and quirks.export_usage:
            return quirks.export_usage
        is_classifier = self.gives_scores and self.is_export
        by_head = self.gives_scores and not self.is_export
        unit, index = ("Token", "0, -1, 0") if self.has_bias else ("Sequence", "0, 0")
        kind = f"AutoModelFor{unit}Classification" if is_classifier else self.source.kind.__name__
        imports, names, options = [], ["AutoTokenizer"], ""
        if self.quantization and self.quantization.from_mxfp4:
            names.append("Mxfp4Config")
            options = ", quantization_config=Mxfp4Config(dequantize=True)"
        elif self.quantization:
            keywords = ", ".join(f"{name}={value!r}" for name, value in self.quantization.keywords().items())
            names.append("BitsAndBytesConfig")
            options = f", quantization_config=BitsAndBytesConfig({keywords})"
        if self.is_adapter:
            imports, names = ["from peft import AutoPeftModelForCausalLM"], [*names, "GenerationConfig"]
            load = [
                f"model = AutoPeftModelForCausalLM.from_pretrained(folder{options})",
                # peft takes the stop tokens from the base, which may lack the one that was trained.
                "model.base_model.generation_config = GenerationConfig.from_pretrained(folder)",
            ]
            if self.is_nested:
                imports, names = (
                    ["from peft import PeftConfig, PeftModel"],
                    ["AutoModelForImageTextToText", *names],
                )
                load[0] = _ON_NESTED_BASE % options
        else:
            names, load = [kind, *names], [f"model = {kind}.from_pretrained(folder)"]
        imports = [*quirks.card_imports, *imports]
        if closing := [_CLOSING % list(self.closing)] if self.closing else []:
            imports.insert(0, "import torch")
        if by_head:
            imports.append("from safetensors.torch import load_file")
            load += [_CHAT, *closing, _BY_VALUE_HEAD, *[_WITH_BIAS] * self.has_bias]
        elif is_classifier:
            load += [
                _CHAT if self.source.tokenizer.chat_template else _OPENING,
                f"score = model(**inputs).logits[{index}]",
            ]
        else:
            is_chat = self.source.tokenizer.chat_template and "add_eos_token" not in self.run  # of documents
            load += [_QUESTION if is_chat else _OPENING, _GENERATING]
        opening = '\nfolder = "path/to/this/folder"\ntokenizer = AutoTokenizer.from_pretrained(folder)'
        return "\n".join([*imports, f"from transformers import {', '.join(names)}", opening, *load])


def published_base(source: ModelSource) -> str | None:
    """Returns the base's Hub name. If the base is a run, or is kept in one, that run's card has the name."""
    if source.origin and source.origin.revision:
        return source.origin.name
    run = source.run
    if not run or run.get("train_from_scratch") or run.get("hub") == "modelscope":
        return None
    # A checkpoint has no card. Only a model of the Hub has a revision.
    return base_in_card(source) or (run["model_name_or_path"] if run.get("model_revision") else None)


def base_in_card(source: ModelSource) -> str | None:
    return _metadata(source.location, source).get("base_model")


def licence_of(source: ModelSource) -> dict[str, str]:
    """Returns the keys of the base's card that name its licence. A run's card hands them on."""
    for at in (source.origin, *(adapter.at for adapter in source.adapters)):
        if (metadata := _metadata(at, source)).get("license"):
            keys = {
                name: value
                for name in ("license", "license_name", "license_link")
                if isinstance(value := metadata.get(name), str)
            }
            # A relative link would lead to a file that only the base has.
            return {name: value for name, value in keys.items() if name != "license_link" or "://" in value}
    return {}


def _metadata(at: Location | None, source: ModelSource) -> dict[str, Any]:
    try:
        card = at and find_file(at, "README.md", source.options)
        return (metadata_load(card) or {}) if card else {}
    except (OSError, ValueError, yaml.YAMLError):  # another's card is no reason to lose a run
        return {}


def as_text(metrics: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.5g}" for name, value in results_in(metrics).items()}


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>&~$#])", r"\\\1", " ".join(redact(text).split()))


def _is_local(text: str) -> bool:
    folder = Path(text).parent
    return os.sep in text and (folder.is_absolute() or os.path.isdir(folder))  # noqa: PTH112 (Path can raise)


def _verbatim(lines: Mapping[str, str], paths: Sequence[str]) -> str:
    """Makes a code block. Its fence outlasts any backticks inside, so users' names cannot act as markup."""
    text = "\n".join(f"{name}: {value}".replace("\n", "; ") for name, value in lines.items())
    for path in paths:
        text = text.replace(path, Path(path).name)
    text = redact(text)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text}\n{fence}"
