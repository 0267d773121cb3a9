"""Teaches distilgpt2 to continue film reviews favourably, by PPO and by DPO, before an independent judge.

python evaluation/sentiment_rlhf.py DATA
"""

import argparse
import itertools
import random
import statistics
from contextlib import nullcontext
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline

from harness.commands import final_metrics, print_table, train_once, write_records

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
METHODS = ("ppo", "dpo")
PROMPT_TOKENS, NEW_TOKENS = 4, 16
ROLLOUTS, ROLLOUT_SIZE, STEPS_PER_ROLLOUT = 80, 32, 8


def read_sentences(path: Path) -> list[tuple[str, bool]]:
    rows = (line.rsplit("\t", 1) for line in path.read_text(encoding="utf-8").splitlines())
    return [(sentence, label == "1") for sentence, label in rows]


def make_pairs(sentences: list[tuple[str, bool]]) -> list[dict[str, str]]:
    good, bad = ([text for text, is_good in sentences if is_good == side] for side in (True, False))
    random.Random(0).shuffle(good)
    return [{"chosen": chosen, "rejected": rejected} for chosen, rejected in zip(good, bad, strict=False)]


@torch.no_grad()
def sample(policy: PeftModel, prompts: list[list[int]], stop: int) -> list[list[int]]:
    """Samples from the whole distribution. A completion includes its stop token."""
    torch.manual_seed(0)
    config = GenerationConfig(
        do_sample=True, top_k=0, max_new_tokens=NEW_TOKENS, eos_token_id=stop, pad_token_id=stop
    )
    completions = []
    # Given a slice of the prompts' states, torch may copy the head's weight once for each prompt.
    with policy.get_output_embeddings().register_forward_pre_hook(lambda _, args: args[0].contiguous()):
        for start in range(0, len(prompts), 64):
            rows = prompts[start : start + 64]
            width = max(map(len, rows))
            ids = torch.tensor([[stop] * (width - len(row)) + row for row in rows])
            mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])
            output = policy.generate(input_ids=ids, attention_mask=mask, generation_config=config)
            completions += output[:, width:].tolist()
    return [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in completions]


def distinct_bigrams(completions: list[list[int]]) -> float:
    bigrams = [pair for completion in completions for pair in itertools.pairwise(completion)]
    return len(set(bigrams)) / len(bigrams)


@torch.no_grad()
def mean_kl(policy: PeftModel, prompts: list[list[int]], completions: list[list[int]]) -> float:
    """The exact KL to the base at each sampled token, summed over a completion."""
    total = 0.0
    for start in range(0, len(prompts), 16):
        pairs = list(zip(prompts[start : start + 16], completions[start : start + 16], strict=True))
        rows = [torch.tensor(prompt + completion[:-1]) for prompt, completion in pairs]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        logprobs = policy(ids).logits.log_softmax(-1)
        with policy.disable_adapter():
            kl = (logprobs.exp() * (logprobs - policy(ids).logits.log_softmax(-1))).sum(-1)
        for row, (prompt, completion) in zip(kl, pairs, strict=True):
            total += row[len(prompt) - 1 :][: len(completion)].sum().item()
    return total / len(prompts)


class Judge:
    """Measures a policy on the dev prompts with plain libraries, and by the reward that PPO had."""

    def __init__(self, prompts: list[list[int]], tokenizer, reward_run: Path) -> None:
        self._prompts, self._tokenizer = prompts, tokenizer
        self._classify = pipeline("text-classification", JUDGE, device="cpu", batch_size=32)
        self._reward_model = _load(reward_run)
        self._head = load_file(reward_run / "value_head.safetensors")["weight"][0]

    def measure(self, run: Path, is_tuned: bool = True) -> dict[str, float]:
        policy = _load(run)
        with nullcontext() if is_tuned else policy.disable_adapter():
            completions = sample(policy, self._prompts, self._tokenizer.eos_token_id)
        texts = [prompt + completion for prompt, completion in zip(self._prompts, completions, strict=True)]
        figures = {
            "reward": self._reward(texts),
            "positive, with its prompt": self._positive(texts),
            "positive, alone": self._positive(completions),
            "KL, nats": mean_kl(policy, self._prompts, completions) if is_tuned else 0.0,
            "distinct bigrams": distinct_bigrams(completions),
            "tokens": statistics.fmean(map(len, completions)),
        }
        print(run, figures, *map(repr, self._tokenizer.decode(texts[:4])), "", sep="\n", flush=True)
        return figures

    def _positive(self, rows: list[list[int]]) -> float:
        labels = self._classify(self._tokenizer.decode(rows, skip_special_tokens=True))
        return statistics.fmean(label["label"] == "POSITIVE" for label in labels)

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
                (hidden[len(row) - 1] @ self._head).item() for hidden, row in zip(states, batch, strict=True)
            ]
        return statistics.fmean(scores)


def _load(run: Path) -> PeftModel:
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(MODEL), run)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--rollouts", type=int, default=ROLLOUTS)
    parser.add_argument("--max_samples", type=int, help="sentences of each file, for a quick trial")
    parser.add_argument("--dev_prompts", type=int, default=300, help="how many the judge takes")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--fp32", action="store_true", help="even where bf16 is fast")
    args = parser.parse_args()
    out, tokenizer = args.output_dir, AutoTokenizer.from_pretrained(MODEL)
    shared = {"model_name_or_path": MODEL, "seed": args.seed, **({"bf16": False} if args.fp32 else {})}
    train, dev = (
        read_sentences(args.data / "sentiment" / f"sst2_{part}.tsv")[: args.max_samples]
        for part in ("train", "dev")
    )
    openings, dev_openings = (
        [tokenizer.encode(text)[:PROMPT_TOKENS] for text, _ in part] for part in (train, dev)
    )
    pairs = write_records(out / "pairs.jsonl", make_pairs(train))
    prompts = write_records(out / "prompts.jsonl", ({"prompt": text} for text in tokenizer.decode(openings)))
    dev_pairs = write_records(out / "dev_pairs.jsonl", make_pairs(dev))
    reward_run = train_once(out / "rm", stage="rm", dataset=pairs, eval_dataset=dev_pairs, **shared)

    settings = {
        "ppo": {
            "ppo_lambda": 0.95,
            "reward_model": reward_run,
            "dataset": prompts,
            "max_new_tokens": NEW_TOKENS,
            "max_steps": STEPS_PER_ROLLOUT * args.rollouts,
        },
        "dpo": {"dataset": pairs, "max_samples": args.rollouts * ROLLOUT_SIZE // 2},  # as many texts as PPO
    }
    judge = Judge(dev_openings[: args.dev_prompts], tokenizer, reward_run)
    table = {"before": judge.measure(reward_run, is_tuned=False)}
    for method in args.methods:
        table[method] = judge.measure(train_once(out / method, stage=method, **shared, **settings[method]))
    print_table(table)
    print(f"\nThe reward model's accuracy on dev pairs is {final_metrics(reward_run)['eval_accuracy']:.3f}.")


if __name__ == "__main__":
    main()
