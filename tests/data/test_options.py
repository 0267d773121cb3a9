"""The flags that name columns, shape chats, skip rows and mix sets."""

import json
from collections import Counter
from datetime import date
from importlib.resources import files

import datasets
import pytest
import yaml
from transformers import AutoTokenizer

from llmtune import UsageError
from llmtune.apps.cli.main import main
from mishaps import Crash
from reference import curve
from tiny import CHATS, END, PAIRS, TEMPLATE, chat, make_tokenizer, write_records

TOKENIZER = make_tokenizer()
PUBLISHED = files("trl") / "chat_templates"


def texts(lines, key="input_ids"):
    return [TOKENIZER.decode([token for token in line[key] if token != -100]) for line in lines]


def test_named_columns_beat_the_usual_ones(dump, capsys):
    row = {
        "Ask": "Q",
        "prompt": "x",
        "doc": "D",
        "said": [["a", "b"]],
        "rule": "S",
        "reply": "A",
        "output": "y",
    }
    names = {"prompt": "ask", "context": "doc", "history": "said", "system": "rule", "response": "REPLY"}
    lines = dump([row], **{f"{role}_column": column for role, column in names.items()})
    assert "(unused: prompt, output)" in capsys.readouterr().out
    assert lines == dump([chat("a", "b", "Q\nD", "A", system="S")])
    renamed = [{"prompt": row["prompt"], "good": row["chosen"], "bad": row["rejected"]} for row in PAIRS]
    assert dump(renamed, stage="rm", chosen_column="good", rejected_column="bad") == dump(PAIRS, stage="rm")


