"""Teaches distilgpt2 to continue film reviews favourably: a reward model, PPO, and an independent judge.

    python evaluation/sentiment_rlhf.py DATA_FOLDER

DATA_FOLDER/sentiment has sst2_train.tsv and sst2_dev.tsv (a sentence, a tab, 0 or 1) from
clairett/pytorch-sentiment-classification on GitHub, labelled by the Stanford Sentiment Treebank's annotators.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from commands import curve, distinct_bigrams, llmtune, print_table, results, sample, write_rows

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PROMPT_TOKENS, NEW_TOKENS = 4, 16
PPO_STEPS = 640  # 80 rollouts


def read_sentences(path: Path) -> list[tuple[str, bool]]:
    rows = (line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines())
    return [(sentence, label == "1") for sentence, label in rows]


def make_pairs(sentences: list[tuple[str, bool]]) -> list[dict[str, str]]:
    good, bad = ([text for text, is_good in sentences if is_good == side] for side in (True, False))
    random.Random(0).shuffle(good)
    return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(good, bad, strict=False)]


@torch.no_grad()
def mean_kl(policy: PeftModel, prompts: list[list[int]], answers: list[list[int]]) -> float:
    """The exact KL to the base at each sampled token, summed over an answer."""
    total = 0.0
    for start in range(0, len(prompts), 16):
        pairs = list(zip(prompts[start : start + 16], answers[start : start + 16], strict=True))
        rows = [torch.tensor(prompt + answer[:-1]) for prompt, answer in pairs]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        own = policy(ids).logits.log_softmax(-1)
        with policy.disable_adapter():
            kl = (own.exp() * (own - policy(ids).logits.log_softmax(-1))).sum(-1)
        for row, (prompt, answer) in zip(kl, pairs, strict=True):
            total += row[len(prompt) - 1 :][: len(answer)].sum().item()
    return total / len(prompts)


def judge(run: Path, prompts: list[list[int]], tokenizer) -> dict[str, dict[str, float]]:
    classify = pipeline("text-classification", JUDGE, device="cpu", batch_size=32)
    policy = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), run)

    def positive(rows: list[list[int]]) -> float:
        verdicts = classify(tokenizer.decode(rows, skip_special_tokens=True))
        return statistics.fmean(verdict["label"] == "POSITIVE" for verdict in verdicts)

    def measure(is_tuned: bool) -> dict[str, float]:
        answers = sample(policy, prompts, NEW_TOKENS, tokenizer.eos_token_id)
        whole = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        print(*map(repr, tokenizer.decode(whole[:4])), "", sep="\n")
        return {
            "positive, with its prompt": positive(whole),
            "positive, alone": positive(answers),
            "KL, nats": mean_kl(policy, prompts, answers) if is_tuned else 0.0,
            "distinct bigrams": distinct_bigrams(answers),
            "tokens": statistics.fmean(map(len, answers)),
        }

    with policy.disable_adapter():
        before = measure(is_tuned=False)
    return {"before": before, "after": measure(is_tuned=True)}


def plot(run: Path, path: Path) -> None:
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (name, title) in zip(
        figure.subplots(1, 2), {"reward": "reward", "kl": "KL, nats"}.items(), strict=True
    ):
        points = curve(run, name)
        axes.plot(list(points), list(points.values()), linewidth=1)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--fp32", action="store_true", help="even where bf16 is fast")
    args, began = parser.parse_args(), time.monotonic()
    out, tokenizer = args.output_dir, AutoTokenizer.from_pretrained(MODEL)
    shared = {"model_name_or_path": MODEL, "seed": args.seed, **({"bf16": False} if args.fp32 else {})}
    train, dev = (read_sentences(args.folder / "sentiment" / f"sst2_{part}.tsv") for part in ("train", "dev"))

    rm_minutes = llmtune(
        stage="rm",
        dataset=write_rows(out / "pairs.jsonl", make_pairs(train)),
        eval_dataset=write_rows(out / "dev_pairs.jsonl", make_pairs(dev)),
        output_dir=out / "rm",
        **shared,
    )
    openings, dev_openings = (
        [tokenizer.encode(text)[:PROMPT_TOKENS] for text, _ in part] for part in (train, dev)
    )
    ppo_minutes = llmtune(
        stage="ppo",
        reward_model=out / "rm",
        dataset=write_rows(out / "prompts.jsonl", ({"prompt": text} for text in tokenizer.decode(openings))),
        output_dir=out / "ppo",
        max_new_tokens=NEW_TOKENS,
        max_steps=PPO_STEPS,
        **shared,
    )

    print_table(judge(out / "ppo", dev_openings, tokenizer))
    plot(out / "ppo", out / "curve.png")
    print(f"\nReward model: accuracy {results(out / 'rm')['eval_accuracy']:.3f} on dev pairs.")
    print(
        f"Minutes: rm {rm_minutes:.1f}, ppo {ppo_minutes:.1f}, in all {(time.monotonic() - began) / 60:.1f}."
    )


if __name__ == "__main__":
    main()
