"""The model card of a run."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from llmtune.models.source import Location
from llmtune.secrecy import redact

_IMPORTS = {
    "peft": "from peft import AutoPeftModelForCausalLM\n"
    "from transformers import AutoTokenizer, GenerationConfig",
    "transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer",
}
_OPEN = 'run = "path/to/this/folder"\ntokenizer = AutoTokenizer.from_pretrained(run)'
_LOAD = {
    # peft takes the stop tokens from the base, which may lack the one that was trained.
    "peft": "model = AutoPeftModelForCausalLM.from_pretrained(run)\n"
    "model.base_model.generation_config = GenerationConfig.from_pretrained(run)",
    "transformers": "model = AutoModelForCausalLM.from_pretrained(run)",
}
_SCORE = """
from safetensors.torch import load_file

head = load_file(f"{run}/value_head.safetensors")["weight"][0]
chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day."}]
inputs = tokenizer.apply_chat_template(chat, return_tensors="pt")
score = model(**inputs, output_hidden_states=True).hidden_states[-1][0, -1].float() @ head"""


def write_card(
    folder: Path,
    stage: str,
    base: Location | None,
    is_adapter: bool,
    facts: Mapping[str, str],
    metrics: Mapping[str, float],
) -> None:
    library = "peft" if is_adapter else "transformers"
    task = "text-classification" if stage == "rm" else "text-generation"
    metadata = {"library_name": library, "pipeline_tag": task, "tags": ["llmtune", stage]}
    if base and base.revision:  # the Hub rejects a card whose base is a local path
        metadata["base_model"] = base.name
    usage = "\n".join([_IMPORTS[library], "", _OPEN, _LOAD[library], *[_SCORE] * (stage == "rm")])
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
    text = redact("\n".join(f"{name}: {value}" for name, value in lines.items()))
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}text\n{text}\n{fence}"
