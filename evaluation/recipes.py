"""Runs the text recipes in a checkout of LLaMA-Factory, for one step on a tiny model in their model's place.

    python evaluation/recipes.py CHECKOUT

A recipe that needs a launcher goes through `llmtune check` instead. Those in examples/v1 have another format.
"""

import argparse
import contextlib
import io
import os
import tempfile
from collections import defaultdict
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from llmtune.cli.main import main as llmtune

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These stand in for a recipe's own values, where it has the key. All are about size or hardware.
SMALL = {"max_samples": 2, "preprocessing_num_workers": 1, "dataloader_num_workers": 0, "flash_attn": "auto"}
SMALL |= {"report_to": "none", "bf16": False, "pure_bf16": False, "galore_rank": 8, "apollo_rank": 8}


def save_tiny_model(folder: Path) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    # Recipes for Llama 3 take the built-in template, whose tokens that model has.
    tokenizer.add_tokens(["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], special_tokens=True)
    stops = [tokenizer.eos_token_id, len(tokenizer) - 1]
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=4096, eos_token_id=stops, **sizes)
    for part in (tokenizer, AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder)
    return folder


def command_for(recipe: dict) -> list[str]:
    if "export_dir" in recipe:
        return ["export"]
    if "infer_backend" in recipe:
        return ["chat", "--prompt=Hello", "--max_new_tokens=2"]
    if recipe.get("do_predict"):
        return ["predict", "--max_new_tokens=2"]
    return ["check" if recipe.keys() & {"deepspeed", "fsdp"} else "train", "--max_steps=1", "--max_samples=2"]


def problem_of(file: Path, recipe: dict, own: dict) -> str:
    """Returns the first line of the error, or nothing if the recipe runs."""
    name, *flags = command_for(recipe)
    flags += [
        f"--{key}={value}" for key, value in own.items() if key in recipe and f"--{key}={value}" not in flags
    ]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(said := io.StringIO()):
        status = llmtune([name, str(file), *flags])
    return said.getvalue().partition("llmtune: error: ")[2].partition("\n")[0] if status else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    os.chdir(parser.parse_args().checkout)  # its recipes name files from there
    found = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        model, adapter = save_tiny_model(Path(scratch, "model")), Path(scratch, "adapter")
        llmtune(
            [
                f"--model={model}",
                "--dataset=identity",
                "--max_steps=1",
                "--learning_rate=0.01",
                f"--output_dir={adapter}",
            ]
        )
        for number, file in enumerate(sorted(Path("examples").rglob("*.yaml"))):
            recipe = yaml.safe_load(file.read_bytes())
            if "v1" not in file.parts and "model_name_or_path" in recipe and "vl" not in file.stem:
                places = dict.fromkeys(("output_dir", "export_dir"), Path(scratch, str(number)))
                own = SMALL | places | {"model_name_or_path": model, "adapter_name_or_path": adapter}
                found[problem_of(file, recipe, own) or "It runs."].append(str(file.relative_to("examples")))
    for verdict, files in sorted(found.items(), key=lambda each: -len(each[1])):
        print(f"\n{len(files)}: {verdict}", *files, sep="\n  ")


if __name__ == "__main__":
    main()
