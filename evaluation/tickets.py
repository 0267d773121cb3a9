"""Takes a spreadsheet of support tickets to a model that routes them in Ollama.

    python evaluation/tickets.py DATA

It needs llama.cpp and Ollama on the PATH.
"""

import argparse
import csv
import json
import os
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from harness.commands import print_table, run_command, train_once

BASE, HELD_OUT = "HuggingFaceTB/SmolLM2-135M-Instruct", 400
INSTRUCTION = "Reply with the ticket's category and team as JSON."
# BANKING77 has one label. This model-written rule derives a second: the first word that the category has.
TEAMS = {
    "top-ups": ("top_up", "topping_up"),
    "transfers": ("transfer", "beneficiary", "receiving"),
    "cash": ("cash", "atm"),
    "currency": ("exchange", "currenc"),
    "identity": ("identity", "verify", "passcode", "pin"),
    "payments": ("payment", "refund", "charge"),
    "cards": ("card", "contactless"),
}


def write_spreadsheets(source: Path, folder: Path) -> list[dict[str, str]]:
    """Writes train.csv and test.csv, and returns the held-out tickets."""
    with source.open(encoding="utf-8", newline="") as file:
        rows = [row | {"team": team_of(row["category"])} for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    folder.mkdir(parents=True, exist_ok=True)
    for name, part in {"test": rows[:HELD_OUT], "train": rows[HELD_OUT:]}.items():
        with (folder / f"{name}.csv").open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(part)
    return rows[:HELD_OUT]


def team_of(category: str) -> str:
    matching = (team for team, words in TEAMS.items() if any(word in category.lower() for word in words))
    return next(matching, "accounts")


@contextmanager
def ollama(export: Path, store: Path) -> Iterator[str]:
    """Starts an Ollama of its own, creates the model `tickets` in it, and yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"OLLAMA_HOST": address, "OLLAMA_MODELS": str(store.resolve()), "OLLAMA_NO_CLOUD": "1"}
    options = {"env": os.environ | variables, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(["ollama", "serve"], **options) as server:
        try:
            while subprocess.run(["ollama", "list"], **options).returncode and server.poll() is None:
                time.sleep(0.5)
            subprocess.run(["ollama", "create", "tickets", "-f", export / "Modelfile"], check=True, **options)
            yield f"http://{address}"
        finally:
            server.terminate()


def ask(url: str, text: str) -> str:
    """Leaves the system prompt and sampling to the Modelfile. Ollama's /v1 would ignore its temperature."""
    messages = [{"role": "user", "content": text}]
    body = {"model": "tickets", "messages": messages, "stream": False, "options": {"num_predict": 48}}
    with urlopen(f"{url}/api/chat", json.dumps(body).encode()) as response:
        return json.load(response)["message"]["content"]


def parse_object(reply: str) -> dict | None:
    try:
        value = json.loads(reply)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def accuracy(replies: list[str], tickets: list[dict[str, str]]) -> dict[str, float]:
    """Grades with plain Python, so that all three models are measured alike and apart from llmtune."""
    objects = list(map(parse_object, replies))
    labels = [{name: ticket[name] for name in ("category", "team")} for ticket in tickets]
    pairs = list(zip(objects, labels, strict=True))
    counts = {
        "valid": sum(reply is not None for reply in objects),
        **{name: sum((reply or {}).get(name) == label[name] for reply, label in pairs) for name in labels[0]},
        "both": sum(reply == label for reply, label in pairs),
    }
    return {name: count / len(tickets) for name, count in counts.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/banking77"))
    args = parser.parse_args()
    out = args.output_dir
    tickets = write_spreadsheets(args.data / "pretrain" / "banking77_test.csv", out)
    run, export, test = out / "tickets", out / "tickets-gguf", out / "test.csv"

    train_once(
        run,
        model_name_or_path=BASE,
        dataset=out / "train.csv",
        prompt_column="text",
        response_column="category,team",
        system_prompt=INSTRUCTION,
        learning_rate=1e-3,
        warmup_steps=0,
        lora_rank=16,
        per_device_train_batch_size=16,
        num_train_epochs=3,
    )
    results = out / "eval.json"
    run_command(
        "eval", model_name_or_path=run, dataset=test, compare="base", max_new_tokens=48, output_file=results
    )
    run_command(
        "export", model_name_or_path=run, export_dir=export, gguf_type="q4_k_m", overwrite_export_dir=True
    )

    evaluation = json.loads(results.read_bytes())
    replies = {
        "base": [item["prediction"] for item in evaluation["compared_items"]],
        "run": [item["prediction"] for item in evaluation["items"]],
    }
    with ollama(export, out / "ollama") as url:
        replies["q4_k_m in Ollama"] = served = [ask(url, ticket["text"]) for ticket in tickets]
    print_table({name: accuracy(texts, tickets) for name, texts in replies.items()})
    same = sum(one == other for one, other in zip(served, replies["run"], strict=True))
    print(f"\nOllama gave the run's reply to {same} of {len(tickets)} tickets.")


if __name__ == "__main__":
    main()