@pytest.mark.parametrize(
    ("row", "flags", "message"),
    [
        (
            {"a": "1", "b": "2"},
            {},
            "The columns are: a, b.\nName them with --prompt_column and --response_column",
        ),
        ({"prompt": "1", "output": "2", "doc": "3"}, {"context_column": "docs"}, "Did you mean doc"),
        (CHATS[0] | {"doc": "3"}, {"context_column": "doc"}, "--context_column has no effect"),
        ({"text": "a", "image": "a.png"}, {"stage": "pt"}, "'image' holds media"),
        ({"messages": CHATS[0]["messages"] * 1001}, {}, "more than 2,000 messages"),
        (CHATS[0], {"chat_template_kwargs": {"effort": "low"}}, "no option of this template"),
        (CHATS[0], {"interleave_probs": "1,2"}, "a weight for each --dataset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(row, flags, message, train):
    with pytest.raises(UsageError, match=message):
        train(dataset=[row], **flags)


def test_mixed_types_stay_as_they_were_written(dump, tmp_path):
    rows = ['"output": 4, "id": 1', '"output": "4", "id": [2]', '"output": 1.50, "input": NaN']
    (tmp_path / "rows.jsonl").write_text("\n".join(f'{{"instruction": "Q", {row}}}' for row in rows))
    assert dump(tmp_path / "rows.jsonl") == dump([chat("Q", "4"), chat("Q", "4"), chat("Q", "1.50")])


def test_tools_do_not_gain_each_others_keys(dump):
    tools = [
        {"name": name, "parameters": {"properties": {key: {}}}}
        for name, key in (("a", "port"), ("b", "depth"))
    ]
    first, second = texts(dump([chat("Q", "A") | {"tools": [tool]} for tool in tools], template="chatml"))
    assert ("port" in first, "depth" in first, "port" in second, "depth" in second) == (
        True,
        False,
        False,
        True,
    )


def test_a_system_prompt_and_a_prefix_are_added(dump):
    rows = [chat("a", "b", "c", "d"), chat("a", "b", system="Own.")]
    expected = [chat("Say: a", "b", "c", "d", system="S"), chat("Say: a", "b", system="Own.")]
    assert dump(rows, system_prompt="S", source_prefix="Say: ") == dump(expected)


def test_masking_the_history_trains_the_last_answer(dump):
    assert texts(dump([chat("a", "b", "c", "d")], mask_history=True), "labels") == [f"d{END}"]


def test_a_long_prompt_loses_old_exchanges_and_then_its_end(dump, caplog):
    row, short = chat("Old?", "Yes.", "Q 1 2 3 4 5", "A", system="S"), chat("Q 1 2 3 4 5", "A", system="S")
    length = dump([short])[0]["labels"].count(-100) - 1  # but for the newline after the answer
    assert dump([row], max_source_length=length) == dump([short])
    assert dump([row], max_source_length=length - 2) == dump([chat("Q 1 2 3 4", "A", system="S")])
    assert "had their prompt cut" in caplog.text
    assert len(dump([chat("Q", "A"), row], max_source_length=length - 11)) == 1
    assert "no question fits" in caplog.text


def test_a_long_answer_is_cut_and_gets_no_end_token(dump, caplog):
    assert texts(dump([chat("a", "12345", "b", "12")], max_target_length=3), "labels") == [f"12312{END}"]
    assert "were cut at --max_target_length 3" in caplog.text
    pair = {"prompt": "Q", "chosen": "12345", "rejected": "6"}
    assert [text[-4:] for text in texts(dump([pair], stage="rm", max_target_length=3))] == ["\n123", "d|>\n"]


@pytest.mark.parametrize("workers", [None, 2])
def test_bad_records_stop_the_run_or_are_listed(workers, dump, train, tmp_path, caplog):
    good = [json.dumps(row) for row in CHATS * 40]
    (path := tmp_path / "bad.jsonl").write_text(
        "\n".join(
            [
                *good[:300],
                "{oops",
                '{"prompt": "Q", "output": {"role": "wizard", "content": "A"}}',
                *good[300:],
            ]
        )
    )
    with pytest.raises(UsageError, match=r"bad.jsonl, line 301, column 2: not valid JSON.*\n--skip_bad_rows"):
        train(dataset=path, preprocessing_num_workers=workers)
    lines = dump(path, skip_bad_rows=True, preprocessing_num_workers=workers)
    assert texts(lines) == texts(dump(CHATS * 40)) and lines[300]["row"] == 302
    assert "2 of 322 records are bad" in caplog.text and "line 302: output[0] has the role" in caplog.text


def test_workers_make_the_same_blocks(dump):
    flags = {"dataset": [{"text": f"Day {day}."} for day in range(600)], "stage": "pt", "cutoff_len": 50}
    assert dump(**flags, preprocessing_num_workers=2) == dump(**flags, overwrite_cache=True)


def test_a_control_token_in_a_message_is_reported(dump, caplog):
    dump([chat("Q", f"A{END}")])
    assert not caplog.text
    assert texts(dump([chat("Q", f"A{END}B")]), "labels") == [f"A{END}B{END}"]
    assert f"have the control token {END}" in caplog.text


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("message.content if loop.first or message.role != 'system' else ''", "leaves out system messages"),
        ("message.content if loop.index > 1 else ''", "leaves out user messages"),
    ],
)
def test_a_template_that_leaves_a_message_out_is_caught(written, message, train, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("message.content", written))
    row = {"messages": [*CHATS[0]["messages"], *CHATS[3]["messages"]]}
    with pytest.raises(UsageError, match=message):
        train(dataset=[row], template=tmp_path / "own.jinja")


def test_a_template_that_cuts_text_is_reported(dump, tmp_path, caplog):
    (tmp_path / "own.jinja").write_text(TEMPLATE.replace("message.content", "message.content[:20]"))
    dump(CHATS[:2], template=tmp_path / "own.jinja")
    assert "1 of 2 records have text that the chat template changes" in caplog.text


def test_a_template_cannot_leave_the_sandbox(train, tmp_path):
    (tmp_path / "own.jinja").write_text("{{ messages.__class__.__mro__ }}" + TEMPLATE)
    with pytest.raises(UsageError, match=r"chat template failed.*unsafe"):
        train(template=tmp_path / "own.jinja")


def test_a_templates_options_are_saved_into_it(train, dump):
    flags = {"dataset": CHATS[:1], "template": PUBLISHED / "qwen3.jinja", "enable_thinking": False}
    saved = AutoTokenizer.from_pretrained(train(**flags).output_dir)
    options = {"conversation": CHATS[0]["messages"][:1], "add_generation_prompt": True, "tokenize": False}
    stock = make_tokenizer(flags["template"].read_text())
    assert saved.apply_chat_template(**options) == stock.apply_chat_template(**options, enable_thinking=False)
    assert saved.apply_chat_template(**options, enable_thinking=True) == stock.apply_chat_template(**options)
    assert texts(dump(**flags), "labels") == [f"Blue.{END}"]


def test_an_answer_is_trained_in_a_reasoning_block_that_it_lacks(dump, caplog):
    assert "Blue." in texts(dump(CHATS[:1], template=PUBLISHED / "deepseek_r1_distill.jinja"), "labels")[0]
    assert "the completion is still trained" in caplog.text


def test_a_template_that_prints_the_date_resumes_on_another_day(train, dump, tmp_path, monkeypatch):
    (tmp_path / "own.jinja").write_text("{{ strftime_now('%d %H:%M:%S.%f') }}" + TEMPLATE)
    flags = {"template": tmp_path / "own.jinja", "save_steps": 1, "num_train_epochs": 2}

    def set_day(day):
        today = type("Day", (date,), {"today": staticmethod(lambda: date(2030, 1, day))})
        monkeypatch.setattr("llmtune.training.stage.date", today)

    set_day(11)
    unbroken = train(**flags)
    with pytest.raises(ConnectionAbortedError):
        train([Crash(3)], output_dir=tmp_path / "broken", **flags)
    set_day(12)
    assert curve(train(output_dir=tmp_path / "broken", **flags).history) == curve(unbroken.history)
    assert texts(dump(CHATS[:1], **flags))[0].startswith("12 00:00")


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({}, [6, 2]),
        ({"interleave_probs": "3,2"}, [6, 4]),
        ({"interleave_probs": "0.6,0.4", "mix_strategy": "interleave_under"}, [3, 2]),
        ({"mix_strategy": "interleave_over"}, [6, 6]),
    ],
    ids=str,
)
def test_sets_are_mixed_by_weight(flags, counts, dump, tmp_path, caplog):
    paths = [
        write_records(tmp_path / f"{name}.jsonl", [chat(str(n), name) for n in range(size)])
        for name, size in (("a", 6), ("b", 2))
    ]
    lines = dump(",".join(map(str, paths)), **flags)
    assert Counter(texts(lines, "labels")) == {f"a{END}": counts[0], f"b{END}": counts[1]}
    assert len(set(texts(lines))) == min(counts[0], 6) + 2
    assert ("takes 3 examples an epoch from the 6" in caplog.text) == (counts[0] == 3)


