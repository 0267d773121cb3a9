"""Writes the model card of a run or an export."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub.repocard import metadata_load

from llmtune.data.readers.records import texts_in
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.quantization import Quantization
from llmtune.models.loading.source import ModelSource
from llmtune.secrecy import redact

_CHAT = """
chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]
inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")"""
_CLOSING = 'inputs = {"input_ids": torch.cat([inputs["input_ids"], torch.tensor([%s])], dim=1)}'
_BY_VALUE_HEAD = """head = load_file(f"{folder}/value_head.safetensors")["weight"][0]
score = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1].float() @ head"""

_TEXTS = ("system_prompt", "source_prefix", "answer_pattern", "chat_template_kwargs")
_UNQUANTIZED = (
    "This code loads {} unquantized, because transformers cannot quantize this model as the run did. That "
    "takes more memory, and gives slightly different outputs. llmtune's own commands load the model that was "
    "trained, and `llmtune export` saves it for other tools."
)


@dataclass(frozen=True)
class Card:
    stage: str | None  # the stage that trained it last
    base: str | None  # a Hub name, because the Hub rejects a card whose base is a local path
    is_adapter: bool = False
    quantization: Quantization | None = None  # it was trained with this, and should be loaded with it
    is_export: bool = False
    gives_scores: bool = False
    closing: Sequence[int] = ()  # the tokens up to a reward model's score, where its template writes none
    settings: Sequence[Mapping[str, Any]] = ()  # the paths among these are shown without their folders

    def write(self, folder: Path, sections: Mapping[str, Mapping[str, str]]) -> None:
        metadata = {
            "library_name": "peft" if self.is_adapter else "transformers",
            "pipeline_tag": "text-classification" if self.gives_scores else "text-generation",
            "tags": ["llmtune", *filter(None, [self.stage])],
            **({"base_model": self.base} if self.base else {}),
        }
        origin = f"from llmtune's {self.stage} stage" if self.stage else "exported by llmtune"
        paths = self._paths()
        parts = [
            f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
            f"# {'An adapter' if self.is_adapter else 'A model'} {origin}",
            *([] if self.is_export else ["`llmtune.yaml` holds every setting."]),
            *(f"## {title}\n\n{_verbatim(lines, paths)}" for title, lines in sections.items() if lines),
            f"## Use\n\n```python\n{self._usage()}\n```",
        ]
        if self.quantization and (self.quantization.experts or self.quantization.from_mxfp4):
            what = "the whole base" if self.quantization.from_mxfp4 else "the fused experts"
            parts.append(_UNQUANTIZED.format(what))
        (folder / "README.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")

    def _paths(self) -> list[str]:
        """Lists the local paths, longest first. A card is shared, and a path may name a client."""
        values = [value for each in self.settings for name, value in each.items() if name not in _TEXTS]
        paths = filter(_is_local, texts_in(values))
        forms = {form for path in paths for form in (path.rstrip(os.sep), str(Path(path)))}
        return sorted((form for form in forms if os.sep in form and Path(form).name), key=len, reverse=True)

    def _usage(self) -> str:
        is_classifier = self.gives_scores and self.is_export
        by_head = self.gives_scores and not self.is_export
        kind = "AutoModelForSequenceClassification" if is_classifier else "AutoModelForCausalLM"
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
        else:
            names, load = [kind, *names], [f"model = {kind}.from_pretrained(folder)"]
        if closing := [_CLOSING % list(self.closing)] if self.closing else []:
            imports.insert(0, "import torch")
        if by_head:
            imports.append("from safetensors.torch import load_file")
            load += [_CHAT, *closing, _BY_VALUE_HEAD]
        elif is_classifier:
            load += [_CHAT, "score = model(**inputs).logits[0, 0]"]
        opening = '\nfolder = "path/to/this/folder"\ntokenizer = AutoTokenizer.from_pretrained(folder)'
        return "\n".join([*imports, f"from transformers import {', '.join(names)}", opening, *load])


def published_base(source: ModelSource) -> str | None:
    """Returns the base's Hub name. If the base is a run, or is kept in one, that run's card has the name."""
    if source.origin and source.origin.revision:
        return source.origin.name
    run = source.run
    if not run or run.get("train_from_scratch"):
        return None
    # A checkpoint has no card. Only a model of the Hub has a revision.
    return base_in_card(source) or (run["model_name_or_path"] if run.get("model_revision") else None)


def base_in_card(source: ModelSource) -> str | None:
    card = source.location and find_file(source.location, "README.md", source.options)
    return (metadata_load(card) or {}).get("base_model") if card else None


def as_text(metrics: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.5g}" for name, value in metrics.items()}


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
