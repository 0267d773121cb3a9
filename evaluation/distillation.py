"""Has SmolLM2-360M-Instruct teach the 135M model, beside sft on the same records and steps.

python evaluation/distillation.py DATA
"""

import argparse
import json
import random
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.commands import print_table, train_once, write_records

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAINED, HELD_OUT, MOST_CHARACTERS = 160, 48, 600


def short_chats(file: Path) -> list[list[dict[str, str]]]:
    rows = [row for row in json.loads(file.read_bytes()) if not row["context"]]
    random.Random(0).shuffle(rows)
    return [
        [{"role": "user", "content": row["instruction"]}, {"role": "assistant", "content": row["response"]}]
        for row in rows
        if len(row["instruction"] + row["response"]) < MOST_CHARACTERS
    ]


@torch.no_grad()
def predictions(name: str, adapter: Path | None, chats: list) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the log-probabilities [tokens, vocabulary] over all replies, and the replies' tokens."""
    tokenizer = AutoTokenizer.from_pretrained(STUDENT)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, adapter) if adapter else model
    logprobs, targets = [], []
    for chat in chats:
        start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        ids = torch.tensor(tokenizer.apply_chat_template(chat, return_dict=False)[:-1])  # less a line break
        logprobs.append(model(ids[None]).logits[0, start - 1 : -1].log_softmax(1))
        targets.append(ids[start:])
    return torch.cat(logprobs), torch.cat(targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/distillation"))
    args = parser.parse_args()
    out, chats = args.output_dir, short_chats(args.data / "sft" / "dolly_shard.json")
    held_out, trained = chats[:HELD_OUT], chats[HELD_OUT : HELD_OUT + TRAINED]
    shared = {
        "model_name_or_path": STUDENT,
        "dataset": write_records(out / "train.jsonl", ({"messages": chat} for chat in trained)),
        "learning_rate": 1e-3,
        "warmup_steps": 0,
        "per_device_train_batch_size": 4,
        "num_train_epochs": 1,
        "bf16": False,
    }
    train_once(out / "sft", stage="sft", **shared)
    train_once(out / "distill", stage="distill", teacher_model=TEACHER, **shared)

    teacher, targets = predictions(TEACHER, None, held_out)

    def measure(student: torch.Tensor) -> dict[str, float]:
        return {
            "KL from the teacher": (teacher.exp() * (teacher - student)).sum(1).mean().item(),
            "same likeliest token": (student.argmax(1) == teacher.argmax(1)).float().mean().item(),
            "loss": torch.nn.functional.nll_loss(student, targets).item(),
        }

    runs = {"student": None, "after sft": out / "sft", "after distill": out / "distill"}
    rows = {name: measure(predictions(STUDENT, run, held_out)[0]) for name, run in runs.items()}
    print_table(rows | {"teacher": measure(teacher)})
    print(f"\nThe runs had {len(trained)} records. The held-out replies have {len(targets):,} tokens.")


if __name__ == "__main__":
    main()