def test_a_llama_factory_recipe_runs_with_its_registry(chat_model, dump, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    write_records(tmp_path / "data/a.json", [{"q": "Q", "extra": "D", "r": "A"}] * 3)
    write_records(
        tmp_path / "data/b.json", [{"talk": [{"who": "me", "say": "Q"}, {"who": "you", "say": "B"}]}]
    )
    tags = {"role_tag": "who", "content_tag": "say", "user_tag": "me", "assistant_tag": "you"}
    registry = {
        "first": {
            "file_name": "a.json",
            "num_samples": 2,
            "columns": {"prompt": "q", "query": "extra", "response": "r"},
        },
        "second": {
            "file_name": "b.json",
            "formatting": "sharegpt",
            "columns": {"messages": "talk"},
            "tags": tags,
        },
        "pictures": {"file_name": "b.json", "columns": {"images": "images"}},
    }
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(registry))
    assert texts(dump("first,second")) == texts(dump([chat("Q\nD", "A")] * 2 + [chat("Q", "B")]))
    recipe = {
        "model_name_or_path": str(chat_model),
        "dataset": "first,second",
        "output_dir": "saves/sft",
        "template": "llama3",
        "do_train": True,
        "plot_loss": True,
        "preprocessing_num_workers": 2,
        "quantization_bit": 4,
        "quantization_method": "bnb",
        "warmup_ratio": 0.1,
        "report_to": "none",
        "resume_from_checkpoint": None,
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    assert main(["recipe.yaml"]) == 0
    assert (tmp_path / "saves/sft/training_loss.png").read_bytes().startswith(b"\x89PNG")
    assert main(["recipe.yaml", "--dataset=pictures", "--overwrite_output_dir"]) == 2
    monkeypatch.chdir("saves")
    assert main(["sft/llmtune.yaml", "--output_dir=again"]) == 0


def test_a_null_cell_is_not_filled_from_another_column(dump, train, tmp_path, caplog):
    table = datasets.Dataset.from_list([{"id": "one", "text": "Fog."}, {"id": "two", "text": None}])
    table.to_parquet(path := tmp_path / "rows.parquet")
    assert texts(dump(path, stage="pt")) == [f"<s>Fog.{END}"] and "they have no text" in caplog.text
    with pytest.raises(UsageError, match=r"record 2: .*The columns are: id\. There is no 'text'"):
        train(dataset=[{"text": "Fog."}, {"id": "two"}], stage="pt")
    rows = datasets.Dataset.from_list(
        [{"prompt": "Q", "good": good, "output": "Bad"} for good in ("A", None)]
    )
    with pytest.raises(UsageError, match="record 2: there is 'prompt' but no completion"):
        train(dataset=rows, response_column="good")


def test_a_registrys_prompt_is_the_document_in_pretraining(dump, tmp_path):
    write_records(tmp_path / "web.jsonl", [{"content": "Fog.", "id": 1}])
    entry = {"file_name": "web.jsonl", "columns": {"prompt": "content"}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"web": entry}))
    assert texts(dump("web", dataset_dir=tmp_path, stage="pt")) == [f"<s>Fog.{END}"]


