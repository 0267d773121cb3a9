import json
import math

import pytest
import torch
from transformers import AutoTokenizer

from reference import load_plain, mean_loss, plain_answer, plain_scores
from tiny import CHATS, PAIRS, chat, make_tokenizer, save_model, write_records


def plain_loss(folder, lines):
    with torch.no_grad():
        return mean_loss(load_plain(folder), [(line["input_ids"], line["labels"]) for line in lines]).item()


def test_loss_is_that_of_plain_transformers_beside_the_base(evaluate, dump, sft_run, chat_model):
    found, lines = evaluate(sft_run, "loss", CHATS, compare="base", micro_batch_tokens=60), dump(CHATS)
    tuned, base = plain_loss(sft_run, lines), plain_loss(chat_model, lines)
    assert found["metrics"]["loss"] == pytest.approx(tuned, abs=1e-5)
    assert found["metrics"]["perplexity"] == pytest.approx(math.exp(tuned), rel=1e-4)
    assert found["compared"]["metrics"]["loss"] == pytest.approx(base, abs=1e-5)
    low, high = found["differences"]["loss"]["interval"]
    assert low < found["differences"]["loss"]["difference"] == pytest.approx(tuned - base, abs=1e-5)
    assert tuned - base < high < 0


def test_loss_on_text_is_what_the_run_logged(evaluate, train, tmp_path):
    (text := tmp_path / "text.txt").write_text(f"Some text: {CHATS}")
    result = train(stage="pt", dataset=text, eval_dataset=text, cutoff_len=64, add_eos_token=False)
    logged = {name: result.metrics[f"eval_{name}"] for name in ("loss", "perplexity", "token_accuracy")}
    assert evaluate(result.output_dir, "loss", text)["metrics"] == pytest.approx(logged, rel=1e-5)


def test_the_base_of_a_chain_is_its_start_under_the_trained_template(evaluate, train, dump, base_model):
    full = train(model_name_or_path=base_model, template="chatml", finetuning_type="full").output_dir
    found = evaluate(train(model_name_or_path=full).output_dir, "loss", CHATS, compare="base")["compared"]
    assert found["model"] == str(base_model)
    lines = dump(CHATS, model_name_or_path=full)
    assert found["metrics"]["loss"] == pytest.approx(plain_loss(base_model, lines), abs=1e-5)


def test_the_table_and_the_json_say_the_same(command, sft_run, chats):
    printed = command("eval", model=sft_run, task="loss", dataset=chats, compare=sft_run, json=True)
    found = json.loads(printed.out)
    assert found["differences"]["loss"] == {"difference": 0, "interval": [0, 0]}
    loss = f"{found['metrics']['loss']:.4f}"
    assert ["loss", loss, loss, "+0.0000", "+0.0000", "to", "+0.0000"] in map(
        str.split, printed.err.split("\n")
    )


def test_generation_during_sft_and_afterwards_agree(evaluate, train):
    held_out = [CHATS[0], chat("Say hello.", "Hello, and welcome."), CHATS[2]]
    flags = {"finetuning_type": "full", "num_train_epochs": 15, "eval_strategy": "no", "max_new_tokens": 20}
    result = train(dataset=[CHATS[0], CHATS[4]], eval_dataset=held_out, predict_with_generate=True, **flags)
    found = evaluate(result.output_dir, "generation", held_out, max_new_tokens=20)
    assert [(item["prediction"], item["reference"]) for item in found["items"]] == [
        (
            plain_answer(result.model, result.tokenizer, row["messages"][:-1], 20),
            row["messages"][-1]["content"],
        )
        for row in held_out
    ]
    assert found["metrics"] == pytest.approx(
        {name: result.metrics[f"eval_{name}"] for name in found["metrics"]}
    )
    assert len(found["metrics"]) == 9 and found["metrics"]["exact_match"] == pytest.approx(1 / 3)


def test_a_generated_metric_can_pick_the_best_model(train):
    flags = {
        "val_size": 2,
        "predict_with_generate": True,
        "max_new_tokens": 2,
        "load_best_model_at_end": True,
    }
    assert "eval_rouge_l" in train(metric_for_best_model="rouge_l", **flags).metrics


def test_a_reward_models_accuracy(evaluate, rm_run):
    rows = [*PAIRS[:3], PAIRS[3] | {"chosen": PAIRS[3]["rejected"], "rejected": PAIRS[3]["chosen"]}]
    chosen, rejected = (
        plain_scores(rm_run, [[*row["prompt"], {"role": "assistant", "content": row[side]}] for row in rows])
        for side in ("chosen", "rejected")
    )
    expected = {
        "accuracy": (chosen > rejected).float().mean().item(),
        "margin": (chosen - rejected).mean().item(),
    }
    assert evaluate(rm_run, "preference", rows)["metrics"] == pytest.approx(expected, abs=1e-4)
    assert 0 < expected["accuracy"] < 1


def test_a_reward_model_scores_a_policys_answers(evaluate, sft_run, rm_run, chat_model):
    found = evaluate(sft_run, "preference", PAIRS, reward_model=rm_run, max_new_tokens=4, compare="base")
    tokenizer = AutoTokenizer.from_pretrained(sft_run)
    for folder, side in ((sft_run, found), (chat_model, found["compared"])):
        model, prompts = load_plain(folder), [row["prompt"] for row in PAIRS]
        chats = [
            [*prompt, {"role": "assistant", "content": plain_answer(model, tokenizer, prompt, 4)}]
            for prompt in prompts
        ]
        assert side["metrics"]["reward"] == pytest.approx(plain_scores(rm_run, chats).mean().item(), abs=1e-4)


def test_only_items_that_both_models_take_are_compared(evaluate, chat_model, tmp_path, caplog):
    short = save_model(tmp_path / "short", max_position_embeddings=30)
    found = evaluate(chat_model, "generation", CHATS, compare=short, max_new_tokens=1)
    assert 0 < found["count"] == found["compared"]["count"] < len(CHATS)
    assert "left out for all" in caplog.text


def test_mistakes(command, chat_model, rm_run, chats, tmp_path):
    other = save_model(tmp_path / "other")
    make_tokenizer().train_new_from_iterator(["some other words"], 300).save_pretrained(other)
    unanswered = write_records(tmp_path / "open.jsonl", [chat("Why?")])
    for error, flags in {
        "--dataset is required": {"task": None, "dataset": None},
        "cannot go with another": {"task": "loss,mmlu"},
        "--max_new_tokens has no effect with --task loss": {"max_new_tokens": 3},
        "no record of a base": {"compare": "base"},
        "another vocabulary": {"compare": other},
        "only one of the two is a reward model": {"compare": rm_run},
        "is a reward model": {"model": rm_run},
        "add --reward_model": {"task": "preference"},
        "no completion to compare with": {"task": "generation", "dataset": unanswered},
        "no regular expression": {"task": "generation", "answer_pattern": "("},
    }.items():
        command("eval", error, **{"model": chat_model, "task": "loss", "dataset": chats} | flags)


def test_a_flag_for_labels_displaces_the_runs_own(train, evaluate, command, chats):
    run = train(train_on_prompt=True).output_dir
    flags = {"model": run, "task": "loss", "dataset": chats, "mask_history": True}
    found, expected = evaluate(**flags), evaluate(**flags, train_on_prompt=False)
    assert found == expected != evaluate(run, "loss", chats)
    command("eval", "exclude each other", **flags, train_on_prompt=True)
