import json
import shutil

import pytest

import llmtune
from llmtune import UsageError
from llmtune.apps.ui.conversation import Answer, Conversation, Exchange
from tiny import read_records


@pytest.fixture
def feedback(tmp_path):
    return tmp_path / "data/feedback.jsonl"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "run/ui").mkdir(parents=True)
    return tmp_path / "run/ui/chat.json"


@pytest.fixture
def chat(file, feedback):
    return Conversation(file, feedback)


def ask(chat, prompt, *texts, is_whole=True):
    chat.add(turn := Exchange(prompt, replies=[Answer(text, is_whole) for text in texts]))
    return turn


def contents(messages):
    return [message["content"] for message in messages]


@pytest.mark.parametrize("stage", ["sft", "dpo", "kto"])
def test_votes_and_corrections_train_as_they_are(stage, settings, chat, file, feedback):
    chat.vote(ask(chat, "Hi", "Aye", "Hello"), 1)
    chat.correct(ask(chat, "Sum?", "5", "6"), "It is\u20284.")
    assert Conversation(file, feedback).transcript == chat.transcript

    checked = llmtune.check(**settings(stage=stage, dataset=feedback))
    assert (checked.examples, checked.warnings) == (2, [])
    trained = [[text for text, has_loss in sample.spans if has_loss] for sample in checked.example(1)]
    assert trained == [["It is\u20284.<|im_end|>"], ["5<|im_end|>"]][: 1 if stage == "sft" else 2]
    assert "Hello" in checked.example(1)[0].spans[0][0]  # the chat went on from the vote


@pytest.mark.parametrize("stage", ["sft", "dpo", "kto"])
def test_reasoning_is_trained_and_never_counts_against_a_reply(stage, settings, chat, feedback):
    replies = [Answer("4", True, reasoning="Add."), Answer("5", True, reasoning="Guess.")]
    for prompt in ("Sum?", "Again?"):
        chat.add(Exchange(prompt, replies=replies))
    first, second = chat.transcript.turns
    chat.vote(first, 0)
    chat.correct(second, "Four")

    checked = llmtune.check(**settings(stage=stage, dataset=feedback))
    trained = [
        " ".join(text for text, has_loss in sample.spans if has_loss).split()
        for index in range(2)
        for sample in checked.example(index)
    ]
    expected = [
        ["<think>", "Add.", "</think>", "4<|im_end|>"],
        ["<think>", "Guess.", "</think>", "5<|im_end|>"],
        ["Four<|im_end|>"],
        ["4<|im_end|>"],
    ]
    assert trained == expected[:: 2 if stage == "sft" else 1]
    assert "Add." not in str(read_records(feedback)[1])  # the models saw no earlier reasoning
    assert chat.take_back(first) and len(read_records(feedback)) == 1


def test_no_cut_or_unchanged_text_becomes_a_target(chat, feedback):
    cut, same = ask(chat, "Hi", "It\r\nis", "Well", is_whole=False), ask(chat, "Hi", "Same", "Same")
    for text in ("It\r\nis", "It\nis ", "Well"):
        with pytest.raises(UsageError, match="cut off"):
            chat.correct(cut, text)
    for text, cause in {"Same\n": "said that already", " ": "empty"}.items():
        with pytest.raises(UsageError, match=cause):
            chat.correct(same, text)
    for turn in (cut, same):
        with pytest.raises(UsageError, match="finished reply"):
            chat.vote(turn, 0)
    chat.add(thinking := Exchange("Sum?", replies=[Answer(reasoning="Two and"), Answer("5", True)]))
    with pytest.raises(UsageError, match="reasoning was cut off"):
        chat.correct(thinking, "4", "Two and")
    assert not feedback.exists()


def test_a_saved_prompt_is_what_the_models_saw(chat, feedback):
    chat.vote(first := ask(chat, "1", "run 1", "base 1"), 1)
    second = ask(chat, "2", "run 2", "base 2")
    ask(chat, "failed", "", "")
    seen = chat.messages(last := ask(chat, "3", "run 3", "base 3"))
    chat.correct(second, "better 2")
    chat.take_back(first)
    chat.vote(last, 0)
    assert read_records(feedback)[-1]["prompt"] == seen
    assert contents(seen) == ["1", "base 1", "2", "run 2", "3"]


def test_a_vote_is_one_line_that_can_be_taken_back(chat, file, feedback):
    turn, other_app = ask(chat, "Hi", "Aye \ud83d", "Hello"), Conversation(file, feedback)
    feedback.write_bytes(earlier := b'{"prompt":  "mine"}\r\n{broken \xff\n{"prompt": "no end"}')
    chat.vote(turn, 0)
    with pytest.raises(UsageError, match="already"):
        other_app.vote(turn, 1)
    *lines, vote = feedback.read_bytes().splitlines()
    assert lines == earlier.splitlines() and contents(json.loads(vote)["chosen"]) == ["Aye \ud83d"]
    assert other_app.take_back(turn) and feedback.read_bytes() == earlier + b"\n"

    chat.vote(turn, 1)
    feedback.write_bytes(earlier)
    assert not chat.take_back(turn) and feedback.read_bytes() == earlier

    feedback.write_bytes(wide := '{"prompt": "mine"}\r\n'.encode("utf-16"))
    with pytest.raises(UsageError, match="UTF-16"):
        chat.vote(turn, 0)
    assert feedback.read_bytes() == wide and chat.transcript.turns[0].chosen is None


def test_no_change_erases_one_from_another_app(chat, file, feedback):
    other_app = Conversation(file, feedback)
    first = ask(chat, "1", "a", "b")
    ask(other_app, "2", "c", "d")
    chat.save_replies(first)
    other_app.clear()
    with pytest.raises(UsageError, match="cleared"):
        chat.vote(first, 0)
    chat.clear()
    chat.restore()
    assert [turn.prompt for turn in Conversation(file, feedback).transcript.turns] == ["1", "2"]

    shutil.rmtree(file.parents[1])
    with pytest.raises(UsageError, match="deleted"):
        ask(chat, "3", "e", "f")


def test_a_released_chat_opens_and_takes_votes_where_its_prompts_are_certain(file, feedback):
    turns = [
        {"prompt": f"{number}", "replies": ["run", "base"], "is_whole": [True, True], "chosen": chosen}
        for number, chosen in enumerate(["run", None, "mine", None])
    ]
    file.write_text(json.dumps(turns))
    turns = (chat := Conversation(file, feedback)).transcript.turns
    assert [turn.is_prompt_known for turn in turns] == [True, True, True, False]
    chat.vote(turns[1], 1)
    assert contents(read_records(feedback)[0]["prompt"]) == ["0", "run", "1"]
    assert contents(chat.messages(ask(chat, "4", "a", "b")))[1::2] == ["run", "run", "mine", "run"]

    file.write_text("[{")
    with pytest.raises(UsageError, match="damaged"):
        chat.read()
