"""Runs the text recipes in a checkout of LLaMA-Factory, for one step on a tiny model in their model's place.

    python evaluation/recipes.py CHECKOUT

A recipe that needs a launcher goes through `llmtune check` instead. Those in examples/v1 have another format.
"""

import argparse
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from harness.commands import command_line, run_command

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


def error_of(file: Path, recipe: dict, overrides: dict) -> str:
    """Returns the first line of the error, or nothing if the recipe runs."""
    name, *flags = command_for(recipe)
    overriding = [f"--{key}={value}" for key, value in overrides.items() if key in recipe]
    command = command_line(name, file, *dict.fromkeys([*flags, *overriding]))
    process = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not process.returncode:
        return ""
    error = process.stderr.partition("llmtune: error: ")[2].partition("\n")[0]
    return error or f"The command crashed with status {process.returncode}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    os.chdir(parser.parse_args().checkout)  # its recipes name files from there
    outcomes = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        model, adapter = save_tiny_model(Path(scratch, "model")), Path(scratch, "adapter")
        run_command(model=model, dataset="identity", max_steps=1, learning_rate=0.01, output_dir=adapter)
        for number, file in enumerate(sorted(Path("examples").rglob("*.yaml"))):
            recipe = yaml.safe_load(file.read_bytes())
            if "v1" not in file.parts and "model_name_or_path" in recipe and "vl" not in file.stem:
                outputs = dict.fromkeys(("output_dir", "export_dir"), Path(scratch, str(number)))
                models = {"model_name_or_path": model, "adapter_name_or_path": adapter}
                outcome = error_of(file, recipe, SMALL | outputs | models) or "These run."
                outcomes[outcome].append(str(file.relative_to("examples")))
    for outcome, files in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(files)}: {outcome}", *files, sep="\n  ")


if __name__ == "__main__":
    main()
