"""Runs sft, rm and then dpo or ppo in chat form, to make SmolLM2-135M-Instruct answer more politely.

    python evaluation/chat_rlhf.py DATA_FOLDER

DATA_FOLDER/preference/rasbt_short_pairs.json is the preference data of rasbt/LLMs-from-scratch on GitHub
(Apache-2.0), in which Llama 3.1 rewrote each plain answer to be either polite or impolite.
"""

import argparse
import itertools
import json
import random
import re
import statistics
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune
from commands import print_table, results, sample, train_once, write_records

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELD_OUT, SAMPLES, NEW_TOKENS = 100, 2, 48
# These crude checks owe nothing to the reward model, and no stage trains on them.
WORDS = {
    "courteous": r"(?i)\b(please|thank|kindly|happy to|glad|would|could|might|perhaps|certainly)",
    "rude": r"(?i)\b(obviously|duh|freaking|stupid|damn|geez|yourself|not that hard|get it)\b",
}


def shares(texts: list[str]) -> dict[str, float]:
    return {
        name: statistics.fmean(bool(re.search(words, each)) for each in texts)
        for name, words in WORDS.items()
    }


def recall(text: str, reference: str) -> float:
    found, wanted = (set(re.findall(r"\w+", each.lower())) for each in (text, reference))
    return len(found & wanted) / max(len(wanted), 1)


def measure(run: Path, rm: Path, rows: list[dict[str, str]]) -> dict[str, float]:
    tokenizer = AutoTokenizer.from_pretrained(run)
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), run)
    questions = ["\n".join(filter(None, (row["instruction"], row["input"]))) for row in rows]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = sample(model, prompts, NEW_TOKENS, tokenizer.eos_token_id, batch=32)
    texts, lengths = tokenizer.decode(answers, skip_special_tokens=True), list(map(len, answers))
    scorer = llmtune.load(rm, bf16=False)
    rewards = [scorer.score(*pair) for pair in zip(questions, texts, strict=True)]
    figures = {
        "reward": statistics.fmean(rewards),
        **shares(texts),
        "words of the plain answer": statistics.fmean(map(recall, texts, (row["output"] for row in rows))),
        "tokens": statistics.fmean(lengths),
        "share that end": statistics.fmean(each[-1] == tokenizer.eos_token_id for each in answers),
        "correlation of reward and length": statistics.correlation(rewards, lengths),
    }
    print(run, figures, *map(repr, texts[:6]), "", sep="\n", flush=True)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/chat"))
    parser.add_argument("--start", choices=["rewritten", "plain"], default="rewritten", help="sft's answers")
    parser.add_argument("--methods", nargs="*", choices=["ppo", "dpo"], default=["dpo"])
    parser.add_argument("--rates", nargs="+", type=float, default=[None], help="instead of the default")
    args = parser.parse_args()
    out = args.output_dir
    rows = json.loads((args.folder / "preference" / "rasbt_short_pairs.json").read_bytes())
    random.Random(0).shuffle(rows)
    held_out, trained = rows[:HELD_OUT], rows[HELD_OUT:]
    # RL can strengthen only what the policy sometimes says, so sft shows it both polite and impolite answers.
    rewritten = [
        row | {"output": row["rejected" if row["chosen"] == row["output"] else "chosen"]} for row in trained
    ]
    # sft reads `output`, rm and dpo the pair, and ppo the prompt.
    files = {
        name: write_records(out / f"{name}.jsonl", records)
        for name, records in {"plain": trained, "rewritten": rewritten, "held_out": held_out}.items()
    }
    shared = {"model_name_or_path": MODEL, "dataset": files["plain"], "num_train_epochs": 1, "bf16": False}
    rm = train_once(out / "rm", stage="rm", eval_dataset=files["held_out"], **shared)
    shared["dataset"] = files[args.start]
    sft = train_once(out / f"sft-{args.start}", stage="sft", learning_rate=1e-3, max_samples=600, **shared)

    settings = {
        "ppo": {"reward_model": rm, "max_new_tokens": NEW_TOKENS, "max_steps": 160},  # 20 rollouts
        "dpo": {"max_samples": 400},
    }
    table = {sft.name: measure(sft, rm, held_out * SAMPLES)}
    for method, rate in itertools.product(args.methods, args.rates):
        name = f"{method}-{args.start}-{rate or 'default'}"
        flags = shared | settings[method] | ({"learning_rate": rate} if rate else {})
        run = train_once(out / name, stage=method, **flags | {"model_name_or_path": sft})
        table[name] = measure(run, rm, held_out * SAMPLES)
    print_table(table)
    print_table({side: shares([row[side] for row in rows]) for side in ("output", "chosen", "rejected")})
    print(
        "\nThe reward model has an accuracy of {eval_accuracy:.3f}, and a spread of {score_std:.2f}.".format(
            **results(rm)
        )
    )


if __name__ == "__main__":
    main()
