import json

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from llmtune import UsageError
from reference import curve, saved_weights
from tiny import END, PAIRS, TEMPLATE, THUMBS, chat, make_tokenizer, save_model, write_records

# One batch, three times. Plain SGD shows the gradient itself in the weights.
SCHEDULE = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": len(THUMBS),
    "train_sampling_strategy": "sequential",
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 0.1,
    "logging_steps": 1,
    "bf16": False,
    "use_cpu": True,
}


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"pref_beta": 0.2, "kto_rejected_weight": 0.1}, {"beta": 0.2, "undesirable_weight": 0.1}),
        (
            {"pref_beta": 0.3, "kto_chosen_weight": 1.5, "undesirable_weight": 0.5, "micro_batch_tokens": 1},
            {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.5},
        ),
    ],
    ids=["packed", "one by one"],
)
def test_loss_and_gradients_equal_trls(ours, theirs, train, tmp_path):
    # Nothing follows its end token: trl would count that as part of the completion.
    start = save_model(tmp_path / "start", template=TEMPLATE.replace(f"{END}\n", END))
    # The KL pairs each record with its neighbour, and trl shuffles before it does that.
    data = {"model_name_or_path": start, "dataset": datasets.Dataset.from_list(THUMBS).shuffle(seed=42)}
    result = train(stage="kto", finetuning_type="full", **data, **SCHEDULE | ours)

    model, reference = (AutoModelForCausalLM.from_pretrained(start) for _ in range(2))
    trainer = trl.KTOTrainer(
        model=model,
        ref_model=reference,
        args=trl.KTOConfig(tmp_path / "trl", activation_checkpointing=False, **SCHEDULE | theirs),
        train_dataset=datasets.Dataset.from_list(THUMBS),
        processing_class=AutoTokenizer.from_pretrained(start, add_bos_token=False),
    )
    trainer.train()
    for name, other in {
        "loss": "loss",
        "grad_norm": "grad_norm",
        "kl": "kl",
        "margin": "rewards/margins",
    }.items():
        expected = curve(trainer.state.log_history, other)
        assert (
            curve(result.history, name) == pytest.approx(expected, rel=1e-4, abs=1e-5)
            and len(set(expected)) == 3
        )
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=1e-5, rtol=0)


def test_every_layout_gives_the_same_run(train, tmp_path):
    rows = [
        {"prompt": f"Ask {number}", "completion": f"Say {number}", "label": number % 3 == 0}
        for number in range(4)
    ]
    tagged = [chat(row["prompt"], row["completion"]) | {"good": row["label"]} for row in rows]
    write_records(tmp_path / "tagged.jsonl", tagged)
    columns = {"messages": "messages", "kto_tag": "good"}
    (tmp_path / "dataset_info.json").write_text(
        json.dumps({"own": {"file_name": "tagged.jsonl", "columns": columns}})
    )
    lines = [f"{row['prompt']};{row['completion']};{' Up' if row['label'] else 'FALSE'}" for row in rows]
    (tmp_path / "votes.csv").write_text("\n".join(["Prompt;Completion;Vote", *lines]))
    wanted = saved_weights(train(stage="kto", dataset=rows).output_dir)
    for flags in (
        {"dataset": [{"messages": record["messages"], "kto_tag": record["good"]} for record in tagged]},
        {"dataset": "own", "dataset_dir": tmp_path},
        {"dataset": tmp_path / "votes.csv", "label_column": "vote"},
    ):
        torch.testing.assert_close(
            saved_weights(train(stage="kto", **flags).output_dir), wanted, atol=0, rtol=0
        )


def test_only_the_last_completion_has_the_verdict(dump):
    [line] = dump([chat("Hi", "Ho", "And?", "Bye") | {"label": False}], stage="kto")
    assert make_tokenizer().decode([label for label in line["labels"] if label != -100]) == f"Bye{END}"


def test_pairs_are_taken_apart_and_learnt(train, sft_run):
    result = train(
        stage="kto", model_name_or_path=sft_run, dataset=PAIRS, eval_dataset=PAIRS, num_train_epochs=3
    )
    assert (
        curve(result.history)[0] == pytest.approx(0.5, abs=1e-5)
        and result.metrics["eval_chosen_weight"] == 0.5
    )
    assert result.metrics["eval_chosen_reward"] > 0 > result.metrics["eval_rejected_reward"]


def test_the_middle_of_a_ranking_is_left_out_aloud(dump, caplog):
    lines = dump([{"prompt": "Hi", "responses": ["Best", "Fair", "Worst"]}], stage="kto")
    texts = [make_tokenizer().decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert texts == [f"Best{END}", f"Worst{END}"] and "between the best and the worst" in caplog.text


def test_an_evaluation_does_not_depend_on_its_batch_size(train):
    flags = {"stage": "kto", "dataset": THUMBS, "eval_dataset": THUMBS, "finetuning_type": "full"}
    one, other = (train(per_device_eval_batch_size=size, **flags).metrics for size in (1, 5))
    assert one["eval_loss"] == pytest.approx(other["eval_loss"]) and one["eval_kl"] == pytest.approx(
        other["eval_kl"]
    )


def test_unbalanced_verdicts_get_a_warning_unless_they_are_weighted(train, caplog):
    rows = [record | {"label": index == 0} for index, record in enumerate(THUMBS)]
    flags = {"stage": "kto", "dataset": rows, "per_device_train_batch_size": len(rows), "max_steps": 2}
    train(kto_chosen_weight=len(rows) - 1, **flags)
    assert "outweighs" not in caplog.text
    train(**flags)
    assert "One kind of verdict outweighs the other" in caplog.text


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (chat("Hi", "Ho"), "there is no verdict.*\n.*--label_column"),
        (chat("Hi", "Ho") | {"label": 3}, "'label' must be true or false, not 3"),
        (chat("Hi", "Ho", "And?") | {"label": True}, "does not end in a completion"),
    ],
)
def test_a_bad_record_is_named(row, message, train):
    with pytest.raises(UsageError, match=f"record 1: .*{message}"):
        train(stage="kto", dataset=[row])


@pytest.mark.parametrize("loss", ["orpo", "simpo"])
def test_orpo_and_simpo_are_spellings_of_dpo(loss, train):
    spelt, as_dpo = train(stage=loss, dataset=PAIRS), train(stage="dpo", pref_loss=loss, dataset=PAIRS)
    torch.testing.assert_close(
        saved_weights(spelt.output_dir), saved_weights(as_dpo.output_dir), atol=0, rtol=0
    )
    with pytest.raises(UsageError, match="Remove the other --pref_loss"):
        train(stage=loss, pref_loss="ipo", dataset=PAIRS)
