"""Tries the text recipes in a checkout of another tool, with a tiny model in their model's place.

    python evaluation/recipes.py CHECKOUT [--tool axolotl]

LLaMA-Factory's take one step, or go through `llmtune check` if they need a launcher. Those in examples/v1
have another format. Other tools' go through `check` in this process, with stand-ins for their Hub data sets.
"""

import argparse
import contextlib
import io
import json
import logging
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import datasets
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import llmtune
from harness.commands import command_line, run_command

PASS = "These pass."
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# These stand in for a recipe's own values, where it has the key. All are about size or hardware.
SMALL = {"max_samples": 2, "preprocessing_num_workers": 1, "dataloader_num_workers": 0, "flash_attn": "auto"}
SMALL |= {"report_to": "none", "bf16": False, "pure_bf16": False, "galore_rank": 8, "apollo_rank": 8}
FOLDERS = {"axolotl": "examples", "ms-swift": "examples/yaml", "open-r1": "recipes"}
# These are about this machine, and what it can reach.
OFFLINE = {"tf32": None, "revision_of_model": None, "model_revision": None, "dataset_num_proc": None}
OFFLINE |= {"report_to": "none", "push_to_hub": False, "hub_model_id": None, "hub": "huggingface"}


def save_tiny_model(folder: Path, has_bytes_only: bool) -> Path:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    if has_bytes_only:  # which loads much faster
        tokenizer = tokenizer.train_new_from_iterator([[""]], vocab_size=1, show_progress=False)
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


def run_llama_factory(checkout: Path, scratch: Path, model: Path) -> Iterator[tuple[Path, str]]:
    os.chdir(checkout)  # its recipes name files from there
    adapter = scratch / "adapter"
    run_command(model=model, dataset="identity", max_steps=1, learning_rate=0.01, output_dir=adapter)
    for number, file in enumerate(sorted(Path("examples").rglob("*.yaml"))):
        recipe = yaml.safe_load(file.read_bytes())
        if "v1" not in file.parts and "model_name_or_path" in recipe and "vl" not in file.stem:
            outputs = dict.fromkeys(("output_dir", "export_dir"), scratch / str(number))
            models = {"model_name_or_path": model, "adapter_name_or_path": adapter}
            yield file.relative_to("examples"), error_of(file, recipe, SMALL | outputs | models)


def stand_in_record(recipe: dict, number: int) -> dict:
    """Returns a model-written record with the columns that the recipe names."""
    entry = (recipe.get("datasets") or recipe.get("pretraining_dataset") or [{}])[0]
    question, answer, kind = f"What is {number} + 1?", str(number + 1), str(entry.get("type"))
    role, content = (
        ("from", "value") if entry.get("field_messages") == "conversations" else ("role", "content")
    )
    user, good, bad = (
        {role: name, content: text}
        for name, text in (("user", question), ("assistant", answer), ("assistant", "No."))
    )
    if kind == "alpaca":
        return {"instruction": question, "input": "Be brief." * (number % 2), "output": answer}
    if kind in ("completion", "pretrain"):
        return {entry.get("field", "text"): f"{question} {answer}. " * 30}
    if kind.startswith("bradley_terry"):
        return {"system": "Be brief.", "input": question, "chosen": answer, "rejected": "No."}
    if "argilla" in kind:
        return {"prompt": question, "chosen": [user, good], "rejected": [user, bad]}
    if recipe.get("rl"):
        return {entry.get("field_messages", "messages"): [user], "chosen": good, "rejected": bad}
    if column := recipe.get("dataset_prompt_column"):
        return {column: question, "solution": answer}
    return {entry.get("field_messages", "messages"): [user, good]}


def check_error(recipe: dict, records: Path) -> str:
    """Returns every line of the error. The Hub's loader reads a local file, with the recipe's own split."""
    rows = [stand_in_record(recipe, number) for number in range(100)]
    records.write_text("".join(json.dumps(row) + "\n" for row in rows))
    load = datasets.load_dataset

    def load_stand_in(_: str, split: str | None, streaming: bool, **__: object) -> object:
        files = {"train": str(records), "test": str(records)}
        return load("json", data_files=files, split=split, streaming=streaming, cache_dir=str(records.parent))

    with mock.patch("datasets.load_dataset", load_stand_in), contextlib.redirect_stdout(io.StringIO()):
        try:
            llmtune.check(**recipe | OFFLINE, cache_dir=records.parent)
        except llmtune.UsageError as error:
            return str(error)
    return ""


def check_recipes(checkout: Path, tool: str, scratch: Path, model: Path) -> Iterator[tuple[Path, str]]:
    os.chdir(scratch)
    Path("deepspeed_configs").symlink_to(checkout / "deepspeed_configs")
    logging.disable(logging.WARNING)
    datasets.disable_progress_bars()
    for number, file in enumerate(sorted((checkout / FOLDERS[tool]).rglob("*.y*ml"))):
        recipe = yaml.safe_load(file.read_bytes())
        key = next((key for key in ("base_model", "model_name_or_path", "model") if key in recipe), None)
        is_left_out = {"archived", "dataset_filtering", "megatron"} & set(file.parts) or file.stem == "infer"
        if key and not (is_left_out or recipe.get("processor_type")):
            # The model keeps its name, by which a template's family is checked.
            recipe[key] = scratch / f"{number}-{recipe[key].replace('/', '-')}"
            recipe[key].symlink_to(model)
            recipe |= {"tokenizer_config": None} if "tokenizer_config" in recipe else {}
            yield file.relative_to(checkout), check_error(recipe, scratch / f"{number}.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tool", choices=["llama-factory", *FOLDERS], default="llama-factory")
    arguments = parser.parse_args()
    checkout, outcomes = arguments.checkout.resolve(), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model = save_tiny_model(scratch / "model", has_bytes_only=arguments.tool in FOLDERS)
        if arguments.tool in FOLDERS:
            errors = check_recipes(checkout, arguments.tool, scratch, model)
        else:
            errors = run_llama_factory(checkout, scratch, model)
        for file, error in errors:
            print(file, "is refused" if error else "passes", file=sys.stderr)
            outcomes[error or PASS].append(file)
    print(len(outcomes[PASS]), "of", sum(map(len, outcomes.values())), "pass.")
    for outcome, files in sorted(outcomes.items(), key=lambda item: -len(item[1])):
        print(f"\n{len(files)}: {outcome}", *files, sep="\n  ")


if __name__ == "__main__":
    main()
