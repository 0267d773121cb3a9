"""The model card of a run."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from llmtune.models.source import Location

_USAGE = """\
from {library} import {loader}
from transformers import AutoTokenizer, GenerationConfig

run = "path/to/this/folder"
tokenizer = AutoTokenizer.from_pretrained(run)
model = {loader}.from_pretrained(run)"""
# peft takes the stop tokens from the base, which may lack the one that was trained.
_ADAPTER_STOPS = "\nmodel.base_model.generation_config = GenerationConfig.from_pretrained(run)"


def write_card(
    folder: Path,
    stage: str,
    base: Location | None,
    is_adapter: bool,
    facts: Mapping[str, str],
    metrics: Mapping[str, float],
) -> None:
    library = "peft" if is_adapter else "transformers"
    metadata = {"library_name": library, "pipeline_tag": "text-generation", "tags": ["llmtune", stage]}
    if base and base.revision:  # the Hub rejects a card whose base is a local path
        metadata["base_model"] = base.name
    if is_adapter:
        usage = _USAGE.format(library=library, loader="AutoPeftModelForCausalLM") + _ADAPTER_STOPS
    else:
        usage = _USAGE.format(library=library, loader="AutoModelForCausalLM").replace(
            ", GenerationConfig", ""
        )
    sections = [
        f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---",
        f"# {'A LoRA adapter' if is_adapter else 'A model'} from llmtune's {stage} stage",
        "`llmtune.yaml` holds every setting, and `samples.txt` a few examples as the model saw them.",
        "## Training",
        _verbatim({name: text.replace("\n", "; ") for name, text in facts.items()}),
        "## Results",
        _verbatim({name: f"{value:.5g}" for name, value in metrics.items()}),
        "## Use",
        f"```python\n{usage}\n```",
    ]
    (folder / "README.md").write_text("\n\n".join(sections) + "\n", encoding="utf-8")


def _verbatim(lines: Mapping[str, str]) -> str:
    """A fence longer than any run of backticks inside keeps users' names from acting as markup."""
    text = "\n".join(f"{name}: {value}" for name, value in lines.items())
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text}\n{fence}"
