"""Teaches distilgpt2 to continue film reviews favourably, by PPO, DPO and GRPO, before an independent judge.

    python evaluation/sentiment_rlhf.py DATA_FOLDER

DATA_FOLDER/sentiment has sst2_train.tsv and sst2_dev.tsv (a sentence, a tab, 0 or 1) from
clairett/pytorch-sentiment-classification on GitHub, labelled by the Stanford Sentiment Treebank's annotators.
"""

import argparse
import itertools
import random
import statistics
from contextlib import nullcontext
from pathlib import Path

import torch
from matplotlib.figure import Figure
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from commands import distinct_bigrams, llmtune, print_table, results, sample, train_once, write_records

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
METHODS = ("ppo", "dpo", "grpo")
PROMPT_TOKENS, NEW_TOKENS = 4, 16
ROLLOUTS, ANSWERS = 80, 32  # in each
POINTS = 4  # on each method's curve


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


class Judge:
    """Measures a policy on the dev prompts with plain libraries, and by the reward that PPO and GRPO had."""

    def __init__(self, prompts: list[list[int]], tokenizer, reward_run: Path) -> None:
        self._prompts, self._tokenizer = prompts, tokenizer
        self._classify = pipeline("text-classification", JUDGE, device="cpu", batch_size=32)
        self._reward_model = _load(reward_run)
        self._head = load_file(reward_run / "value_head.safetensors")["weight"][0]

    def measure(self, run: Path, is_tuned: bool = True) -> dict[str, float]:
        policy = _load(run)
        with nullcontext() if is_tuned else policy.disable_adapter():
            answers = sample(policy, self._prompts, NEW_TOKENS, self._tokenizer.eos_token_id)
        whole = [prompt + answer for prompt, answer in zip(self._prompts, answers, strict=True)]
        figures = {
            "reward": self._reward(whole),
            "positive, with its prompt": self._positive(whole),
            "positive, alone": self._positive(answers),
            "KL, nats": mean_kl(policy, self._prompts, answers) if is_tuned else 0.0,
            "distinct bigrams": distinct_bigrams(answers),
            "tokens": statistics.fmean(map(len, answers)),
        }
        print(run, figures, *map(repr, self._tokenizer.decode(whole[:4])), "", sep="\n", flush=True)
        return figures

    def _positive(self, rows: list[list[int]]) -> float:
        verdicts = self._classify(self._tokenizer.decode(rows, skip_special_tokens=True))
        return statistics.fmean(verdict["label"] == "POSITIVE" for verdict in verdicts)

    @torch.no_grad()
    def _reward(self, rows: list[list[int]]) -> float:
        end = self._tokenizer.eos_token_id
        ended = [torch.tensor(row + [end] * (row[-1] != end)) for row in rows]
        scores = []
        for start in range(0, len(ended), 32):
            batch = ended[start : start + 32]
            ids = torch.nn.utils.rnn.pad_sequence(batch, batch_first=True)
            states = self._reward_model.get_base_model().base_model(ids).last_hidden_state
            scores += [
                (own[len(row) - 1] @ self._head).item() for own, row in zip(states, batch, strict=True)
            ]
        return statistics.fmean(scores)


def _load(run: Path) -> PeftModel:
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), run)


def plot(curves: dict[str, list[dict[str, float]]], path: Path) -> None:
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for method, points in curves.items():
        axes.plot(
            *([point[name] for point in points] for name in ("KL, nats", "reward")),
            marker="o",
            label=method.upper(),
        )
    axes.set(xlabel="KL, nats", ylabel="reward")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def compare_rates(rates: list[float], settings: dict[str, dict], judge: Judge, out: Path) -> None:
    """Trains each method at each learning rate, with nothing else changed from its defaults."""
    table = {"before": judge.measure(out / "rm", is_tuned=False)}
    for (method, flags), rate in itertools.product(settings.items(), rates):
        run = train_once(out / f"{method}-{rate}", stage=method, learning_rate=rate, **flags)
        table[f"{method} at {rate:g}"] = judge.measure(run)
    print_table(table)


def repeat(seeds: list[int], flags: dict, judge: Judge, out: Path) -> None:
    """Runs PPO once for each seed, with the same reward model."""
    table = {}
    for seed in seeds:
        run = train_once(out / f"ppo-seed-{seed}", stage="ppo", **flags | {"seed": seed})
        table[f"seed {seed}"] = judge.measure(run)
    rows = list(table.values())
    print_table(table | {"mean": {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rollouts", type=int, default=ROLLOUTS)
    parser.add_argument("--rates", nargs="+", type=float, help="instead, compare these learning rates")
    parser.add_argument("--seeds", nargs="+", type=int, help="instead, run PPO with each of these seeds")
    parser.add_argument("--max_samples", type=int, help="sentences of each file, for a quick trial")
    parser.add_argument("--dev_prompts", type=int, help="how many the judge takes; by default all")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--fp32", action="store_true", help="even where bf16 is fast")
    args = parser.parse_args()
    out, tokenizer = args.output_dir, AutoTokenizer.from_pretrained(MODEL)
    shared = {"model_name_or_path": MODEL, "seed": args.seed, **({"bf16": False} if args.fp32 else {})}
    train, dev = (
        read_sentences(args.folder / "sentiment" / f"sst2_{part}.tsv")[: args.max_samples]
        for part in ("train", "dev")
    )
    openings, dev_openings = (
        [tokenizer.encode(text)[:PROMPT_TOKENS] for text, _ in part] for part in (train, dev)
    )
    pairs = write_records(out / "pairs.jsonl", make_pairs(train))
    prompts = write_records(out / "prompts.jsonl", ({"prompt": text} for text in tokenizer.decode(openings)))
    dev_pairs = write_records(out / "dev_pairs.jsonl", make_pairs(dev))
    reward_run = train_once(out / "rm", stage="rm", dataset=pairs, eval_dataset=dev_pairs, **shared)

    online = {"reward_model": reward_run, "dataset": prompts, "max_new_tokens": NEW_TOKENS}
    settings = {
        "ppo": online | {"max_steps": 8 * args.rollouts},
        "dpo": {"dataset": pairs, "max_samples": args.rollouts * ANSWERS // 2},  # as many texts as the others
        "grpo": online | {"max_steps": args.rollouts, "per_device_train_batch_size": 4},
    }
    judge, table, curves = Judge(dev_openings[: args.dev_prompts], tokenizer, reward_run), {}, {}
    if args.rates:
        compare_rates(args.rates, {each: shared | settings[each] for each in args.methods}, judge, out)
        return
    if args.seeds:
        repeat(args.seeds, shared | settings["ppo"], judge, out)
        return
    settings["grpo"] |= {
        "max_steps": 2 * args.rollouts,
        "grpo_epochs": 2,
        "grpo_kl_coef": 0.1,
        "learning_rate": 2e-4,
    }
    table["before"] = judge.measure(reward_run, is_tuned=False) | {"minutes": 0.0}
    for method in args.methods:
        minutes = llmtune(
            stage=method, output_dir=out / method, save_steps=1 / POINTS, **shared, **settings[method]
        )
        saved = sorted((out / method).glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))
        curves[method] = [table["before"], *map(judge.measure, saved)]
        table[method] = curves[method][-1] | {"minutes": minutes}
    print_table(table)
    plot(curves, out / "curve.png")
    accuracy, rm_minutes = results(reward_run)["eval_accuracy"], results(reward_run)["train_runtime"] / 60
    print(f"\nReward model: accuracy {accuracy:.3f} on dev pairs, in {rm_minutes:.1f} minutes.")


if __name__ == "__main__":
    main()
