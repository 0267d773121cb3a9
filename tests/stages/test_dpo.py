import math

import datasets
import pytest
import torch
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from llmtune import UsageError
from reference import assert_same, curve, load_plain, saved_weights
from tiny import END, PAIRS, TEMPLATE, chat, make_tokenizer, save_model

ANSWERED = [
    row | {side: [{"role": "assistant", "content": row[side]}] for side in ("chosen", "rejected")}
    for row in PAIRS
]
# One batch, three times. Plain SGD shows the gradient itself in the weights.
SCHEDULE = {
    "num_train_epochs": 3,
    "per_device_train_batch_size": 8,
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "bf16": False,
    "use_cpu": True,
}
DPO, CPO, ORPO = (trl.DPOTrainer, trl.DPOConfig), (CPOTrainer, CPOConfig), (ORPOTrainer, ORPOConfig)


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """Nothing follows its end token: trl would count that as part of the answer."""
    return save_model(tmp_path_factory.mktemp("start"), template=TEMPLATE.replace(f"{END}\n", END))


@pytest.mark.parametrize(
    ("ours", "peer", "theirs"),
    [
        ({"pref_beta": 0.3}, DPO, {"beta": 0.3}),
        (
            {"pref_ftx": 0.5, "micro_batch_tokens": 1},
            DPO,
            {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]},
        ),
        ({"pref_loss": "ipo", "pref_beta": 0.5}, DPO, {"loss_type": "ipo", "beta": 0.5}),
        # On one pair at a time, aot is the smoothed sigmoid loss.
        (
            {"dpo_label_smoothing": 0.2},
            DPO,
            {
                "loss_type": "aot",
                "label_smoothing": 0.2,
                "per_device_train_batch_size": 1,
                "gradient_accumulation_steps": 8,
            },
        ),
        ({"pref_loss": "simpo", "pref_beta": 2}, CPO, {"loss_type": "simpo", "beta": 2.0, "cpo_alpha": 0.0}),
        ({"pref_loss": "orpo", "train_on_prompt": True}, ORPO, {}),
    ],
    ids=["sigmoid", "with sft", "ipo", "smoothed", "simpo", "orpo"],
)
def test_loss_and_gradients_equal_trls(ours, peer, theirs, train, start, tmp_path):
    result = train(
        stage="dpo", model_name_or_path=start, dataset=ANSWERED, finetuning_type="full", **SCHEDULE | ours
    )

    (kind, config), model = peer, AutoModelForCausalLM.from_pretrained(start)
    trainer = kind(
        model=model,
        args=config(tmp_path / "trl", activation_checkpointing=False, **SCHEDULE | theirs),
        train_dataset=datasets.Dataset.from_list(ANSWERED),
        processing_class=AutoTokenizer.from_pretrained(start, add_bos_token=False),
    )
    trainer.train()
    for name in ("loss", "grad_norm"):
        expected = curve(trainer.state.log_history, name)
        assert curve(result.history, name) == pytest.approx(expected, rel=1e-4) and len(set(expected)) == 3
    torch.testing.assert_close(result.model.state_dict(), model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("flags", [{}, {"quantization_bit": 4}, {"finetuning_type": "full"}], ids=str)
def test_the_first_loss_is_ln_2_from_a_tuned_model_and_then_pairs_are_learnt(flags, train, sft_run):
    result = train(stage="dpo", model_name_or_path=sft_run, dataset=PAIRS, eval_dataset=PAIRS, **flags)
    assert curve(result.history)[0] == pytest.approx(math.log(2), abs=1e-5)
    assert result.metrics["eval_accuracy"] == 1 and result.metrics["eval_loss"] < 0.6


@pytest.mark.report
def test_a_run_reloads_and_exports(train, sft_run, export):
    result = train(stage="dpo", model_name_or_path=sft_run, dataset=PAIRS)
    assert_same(load_plain(result.output_dir), result.model)
    assert_same(load_plain(export(result)), result.model)
    assert "scores of the last pairs" in (result.output_dir / "report.html").read_text()


def test_another_reference_gives_other_rewards(train, sft_run, chat_model):
    result = train(stage="dpo", model_name_or_path=sft_run, ref_model=chat_model, dataset=PAIRS)
    assert result.history[0]["chosen_reward"] > 0.01  # sft has made those answers likelier


@pytest.mark.parametrize(("loss", "passes"), [("sigmoid", 2), ("simpo", 1)])
def test_a_prompt_is_computed_once_by_each_model_that_is_needed(loss, passes, train, dump):
    flags = {"stage": "dpo", "pref_loss": loss, "dataset": [PAIRS[2] | {"rejected": "No."}]}
    lines, sizes = dump(**flags), []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: sizes.append(args[0].numel()) if isinstance(module, torch.nn.Embedding) else None
    ):
        train(**flags)
    prompt = next(position for position, label in enumerate(lines[0]["labels"]) if label != -100)
    assert sizes.count(sum(len(line["input_ids"]) for line in lines) - prompt) == passes


def test_labels_are_the_answers_from_where_the_chats_part(dump):
    sides = {"chosen": chat("Hi", "Yo", "A?", "One", "B?", "Two"), "rejected": chat("Hi", "Yo", "A?", "None")}
    lines = dump([{side: row["messages"] for side, row in sides.items()}], stage="dpo")
    labelled = [
        make_tokenizer().decode([label for label in line["labels"] if label != -100]) for line in lines
    ]
    assert labelled == [f"One{END}Two{END}", f"None{END}"]


def test_the_opening_that_bare_texts_share_is_their_prompt(dump):
    lines = dump([{"chosen": "Snow melts, ~", "rejected": "Snow melts, ^^"}], stage="dpo")
    labelled = [
        make_tokenizer().decode([label for label in line["labels"] if label != -100]) for line in lines
    ]
    assert labelled == [f"~{END}", f"^^{END}"]


def test_dividing_changes_neither_training_nor_evaluation(train):
    flags = {"stage": "dpo", "dataset": PAIRS, "val_size": 3, "pref_ftx": 1, "optim": "sgd"}
    undivided = train(**flags)
    divided = train(**flags, packing=False, micro_batch_tokens=1, per_device_eval_batch_size=1)
    assert divided.metrics["eval_loss"] == pytest.approx(undivided.metrics["eval_loss"], abs=1e-5)
    torch.testing.assert_close(saved_weights(divided.output_dir), saved_weights(undivided.output_dir))


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"pref_loss": "orpo", "ref_model": "any"}, "--ref_model has no effect with --pref_loss orpo"),
        ({"pref_loss": "ipo", "dpo_label_smoothing": 0.1}, "--dpo_label_smoothing has no effect"),
        ({"simpo_gamma": 1}, "--simpo_gamma has no effect"),
        ({"train_on_prompt": True}, "--train_on_prompt has no effect"),
        ({"cutoff_len": 5}, "Nothing is left"),
    ],
    ids=str,
)
def test_mistakes(flags, error, train):
    with pytest.raises(UsageError, match=error):
        train(stage="dpo", dataset=PAIRS, **flags)
