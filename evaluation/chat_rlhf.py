"""Runs sft, rm and ppo in chat form, to make SmolLM2-135M-Instruct answer more politely.

    python evaluation/chat_rlhf.py DATA_FOLDER

DATA_FOLDER/preference/rasbt_short_pairs.json is the preference data of rasbt/LLMs-from-scratch on GitHub
(Apache-2.0), in which Llama 3.1 wrote a polite and an impolite version of each answer.
"""

import argparse
import json
import random
import re
import statistics
import time
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from commands import curve, distinct_bigrams, llmtune, print_table, results, sample, write_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, NEW_TOKENS = 100, 48
PPO_STEPS = 160  # 20 rollouts
# A crude check that owes nothing to the reward model.
COURTESY = re.compile(
    r"\b(please|thank|kindly|happy to|glad|would|could|might|perhaps|certainly)", re.IGNORECASE
)


def courtesy(texts: list[str]) -> float:
    return statistics.fmean(bool(COURTESY.search(text)) for text in texts)


def measure(run: Path, rows: list[dict[str, str]]) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(run)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), run)
    questions = ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in rows]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = sample(model, prompts, NEW_TOKENS, tokenizer.eos_token_id)
    texts = tokenizer.decode(answers, skip_special_tokens=True)
    print(
        *(f"{question!r} -> {text!r}" for question, text in zip(questions[:6], texts, strict=False)),
        "",
        sep="\n",
    )
    return {"courtesy words": courtesy(texts), "distinct bigrams": distinct_bigrams(answers)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/chat"))
    args, began = parser.parse_args(), time.monotonic()
    rows, out = (
        json.loads((args.folder / "preference" / "rasbt_short_pairs.json").read_bytes()),
        args.output_dir,
    )
    random.Random(0).shuffle(rows)
    held_out = rows[:HELD_OUT]
    # One file serves all three stages: sft reads `output`, rm the pair, and ppo the prompt.
    data = {
        "dataset": write_records(out / "train.jsonl", rows[HELD_OUT:]),
        "eval_dataset": write_records(out / "held_out.jsonl", held_out),
        "num_train_epochs": 1,
    }
    minutes = {
        "sft": llmtune(
            stage="sft", model_name_or_path=MODEL, output_dir=out / "sft", max_samples=400, **data
        ),
        "rm": llmtune(stage="rm", model_name_or_path=out / "sft", output_dir=out / "rm", **data),
        "ppo": llmtune(
            stage="ppo",
            model_name_or_path=out / "sft",
            reward_model=out / "rm",
            output_dir=out / "ppo",
            max_new_tokens=NEW_TOKENS,
            eval_on_start=True,
            max_steps=PPO_STEPS,
            **data,
        ),
    }

    table = {}
    for stage, place in (("sft", 0), ("ppo", -1)):
        names = ("reward", "kl", "answer_length", "stop_rate")
        logged = {name: list(curve(out / "ppo", f"eval_{name}").values())[place] for name in names}
        table[f"after {stage}"] = logged | measure(out / stage, held_out)
    print_table(table)
    shares = (f"{side} {courtesy([row[side] for row in rows]):.2f}" for side in ("chosen", "rejected"))
    print(f"\nCourtesy words in the data: {', '.join(shares)}.")
    rm = results(out / "rm")
    print(f"Reward model: accuracy {rm['eval_accuracy']:.3f}, standard deviation {rm['score_std']:.2f}.")
    times = ", ".join(f"{stage} {each:.1f}" for stage, each in minutes.items())
    print(f"Minutes: {times}, in all {(time.monotonic() - began) / 60:.1f}.")


if __name__ == "__main__":
    main()
