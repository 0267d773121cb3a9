import pytest

from llmtune import UsageError
from llmtune.data.encoders.prompts import read_prompt
from llmtune.data.formats.preferences import read_ranking
from tiny import END, EOS, ROOT, chat, make_tokenizer

TOKENIZER = make_tokenizer()
REWARD = f"{ROOT}/tests/first_token.py:reward"
GOOD, BAD = (chat("Sum:\n2 and 2", answer)["messages"] for answer in ("4", "5"))
PAIR_LAYOUTS = [
    {"prompt": "Sum:\n2 and 2", "chosen": "4", "rejected": 5},
    {"prompt": GOOD[:1], "chosen": GOOD[1:], "rejected": BAD[1:]},
    {"instruction": "Sum:", "input": "2 and 2", "output": "four", "chosen": "4", "rejected": "5"},
    {
        "conversations": [{"from": "human", "value": "Sum:\n2 and 2"}],
        "chosen": {"from": "gpt", "value": "4"},
        "rejected": {"from": "gpt", "value": "5"},
    },
    {"chosen": GOOD, "rejected": BAD},
    {"prompt": "Sum:\n2 and 2", "messages": GOOD, "chosen": GOOD, "rejected": BAD},
    {"prompt": "Sum:\n2 and 2", "responses": ["4", "5"]},
    {"prompt": "Sum:\n2 and 2", "responses": ["5", "4"], "scores": [1, 9]},
    {"instruction": "Sum:", "input": "2 and 2", "output": ["4", "5"]},
]


@pytest.mark.parametrize("row", PAIR_LAYOUTS, ids=",".join)
def test_pair_layouts_are_recognised(row):
    ranking = read_ranking(row)
    assert [[ranking.chats[index].messages for index in pair] for pair in ranking.pairs] == [[GOOD, BAD]]


@pytest.mark.parametrize(
    "row",
    [
        *PAIR_LAYOUTS,
        {"messages": GOOD},
        {"instruction": "Sum:", "input": "2 and 2"},
        {"text": "Sum:\n2 and 2", "id": 1},
        {"anything": "Sum:\n2 and 2"},
        {"chosen": "Sum:\n2 and 2 four", "rejected": "Sum:\n2 and 2 five"},
    ],
    ids=",".join,
)
def test_any_row_gives_its_prompt(row):
    assert read_prompt(row)[0].messages == GOOD[:1]


def test_a_ranked_list_gives_every_pair_but_ties():
    row = {"prompt": "Sum?", "responses": ["4", "four", "5"]}
    assert read_ranking(row).pairs == [(0, 1), (0, 2), (1, 2)]
    assert read_ranking(row | {"scores": [1, 1, 0]}).pairs == [(0, 2), (1, 2)]


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"prompt": "a", "chosen": "b"}, "needs a better and a worse completion.*--rejected_column"),
        ({"prompt": "a", "responses": ["b"]}, "at least two completions"),
        ({"prompt": "a", "responses": ["b", "c"], "scores": [1]}, "2 completions but 1 scores"),
        (
            {"prompt": "a", "chosen": "b", "rejected": "c", "margin": "wide"},
            "'margin' must hold finite numbers",
        ),
        ({"chosen": GOOD, "rejected": "5"}, "one side is a whole conversation"),
        ({"chosen": GOOD, "rejected": BAD[:1]}, "must end with an assistant's message"),
    ],
)
def test_bad_pairs_name_their_fault(row, error):
    with pytest.raises(UsageError, match=error):
        read_ranking(row)


def test_pairs_are_the_templates_own_ids(dump):
    expected = TOKENIZER.apply_chat_template([GOOD, BAD], return_dict=False)
    assert [line["input_ids"] for line in dump(PAIR_LAYOUTS[:1], stage="rm")] == expected


def test_bare_texts_get_no_markup_even_on_a_chat_model(dump):
    lines = dump([{"chosen": "A fine day", "rejected": "A foul day"}], stage="rm")
    assert [TOKENIZER.decode(line["input_ids"]) for line in lines] == [
        f"<s>A fine day{END}",
        f"<s>A foul day{END}",
    ]


def test_identical_pairs_are_counted_and_dropped(dump, caplog):
    long = "The same start, and the same middle, but "
    answers = [("Yes", "Yes"), (long + "yes", long + "no"), ("Yes", "No"), ("Yes", long)]
    rows = [{"prompt": "Hi", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    assert [line["row"] for line in dump(rows, stage="rm", cutoff_len=22)] == [2, 2, 3, 3]
    assert "1 of 4 records have a pair of identical completions, which was dropped (line 1)" in caplog.text
    assert (
        "1 of 4 records have a pair that is identical up to --cutoff_len 22, and was dropped (line 2)"
        in caplog.text
    )
    assert "1 of 4 records were cut at --cutoff_len 22, and are scored there (line 4)" in caplog.text


@pytest.mark.usefixtures("no_worker")
def test_prompts_are_as_served_with_a_template_and_bare_without(dump, base_model, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("The sea is\n\nOwls\n")
    flags = {"stage": "ppo", "reward_function": REWARD}
    served = [chat(text)["messages"] for text in ("The sea is", "Owls")]
    expected = TOKENIZER.apply_chat_template(served, add_generation_prompt=True, return_dict=False)
    assert [line["input_ids"] for line in dump(file, **flags)] == expected
    lines = dump(file, model_name_or_path=base_model, **flags)
    assert [TOKENIZER.decode(line["input_ids"]) for line in lines] == ["<s>The sea is", "<s>Owls"]
    (line,) = dump([chat("Hi", "Yes", "Sure?", "Sure.")], model_name_or_path=base_model, **flags)
    assert TOKENIZER.decode(line["input_ids"]).endswith(f"Yes{EOS}\n### User:\nSure?\n### Assistant:\n")


@pytest.mark.usefixtures("no_worker")
def test_long_and_empty_prompts_are_counted_and_dropped(dump, caplog):
    rows = [{"prompt": text} for text in ("word " * 50, " ", "Hi")]
    lines = dump(rows, stage="ppo", reward_function=REWARD, cutoff_len=30)
    assert [line["row"] for line in lines] == [2]
    assert "has over 30 tokens" in caplog.text and "the prompt is empty" in caplog.text
