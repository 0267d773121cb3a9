import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from reference import answers, load_plain, plain_answer, plain_scores
from tiny import (
    CHATS,
    PAIRS,
    TEMPLATE,
    chat,
    make_tokenizer,
    read_records,
    save_classifier,
    save_model,
    write_records,
)

ASKED = [row["messages"][:-1] for row in CHATS]


def test_a_run_its_checkpoint_and_its_export_answer_as_plain_peft_in_any_batch(predict, sft_run, export):
    model, tokenizer = load_plain(sft_run), AutoTokenizer.from_pretrained(sft_run)
    expected = [plain_answer(model, tokenizer, messages) for messages in ASKED]
    for folder, size in ((sft_run, 1), (sft_run, 3), (sft_run / "checkpoint-2", 32), (export(sft_run), 5)):
        assert answers(predict(folder, CHATS, max_new_tokens=8, per_device_eval_batch_size=size)) == expected


@pytest.mark.parametrize(
    "flags", [{"finetuning_type": "prefix", "pre_seq_len": 4}, {"quantization_bit": 4}], ids=str
)
def test_a_prefix_and_quantization_come_with_the_run(flags, predict, train):
    result = train(**flags)
    expected = [plain_answer(result.model, result.tokenizer, messages) for messages in ASKED[:4]]
    assert answers(predict(result.output_dir, CHATS[:4], max_new_tokens=8)) == expected


def test_the_trained_template_system_prompt_and_stop_are_used(predict, train, base_model):
    flags = {
        "template": "chatml",
        "system_prompt": "Be brief.",
        "finetuning_type": "full",
        "num_train_epochs": 25,
    }
    result = train(model_name_or_path=base_model, dataset=CHATS[:1], **flags)
    expected = [{"row": 0, "prompt": "Name a colour.", "prediction": "Blue.", "stopped": True}]
    assert predict(result.output_dir, [{"prompt": "Name a colour."}]) == expected

    result = train(system_prompt="Be brief.")
    conversations = [chat("Is it far?", system=text)["messages"] for text in ("Be brief.", None)]
    with_it, without = (plain_answer(result.model, make_tokenizer(), messages) for messages in conversations)
    assert with_it != without
    for flags, text in (({}, with_it), ({"system_prompt": ""}, without)):
        assert answers(predict(result.output_dir, [chat("Is it far?")], max_new_tokens=8, **flags)) == [text]


def test_samples_follow_the_seed_and_not_the_batch(predict, chat_model):
    one, other, reseeded = (
        answers(predict(chat_model, CHATS[:1] * 4, max_new_tokens=5, temperature=1, **flags))
        for flags in ({"batch_size": 1}, {"batch_size": 3}, {"seed": 1})
    )
    assert one == other != reseeded and len(set(one)) == 4


def test_a_skipped_row_keeps_its_line(predict, chat_model, caplog):
    rows = [{"messages": 3}, CHATS[0], chat("word " * 99), CHATS[1], {"messages": 3}]
    lines = predict(chat_model, rows, max_new_tokens=2, cutoff_len=40, skip_bad_rows=True)
    assert [(line["row"], line["prediction"] is None) for line in lines] == list(enumerate([1, 0, 1, 0, 1]))
    assert "2 of 5 records are bad" in caplog.text and "over 39 tokens" in caplog.text


def test_lines_are_on_disk_as_the_work_goes(predict, chat_model, tmp_path):
    seen, path = set(), tmp_path / "out.jsonl"
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: seen.add(len(read_records(path)) if path.exists() else 0)
    ):
        predict(chat_model, CHATS, max_new_tokens=1, batch_size=3)
    assert seen == {0, 3, 6}


def test_a_reward_model_scores_answers_pairs_and_lists(predict, rm_run, export):
    pair, good = PAIRS[2], CHATS[2]["messages"]
    bad = [*pair["prompt"], {"role": "assistant", "content": pair["rejected"]}]
    high, low = (pytest.approx(score.item(), abs=1e-4) for score in plain_scores(rm_run, [good, bad]))
    rows = [CHATS[2], pair, {"prompt": pair["prompt"], "responses": [pair["rejected"], pair["chosen"]]}]
    for model in (rm_run, export(rm_run)):
        assert predict(model, rows) == [
            {"row": 0, "score": high},
            {"row": 1, "chosen_score": high, "rejected_score": low},
            {"row": 2, "scores": [low, high]},
        ]


def test_a_classifier_scores_bare_text(predict, tmp_path):
    folder = save_classifier(tmp_path / "classifier")
    (folder / "chat_template.jinja").unlink()
    inputs = AutoTokenizer.from_pretrained(folder)("A fine film.", return_tensors="pt")
    no, yes = AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits[0].tolist()
    assert predict(folder, [{"text": "A fine film."}], reward_label=1)[0]["score"] == pytest.approx(
        yes - no, abs=1e-5
    )


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"output_file": None}, "--output_file is required"),
        ({"dataset": None}, "--dataset is required"),
        ({"output_file": "rows.jsonl"}, "would overwrite the data"),
        ({"output_file": "."}, "is a folder"),
        ({"learning_rate": 1}, "no option --learning_rate"),
        ({"n_shot": 1}, "--n_shot has no effect in `llmtune predict`"),
        ({"do_sample": False, "top_p": 0.5}, "--top_p has no effect with --do_sample false"),
        ({"dataset": "bad.jsonl"}, "bad.jsonl, line 9"),
        ({"model": "@rm", "temperature": 1}, "--temperature has no effect on"),
    ],
    ids=str,
)
def test_a_mistake_leaves_the_earlier_results(
    flags, error, command, chat_model, rm_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (
        write_records(tmp_path / "rows.jsonl", CHATS),
        write_records(tmp_path / "bad.jsonl", [*CHATS, {"messages": 3}]),
    )
    earlier = write_records(tmp_path / "out.jsonl", [{"prediction": "kept"}])
    model = rm_run if flags.get("model") else chat_model
    command("predict", error, **{"dataset": "rows.jsonl", "output_file": earlier} | flags | {"model": model})
    assert (
        read_records(earlier) == [{"prediction": "kept"}] and read_records(tmp_path / "rows.jsonl") == CHATS
    )


def test_a_template_may_drop_the_reasoning_of_earlier_answers(predict, tmp_path):
    model = save_model(
        tmp_path / "model",
        template=TEMPLATE.replace("message.content", "message.content.split('</think>')[-1]"),
    )
    with_it, without = predict(
        model, [chat("Hi", text, "Why?") for text in ("<think>Hm</think>Yes", "Yes")], max_new_tokens=4
    )
    assert with_it["prediction"] == without["prediction"]
