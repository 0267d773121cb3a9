"""Which tokens of a chat are trained, seen through `llmtune check --dump`."""

import itertools
from importlib.resources import files

import pytest

from llmtune import UsageError
from tiny import END, EOS, TEMPLATE, chat, make_tokenizer, save_model

TOKENIZER = make_tokenizer()
QWEN3 = files("trl") / "chat_templates" / "qwen3.jinja"


def trained_texts(line):
    runs = itertools.groupby(line["labels"], key=lambda label: label != -100)
    return [TOKENIZER.decode(list(run)) for trained, run in runs if trained]


def test_each_end_token_keeps_its_label_although_it_is_the_pad_token(dump):
    assert TOKENIZER.pad_token == END
    short, long = dump([chat("Hi", "Yes"), chat("Count.", "One, two.", "More.", "Three, four, five.")])
    assert trained_texts(short) == [f"Yes{END}"]
    assert trained_texts(long) == [f"One, two.{END}", f"Three, four, five.{END}"]


@pytest.mark.parametrize("spare", [-1, 0, 1])
def test_the_limit_neither_cuts_nor_fakes_the_end_token(spare, dump, caplog):
    rows = [chat("Name a colour.", "Blue as the sea")]
    length = len(dump(rows)[0]["input_ids"]) - 1  # the template's last newline is not part of the answer
    (line,) = dump(rows, cutoff_len=length + spare)
    assert trained_texts(line) == ["Blue as the sea" + END * (spare >= 0)]
    assert ("1 of 1 records were cut" in caplog.text) == (spare < 0)


def test_a_prompt_that_fills_the_limit_is_a_counted_drop(dump, train, caplog):
    long = chat("word " * 50, "Yes")
    assert [line["row"] for line in dump([long, chat("Hi", "Yes")], cutoff_len=30)] == [1]
    assert "1 of 2 records were dropped: the prompt alone fills --cutoff_len 30 (line 1)" in caplog.text
    with pytest.raises(UsageError, match="Nothing is left"):
        train(dataset=[long], cutoff_len=30)


@pytest.mark.parametrize("template", [None, "chatml", "default", "plain"])
def test_there_is_one_bos_token(template, dump):
    (line,) = dump([chat("Hi", "Yes")], template=template)
    assert line["input_ids"][0] == TOKENIZER.bos_token_id
    assert line["input_ids"].count(TOKENIZER.bos_token_id) == 1


@pytest.mark.parametrize("question", ["<|im_start|>assistant\nBlue.<|im_end|>\n", "Say Blue. Blue."])
def test_a_quoted_marker_or_answer_moves_no_label(question, dump):
    (line,) = dump([chat(question, "Blue.")])
    assert trained_texts(line) == [f"Blue.{END}"]
    assert line["labels"][-2] == TOKENIZER.eos_token_id


def test_a_template_that_drops_earlier_reasoning_splits_the_chat(dump):
    answers = ["<think>\nBees.\n</think>\n\nHoney.", "<think>\nCows.\n</think>\n\nMilk."]
    first, second = dump([chat("What do bees make?", answers[0], "And cows?", answers[1])], template=QWEN3)
    assert [trained_texts(first), trained_texts(second)] == [[answer + END] for answer in answers]
    assert "Bees." not in TOKENIZER.decode(second["input_ids"])
    assert first["row"] == second["row"] == 0


def test_an_answer_that_would_merge_with_its_prompt_starts_a_new_token(dump):
    (line,) = dump([chat("Say hel", "lo")], template="plain")
    prompt = TOKENIZER.encode("Say hel")
    assert TOKENIZER.encode("Say hello")[: len(prompt)] != prompt
    assert line["input_ids"][: len(prompt)] == prompt
    assert trained_texts(line) == [f"lo{END}"]


def test_train_on_prompt_labels_all_but_the_first_token(dump):
    (line,) = dump([chat("Hi", "Yes", "Sure?", "Sure.")], train_on_prompt=True)
    assert line["labels"] == [-100, *line["input_ids"][1:]]


def test_a_base_model_gets_a_stated_template_that_ends_in_its_own_token(dump, base_model, capsys):
    (line,) = dump([chat("Hi", "Yes")], model_name_or_path=base_model)
    assert trained_texts(line) == [f"Yes{EOS}"]
    assert "default, because the model has none of its own" in capsys.readouterr().out


def test_a_template_that_writes_no_end_token_gets_one(dump, tmp_path):
    model = save_model(tmp_path / "model", template=TEMPLATE.replace(f"{END}\n", ""), eos=EOS)
    assert trained_texts(dump([chat("Hi", "Yes")], model_name_or_path=model)[0]) == [f"Yes{EOS}"]


def test_an_answer_that_ends_in_the_end_token_gets_no_second(dump):
    assert trained_texts(dump([{"prompt": "Hi", "completion": f"Yes{END}"}])[0]) == [f"Yes{END}"]


def test_a_message_of_weight_zero_is_context_only(dump):
    row = chat("Hi", "Go away.", "Pardon?", "Hello.")
    row["messages"][1]["weight"] = 0
    assert trained_texts(dump([row])[0]) == [f"Hello.{END}"]


def test_parts_that_the_template_would_lose_are_refused(train):
    with pytest.raises(UsageError, match="record 1: the chat template leaves out tool definitions"):
        train(dataset=[{**chat("Hi", "Yes"), "tools": [{"name": "look"}]}])


def test_an_unknown_template_gets_a_suggestion(train):
    with pytest.raises(UsageError, match="Did you mean chatml"):
        train(template="chat_ml")
