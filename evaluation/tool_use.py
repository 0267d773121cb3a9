"""Teaches SmolLM2-135M-Instruct by grpo to call a tool for sums that it cannot do by itself.

    python evaluation/tool_use.py

The problems are random numbers. In the chats that sft sees first, only some answers come from the tool.
"""

import argparse
import random
import runpy
from pathlib import Path

from transformers.utils import get_json_schema

from harness.commands import curve, print_table, train_once, write_records

MODEL, EXAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", Path(__file__).resolve().parents[1] / "examples"
CHATS, STEPS, PROMPTS, HELD_OUT = 96, 16, 4, 100
WITH_TOOL = 3  # one chat in so many
METRICS = {"right": "reward", "calls": "tool_calls", "failed calls": "tool_errors"}


def problem(first: int, second: int) -> dict[str, str]:
    return {"prompt": f"What is {first} + {second}?", "answer": str(first + second)}


def chat(first: int, second: int, calls: bool, tools: list[dict]) -> dict:
    question, answer = problem(first, second).values()
    call = {"type": "function", "function": {"name": "add", "arguments": {"first": first, "second": second}}}
    between = (
        [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": answer}] if calls else []
    )
    messages = [{"role": "user", "content": question}, *between, {"role": "assistant", "content": answer}]
    return {"messages": messages, "tools": tools}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/tool_use"))
    args = parser.parse_args()
    out, tools = args.output_dir, [get_json_schema(runpy.run_path(EXAMPLES / "tools.py")["add"])]
    numbers = iter(random.Random(0).sample(range(10**5, 10**6), 2 * (CHATS + STEPS * PROMPTS + HELD_OUT)))

    def problems(name: str, count: int) -> Path:
        return write_records(out / name, (problem(next(numbers), next(numbers)) for _ in range(count)))

    chats = (chat(next(numbers), next(numbers), index % WITH_TOOL == 0, tools) for index in range(CHATS))
    sft = train_once(
        out / "sft",
        stage="sft",
        model_name_or_path=MODEL,
        template="chatml",
        dataset=write_records(out / "chats.jsonl", chats),
        learning_rate=1e-3,
        per_device_train_batch_size=4,
        num_train_epochs=2,
        bf16=False,
    )
    flags = {
        "model_name_or_path": sft,
        "dataset": problems("train.jsonl", STEPS * PROMPTS),
        "eval_dataset": problems("held_out.jsonl", HELD_OUT),
        "tools": f"{EXAMPLES / 'tools.py'}:add",
        "reward_function": f"{EXAMPLES / 'rewards.py'}:correct",
        "num_generations": 4,
        "per_device_train_batch_size": PROMPTS,
        "max_new_tokens": 96,
        "max_turns": 2,
        "eval_on_start": True,
        "bf16": False,
    }
    run = train_once(out / "grpo", stage="grpo", **flags)
    curves = {title: curve(run, f"eval_{key}") for title, key in METRICS.items()}
    rows = {"after sft": 0, "after grpo": STEPS}
    print_table(
        {row: {title: values[step] for title, values in curves.items()} for row, step in rows.items()}
    )


if __name__ == "__main__":
    main()
