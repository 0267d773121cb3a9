"""Runs the recipe in examples/rlhf, and has its judge compare ppo, dpo, grpo and best-of-8 with sft.

    python evaluation/chat_rlhf.py DATA

Each seed has its own pairs, reward model and ppo run. The same command goes on where it stopped.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune
from harness.commands import final_metrics, print_table, run_command, train_once

RECIPE, RUNS = Path("examples/rlhf"), Path("runs/rlhf")
MODEL, SFT = "HuggingFaceTB/SmolLM2-135M-Instruct", RUNS / "sft"
QUESTIONS = RUNS / "data/test_questions.jsonl"
ALL_QUESTIONS = {"max_samples": 774}
VARIANTS_OF_PPO = {"ppo-long": ALL_QUESTIONS, "ppo-long-lambda-0.95": ALL_QUESTIONS | {"ppo_lambda": 0.95}}
METHODS = ("ppo", "dpo", "grpo", "best-of-8", *VARIANTS_OF_PPO)
SAMPLES, QUESTIONS_FOR_KL, ALPACA_RECORDS = 8, 100, 32

Reply = dict  # a line of `llmtune predict`


def recipe(name: str, **changes: object) -> dict:
    flags = yaml.safe_load((RECIPE / f"{name}.yaml").read_bytes())
    return {flag: value for flag, value in flags.items() if flag != "output_dir"} | changes


def train_reward_model(folder: Path, seed: int) -> Path:
    pairs = folder / "pairs.jsonl"
    if not (folder / "rm").exists():
        run_command("predict", **recipe("pairs", output_file=pairs, seed=seed))
    return train_once(folder / "rm", **recipe("rm", dataset=pairs, seed=seed))


def cached(path: Path, compute: Callable[[], object]):
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return json.loads(path.read_bytes())


def sample(run: Path, count: int, seed: int, **reward: object) -> list[list[Reply]]:
    """Returns `count` replies to each held-out question, from the whole distribution."""
    flags = {"dataset": QUESTIONS, "temperature": 1.0, "max_new_tokens": recipe("ppo")["max_new_tokens"]}
    flags |= reward or {"reward_function": recipe("pairs")["reward_function"]}
    replies = [line.record for line in llmtune.predict(run, num_generations=count, seed=seed, **flags)]
    return [replies[start : start + count] for start in range(0, len(replies), count)]


def best_of_8(reward_model: Path, seed: int) -> list[Reply]:
    """Chooses among finished replies, as `--keep best` does, and has the judge score the choice."""
    sys.path.insert(0, str(RECIPE))
    from judge import relevance

    groups = sample(SFT, SAMPLES, seed, reward_model=reward_model)
    best = [max(group, key=lambda reply: (reply["stopped"], reply["score"])) for group in groups]
    scores = relevance([reply["prompt"] for reply in best], [reply["prediction"] for reply in best])
    return [reply | {"score": score} for reply, score in zip(best, scores, strict=True)]


def length(reply: Reply) -> int:
    return len(tokenizer.encode(reply["prediction"]))


def compare(replies: list[Reply], sft_replies: list[list[Reply]]) -> dict[str, float]:
    """Each reply meets the one of sft's replies to its question that is nearest in length."""
    opponents = [
        min(group, key=lambda other: abs(length(other) - length(reply)))
        for reply, group in zip(replies, sft_replies, strict=True)
    ]
    wins = [
        (reply["score"] > opponent["score"]) + (reply["score"] == opponent["score"]) / 2
        for reply, opponent in zip(replies, opponents, strict=True)
    ]
    return {
        "wins": statistics.fmean(wins),
        "95% margin": 1.96 * statistics.stdev(wins) / math.sqrt(len(wins)),
        "judge's score": statistics.fmean(reply["score"] for reply in replies),
        "tokens": statistics.fmean(map(length, replies)),
        "opponent's tokens": statistics.fmean(map(length, opponents)),
        "finished": statistics.fmean(reply["stopped"] for reply in replies),
    }


@torch.no_grad()
def mean_kl(run: Path, replies: list[Reply]) -> float:
    """The exact KL from sft at each token, by stock peft, summed over a reply."""
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), run)
    model.load_adapter(SFT, "sft")

    def logprobs(adapter: str, prompt: list[int], completion: list[int]) -> torch.Tensor:
        model.set_adapter(adapter)
        ids = torch.tensor([prompt + completion[:-1]])
        return model(ids, logits_to_keep=len(completion)).logits.log_softmax(-1)

    total = 0.0
    for reply in replies:
        chat = [{"role": "user", "content": reply["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        completion = tokenizer.encode(reply["prediction"]) + [tokenizer.eos_token_id] * reply["stopped"]
        policy, reference = (logprobs(adapter, prompt, completion) for adapter in ("default", "sft"))
        total += (policy.exp() * (policy - reference)).sum().item()
    return total / len(replies)


def losses(run: Path, data: Path) -> dict[str, float]:
    sets = {
        "loss on HH chats": {"dataset": RUNS / "data/test_chats.jsonl"},
        "loss on Alpaca": {"dataset": data / "sft/alpaca_en_demo.json", "max_samples": ALPACA_RECORDS},
    }
    return cached(
        run / "losses.json",
        lambda: {
            name: llmtune.evaluate(run, task="loss", **flags).metrics["loss"] for name, flags in sets.items()
        },
    )


def measure(method: str, seed: int, sft_replies: list[list[Reply]], data: Path) -> dict[str, float]:
    folder = RUNS / f"seed-{seed}"
    reward_model = train_reward_model(folder, seed)
    print(f"The reward model's held-out accuracy is {final_metrics(reward_model)['eval_accuracy']:.3f}.")
    if method == "best-of-8":
        replies = cached(folder / "best-of-8.json", lambda: best_of_8(reward_model, seed))
        # This is the usual bound, from Stiennon et al. (2020), https://arxiv.org/abs/2009.01325.
        run, kl = SFT, math.log(SAMPLES) - (SAMPLES - 1) / SAMPLES
    else:
        inputs = {"dataset": folder / "pairs.jsonl"} if method == "dpo" else {"reward_model": reward_model}
        flags = recipe(method.partition("-")[0], seed=seed, **inputs, **VARIANTS_OF_PPO.get(method, {}))
        run = train_once(folder / method, **flags)
        replies = cached(run / "replies.json", lambda: [reply for (reply,) in sample(run, 1, seed)])
        kl = cached(run / "kl.json", lambda: mean_kl(run, replies[:QUESTIONS_FOR_KL]))
    return compare(replies, sft_replies) | {"KL, nats": kl} | losses(run, data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[42, 43], help="later ones run only ppo")
    args = parser.parse_args()
    chats = args.data / "preference/hh_helpful_short_pairs.json"
    subprocess.run([sys.executable, RECIPE / "prepare.py", chats], check=True)
    train_once(SFT, **recipe("sft"))
    sft_replies = cached(SFT / "replies.json", lambda: sample(SFT, SAMPLES, seed=0))

    # Each of sft's replies meets its others, which should give half of the wins.
    others = [[other for other in group if other is not reply] for group in sft_replies for reply in group]
    control = compare([reply for group in sft_replies for reply in group], others)
    table = {"sft": control | {"KL, nats": 0.0} | losses(SFT, args.data)}
    for seed in args.seeds:
        for method in args.methods if seed == args.seeds[0] else ["ppo"]:
            table[f"{method}, seed {seed}"] = measure(method, seed, sft_replies, args.data)
            print_table(table, digits=4)


tokenizer = AutoTokenizer.from_pretrained(MODEL)
if __name__ == "__main__":
    main()
