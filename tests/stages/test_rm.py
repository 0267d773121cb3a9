import shutil

import datasets
import pytest
import torch
import trl
from huggingface_hub import ModelCard
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, TrainerCallback

from llmtune import UsageError
from reference import curve, plain_scores
from sweeps import sweep
from tiny import FAMILIES, PAIRS, chat, make_tokenizer, save_model

WHOLE = [
    {side: [*row["prompt"], {"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for row in PAIRS
]
BARE = [{side: row[side] for side in ("chosen", "rejected")} for row in PAIRS]


def assert_metrics_are_plain(metrics, run, rows):
    chosen, rejected = (plain_scores(run, [row[side] for row in rows]) for side in ("chosen", "rejected"))
    assert (chosen - rejected).abs().min() > 1e-3
    assert metrics["eval_margin"] == pytest.approx((chosen - rejected).mean().item(), abs=1e-4)
    assert metrics["eval_accuracy"] == pytest.approx((chosen > rejected).float().mean().item())


@pytest.mark.parametrize(
    ("rows", "centring"),
    [(WHOLE, 0.0), (BARE, 0.0), ([row | {"margin": index / 4} for index, row in enumerate(WHOLE)], 0.1)],
    ids=["chats", "bare texts", "margin and centring"],
)
def test_the_loss_curve_equals_trls_from_the_same_weights(rows, centring, train, tmp_path):
    start = train(stage="rm", dataset=rows, finetuning_type="full", learning_rate=1e-3).output_dir
    schedule = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": 4,
        "learning_rate": 1e-3,
        "logging_steps": 1,
        "center_rewards_coefficient": centring,
        "bf16": False,
        "use_cpu": True,
    }
    ours = train(stage="rm", model_name_or_path=start, dataset=rows, finetuning_type="full", **schedule)

    model = AutoModelForSequenceClassification.from_pretrained(start, num_labels=1)
    model.score.weight.data = load_file(start / "value_head.safetensors")["weight"]
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"  # transformers would score before an end token that is also the pad token
    data = datasets.Dataset.from_list(rows)
    peer = trl.RewardTrainer(
        model, trl.RewardConfig(tmp_path / "trl", **schedule), train_dataset=data, processing_class=tokenizer
    )
    peer.train()
    for name in ("loss", "accuracy", "margin"):
        assert len(curve(ours.history, name)) == 6
        assert curve(ours.history, name) == pytest.approx(curve(peer.state.log_history, name), abs=1e-4)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("packing", [True, False])
def test_the_score_is_at_the_end_although_the_pad_token_ends_every_turn(size, packing, train, rm_run):
    rows = [
        {
            side: chat("Hi", "Yes", "Which?", "It is " * count + word)["messages"]
            for side, word in words.items()
        }
        for count in (1, 3, 9)
        for words in [{"chosen": "blue", "rejected": "red"}]
    ]
    flags = {"per_device_eval_batch_size": size, "packing": packing, "learning_rate": 0}
    result = train(stage="rm", model_name_or_path=rm_run, dataset=PAIRS, eval_dataset=rows, **flags)
    assert_metrics_are_plain(result.metrics, rm_run, rows)


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["llama", "gpt2", "lfm2"]))
def test_live_reloaded_and_merged_scores_agree_on_every_family(family, method, train, tmp_path):
    flags = {"stage": "rm", "dataset": PAIRS, "eval_dataset": WHOLE}
    result = train(model_name_or_path=save_model(tmp_path / "model", family), finetuning_type=method, **flags)
    assert_metrics_are_plain(result.metrics, result.output_dir, WHOLE)
    if family == "llama":
        merged = train(model_name_or_path=result.output_dir, finetuning_type="full", learning_rate=0, **flags)
        assert_metrics_are_plain(result.metrics, merged.output_dir, WHOLE)


@pytest.mark.parametrize("held_out", [False, True])
def test_the_spread_of_the_scores_is_stored(held_out, train):
    rows = WHOLE[:3] if held_out else WHOLE
    result = train(stage="rm", dataset=WHOLE, eval_dataset=rows if held_out else None)
    scores = plain_scores(result.output_dir, [chat for row in rows for chat in row.values()])
    with safe_open(result.output_dir / "value_head.safetensors", "pt") as file:
        stored = float(file.metadata()["mean"]), float(file.metadata()["std"])
    assert stored == pytest.approx((scores.mean().item(), scores.std(correction=0).item()), abs=1e-4)
    assert stored == (result.metrics["score_mean"], result.metrics["score_std"])


def test_a_ranked_list_trains_as_its_pairs_do_with_its_prompt_computed_once(train, rm_run):
    class CountTokens(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.get_input_embeddings().register_forward_hook(lambda _, ids, __: seen.append(ids[0].numel()))

    seen, question, answers = [], "Which? " * 30, ["Blue", "Red", "None"]
    flags = {"stage": "rm", "model_name_or_path": rm_run}
    ranked = train([CountTokens()], dataset=[{"prompt": question, "responses": answers}], **flags)
    pairs = [
        {"prompt": question, "chosen": answers[a], "rejected": answers[b]}
        for a, b in ((0, 1), (0, 2), (1, 2))
    ]
    assert curve(ranked.history) == pytest.approx(curve(train(dataset=pairs, **flags).history), abs=1e-5)
    assert 1 < seen[0] / len(make_tokenizer().encode(question)) < 1.3


def test_a_lost_head_is_not_replaced(train, rm_run, tmp_path):
    broken = shutil.copytree(rm_run, tmp_path / "broken")
    (broken / "value_head.safetensors").unlink()
    with pytest.raises(UsageError, match="has lost its head"):
        train(stage="rm", model_name_or_path=broken, dataset=PAIRS)


def test_the_cards_example_gives_the_score(rm_run):
    code, names = ModelCard.load(rm_run / "README.md").text.split("```python")[1].strip("`\n"), {}
    exec(code.replace("path/to/this/folder", str(rm_run)), names)
    torch.testing.assert_close(names["score"], plain_scores(rm_run, [names["chat"]])[0])


def test_the_cards_example_closes_a_chat_that_the_template_leaves_open(train, export):
    run, names = train(stage="rm", dataset=PAIRS, template="glm4", learning_rate=1e-2).output_dir, {}
    for folder in (run, export(run)):
        code = ModelCard.load(folder / "README.md").text.split("```python")[1].strip("`\n")
        exec(code.replace("path/to/this/folder", str(folder)), names.setdefault(folder, {}))
    torch.testing.assert_close(*(weights["score"] for weights in names.values()), atol=1e-4, rtol=0)
