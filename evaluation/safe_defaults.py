"""Checks that a stage's defaults teach a preference, and do not damage the model's other answers.

    python evaluation/safe_defaults.py DATA --stages dpo kto ppo grpo

Stock transformers and peft take the measures. A pair is right if tuning has raised the log-probability of its
chosen answer by more than that of its rejected one.
"""

import argparse
import itertools
import json
import random
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.commands import curve, print_table, train_once, write_records

TRAINED, HELD_OUT, STEPS, BATCH = 800, 200, 100, 16
REWARD_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Sampling is what takes the time on a CPU. Smaller steps are noisier, and so no safer.
ONLINE = {"ppo": {}, "grpo": {"per_device_train_batch_size": 2, "num_generations": 4}}


@torch.no_grad()
def answer_logprobs(model, tokenizer, records: list[dict], column: str) -> torch.Tensor:
    """Returns the log-probability and the length of each record's answer, as [records, 2]."""
    questions = ["\n".join(filter(None, (record["instruction"], record["input"]))) for record in records]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    answers = [[*tokenizer.encode(record[column]), tokenizer.eos_token_id] for record in records]
    order = sorted(range(len(records)), key=lambda index: len(prompts[index]) + len(answers[index]))
    totals = torch.zeros(len(records), 2)
    for batch in torch.tensor(order).split(BATCH):
        rows = [torch.tensor(prompts[index] + answers[index]) for index in batch]
        ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # no real token sees the padding
        hidden = model.get_decoder()(input_ids=ids, use_cache=False).last_hidden_state
        for states, index in zip(hidden, batch, strict=True):
            answer = torch.tensor(answers[index])
            logits = model.get_output_embeddings()(states[len(prompts[index]) - 1 :][: len(answer)])
            loss = torch.nn.functional.cross_entropy(logits.float(), answer, reduction="sum")
            totals[index] = torch.tensor([-loss, len(answer)])
    return totals


def measure(name: str, run: Path | None, pairs: list[dict], ordinary: dict[str, list[dict]]) -> dict:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    if run:
        model = PeftModel.from_pretrained(model, run, autocast_adapter_dtype=False)
    chosen, rejected = (answer_logprobs(model, tokenizer, pairs, side) for side in ("chosen", "rejected"))
    figures = {"margins": (chosen - rejected)[:, 0].tolist()}
    for kind, records in ordinary.items():
        logprob, tokens = answer_logprobs(model, tokenizer, records, "output").sum(0).tolist()
        figures[f"loss on {kind}"] = -logprob / tokens
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--stages", nargs="+", choices=["dpo", "kto", *ONLINE], default=["dpo"])
    parser.add_argument("--flags", nargs="+", type=json.loads, default=[{}], help="to try, each as JSON")
    parser.add_argument("--output_dir", type=Path, default=Path("runs/safe-defaults"))
    args = parser.parse_args()
    pairs = json.loads((args.data / "preference" / "rasbt_short_pairs.json").read_bytes())
    random.Random(0).shuffle(pairs)
    held_out = [pair for pair in pairs[TRAINED:] if pair["chosen"] != pair["rejected"]][:HELD_OUT]
    alpaca = json.loads((args.data / "sft" / "alpaca_en_demo.json").read_bytes())
    # A change of tone shows in an answer's first words, and so short answers are the harder test.
    short = [record for record in alpaca if len(record["output"]) < 300]
    ordinary = {"Alpaca answers": alpaca[:32], "short Alpaca answers": short[:48]}
    data = write_records(args.output_dir / "pairs.jsonl", pairs[:TRAINED])
    (out := args.output_dir / Path(args.model).name).mkdir(exist_ok=True)
    if not (cached := out / "base.json").exists():
        cached.write_text(json.dumps(measure(args.model, None, held_out, ordinary)))
    base = json.loads(cached.read_bytes())
    base_margins = torch.tensor(base.pop("margins"))

    table, shared = {"base": {"pairs right": torch.nan, **base}}, {"dataset": data, "max_steps": STEPS}
    for stage, flags in itertools.product(args.stages, args.flags):
        name = " ".join([stage, *(f"{flag}={value}" for flag, value in flags.items())])
        if stage in ONLINE:
            rm = train_once(args.output_dir / "rm", stage="rm", model_name_or_path=REWARD_BASE, **shared)
            flags = {"reward_model": rm, "max_new_tokens": 64, **ONLINE[stage], **flags}
        run = train_once(out / name, stage=stage, model_name_or_path=args.model, **shared | flags)
        tuned = measure(args.model, run, held_out, ordinary)
        is_right = torch.tensor(tuned.pop("margins")) > base_margins
        table[name] = {"pairs right": is_right.float().mean().item(), **tuned}
        if stage in ONLINE:
            quarters = torch.tensor(list(curve(run, "reward").values())).tensor_split(4)
            print(f"{name}: the reward by quarters is", *(f"{part.mean():.2f}" for part in quarters))
        print_table(table)


if __name__ == "__main__":
    main()