def test_a_tools_arguments_are_kept_and_looked_at(dump, caplog):
    def row(city):
        call = {"role": "assistant", "tool_calls": [{"name": "weather", "parameters": {"city": city}}]}
        return {"messages": [{"role": "user", "content": "Q"}, call]}

    lines = dump([row(f"Oslo{END}"), row("\ud83d")], template="chatml", skip_bad_rows=True)
    assert f'"arguments": {{"city": "Oslo{END}"}}' in texts(lines, "labels")[0]
    assert "have the control token" in caplog.text and "half of a surrogate pair" in caplog.text


def test_an_unanswered_message_is_not_the_prompt_that_is_cut(dump):
    row = chat("Hi", "Yo")
    row["messages"].append({"role": "user", "content": "word " * 200})
    assert dump([row], max_source_length=64) == dump([row])


def test_a_ranked_list_in_a_table_can_be_named(dump, tmp_path):
    (file := tmp_path / "a.csv").write_text('prompt,best_first\nHi,"[""Yes"", ""No""]"\n')
    assert dump(file, stage="rm", response_column="best_first") == dump(
        [{"prompt": "Hi", "responses": ["Yes", "No"]}], stage="rm"
    )


def test_a_local_folder_has_no_splits(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus").mkdir()
    write_records(tmp_path / "corpus" / "train.jsonl", CHATS)
    with pytest.raises(UsageError, match="has no splits"):
        train(eval_dataset="corpus@test")


def test_a_pattern_may_hold_an_equals_sign(train, tmp_path):
    (tmp_path / "split=test").mkdir()
    write_records(tmp_path / "split=test" / "0.jsonl", CHATS[:2])
    assert "eval_loss" in train(eval_dataset=f"{tmp_path}/split=test/*.jsonl").metrics
