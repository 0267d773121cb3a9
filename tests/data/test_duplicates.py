import itertools
import json
import random
import shutil

import pytest

import llmtune
from llmtune import UsageError
from llmtune.data.duplicates import near
from llmtune.data.duplicates.matches import Matches, find_members, match
from llmtune.data.readers.sources import Source
from llmtune.runs.store.trained_records import TrainedRecords
from mishaps import Crash
from tiny import CHATS, chat, make_tokenizer, write_records

WORDS = ["".join(letters) for letters in itertools.product("bdgklmpr", "aeiou", "bdgklmpr", "aeiou")]


def prose(seed, words=40):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def edited(text):
    words = text.split()
    return " ".join([*words[:9], "changed", *words[10:]])


def mistyped(text):
    words = text.split()
    return " ".join([*words[:9], f"{words[9]}s", *words[10:]])


def asking(question, answer="Yes"):
    return chat(f"{prose(1, 80)} {question}", answer)


def found(training, evaluation=(), is_text=False):
    """Gives the duplicates, or with `evaluation` the leaks, as the two records' indices and the kind."""
    sources = [Source("", items=rows, is_text=is_text) for rows in (training, evaluation)]
    matches = Matches(find_members(sources, by_line=False, by_prompt=bool(evaluation)), 1)
    members = [member for member in matches.members if member.source == bool(evaluation)]
    return [
        (int(pair.record.split()[-1]) - 1, int(pair.other.split()[-1]) - 1, pair.kind)
        for pair in match(members, matches.training)
    ]


def pair(chosen, rejected):
    return {"prompt": prose(1), "chosen": chosen, "rejected": rejected}


def calling(city):
    call = {"type": "function", "function": {"name": "rain", "arguments": {"city": city}}}
    return {"messages": [{"role": "user", "content": prose(1)}, {"role": "assistant", "tool_calls": [call]}]}


def trace(name="read_file", path="notes", remark="Looking."):
    call = {"type": "function", "function": {"name": name, "arguments": {"path": path}}}
    messages = [
        {"role": "user", "content": prose(1)},
        {"role": "assistant", "content": remark, "tool_calls": [call]},
        {"role": "tool", "content": "ok"},
        {"role": "assistant", "content": prose(2)},
    ]
    return {"messages": messages}


def reasoned(label):
    turn = {"role": "assistant", "reasoning_content": prose(2), "content": label}
    return {"messages": [{"role": "user", "content": prose(1)}, turn]}


CHINESE = "灯塔守护人每天傍晚都会爬上高高的台阶点亮那盏灯然后在日志里写下风向和海浪的情况"
FORM = dict(zip(WORDS[:12], WORDS[12:24], strict=True))


@pytest.mark.parametrize(
    ("first", "second", "kind"),
    [
        (chat("Name a colour.", "Blue."), chat("NAME  a\ncolour ", " blue"), "same"),
        (
            chat("It's a well-known fact", "Yes"),
            chat("It\u2019s a well known\u200b fact!", "\uff39es"),
            "same",
        ),
        (chat("2+3", "5"), {"instruction": "2 + 3", "input": "", "output": "5", "id": 7}, "same"),
        ({"prompt": "Go.", "id": 1}, {"prompt": "go", "id": 2}, "same"),
        (chat(prose(1), "billing"), chat(mistyped(prose(1)), "billing"), "near"),
        (asking("Is the data set grey?"), asking("Is teh dataset grey?"), "near"),
        (asking("Which colour arrived?"), asking("Which color arrivad?"), "near"),
        (asking("Explain it.", prose(2)), asking("Describe it.", edited(prose(2))), "near"),
        (trace(remark=prose(3)), trace(remark=edited(prose(3))), "near"),
        (chat(prose(1), "billing"), chat(f"{prose(1)} Many thanks in advance.", "billing"), "near"),
        (chat("Go on.", prose(1)), chat("Please go on.", edited(prose(1))), "near"),
        (chat("写", CHINESE), chat("写", CHINESE.replace("傍晚", "夜晚")), "near"),
        (chat(CHINESE, "好"), chat(f"请问{CHINESE}", "好"), "near"),
        (chat(CHINESE, "好"), chat(CHINESE.replace("傍晚", "夜晚"), "好"), None),
        (trace(), trace(name="delete_file"), None),
        (trace(), trace(path="notes/old"), None),
        (trace(remark="Safe."), trace(remark="Risky."), None),
        (reasoned("guilty"), reasoned("innocent"), None),
        (
            chat(prose(1), f'{prose(2)} <tool_call>{{"name": "read"}}</tool_call>'),
            chat(prose(1), f'{prose(2)} <tool_call>{{"name": "delete"}}</tool_call>'),
            None,
        ),
        (pair(prose(2), prose(3)), pair(edited(prose(2)), prose(3)), "near"),
        (chat("2+3", "5"), chat("2*3", "5"), None),
        (chat("Round 1.5", "2"), chat("Round 15", "2"), None),
        (chat(f"Order 4711 {prose(1)}", "billing"), chat(f"Order 4712 {prose(1)}", "billing"), None),
        (chat(f"{prose(1)} three", prose(2)), chat(f"{prose(1)} seven", prose(2)), None),
        (chat(prose(1), f"{prose(2)} 12"), chat(prose(1), f"{prose(2)} -12"), None),
        (chat(prose(1), "billing"), chat(prose(1), "shipping"), None),
        (
            chat(prose(1), json.dumps(FORM | {"a": "high"})),
            chat(prose(1), json.dumps(FORM | {"a": "low"})),
            None,
        ),
        (chat(prose(1, 400), prose(2, 20)), chat(prose(1, 400), prose(3, 20)), None),
        (chat(f"{prose(1, 200)} Was it dark?", "Yes"), chat(f"{prose(1, 200)} Did she sail?", "Yes"), None),
        (chat(prose(1), "No", system="Is it rude?"), chat(prose(1), "No", system="Is it true?"), None),
        (chat(prose(1), prose(2)) | {"label": True}, chat(prose(1), prose(2)) | {"label": False}, None),
        (pair(prose(2), prose(3)), pair(prose(3), prose(2)), None),
        (calling("Oslo"), calling("Bergen"), None),
        ({"prompt": "Play.", "seed": 1}, {"prompt": "Play.", "seed": 2}, None),
        (chat("Who?", "Ann.") | {"context": prose(1)}, chat("Who?", "Ann.") | {"context": prose(2)}, None),
        ({"left": "a", "right": "b"}, {"left": "a", "right": "c"}, None),
    ],
)
def test_two_records_are_duplicates_or_not(first, second, kind):
    assert found([first, second]) == ([(1, 0, kind)] if kind else [])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Is Alice older than Bob?", "Is Alice taller than Bob?"),
        ("Is Alice older than Bob?", "Is Bob older than Alice?"),
        ("Is it older?", "Is it colder?"),
        ("Is it in Iran?", "Is it in Iraq?"),
        ("Did it increase?", "Did it decrease?"),
        ("Where was she born?", "When was she born?"),
        ("Which is true?", "Which is not true?"),
        ("Which is true?", "Which isn't true?"),
        ("Summarize.", "Translate."),
    ],
)
def test_another_question_about_a_passage_is_no_duplicate_and_no_leak(first, second):
    for passage in (prose(1, 80), f"{prose(1, 80)} {first} {prose(2)} {second} {prose(3)}"):
        prompts = f"{passage} {first}", f"{passage} {second}"
        assert found([chat(prompt, "Yes") for prompt in prompts]) == []
        assert found([{"prompt": prompt} for prompt in prompts]) == []
        assert found([chat(prompts[0], "Oslo")], [chat(prompts[1], "In May")]) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *(("3 million", "3 billion"), ("third", "fifth"), ("两", "零"), ("$5", "€5")),
        *(("x ≤ y", "x ≥ y"), ("x & y", "x | y"), ("x != y", "x y"), ("10²", "102"), ("2¹⁰", "210")),
    ],
)
def test_another_number_or_operator_is_no_light_edit(first, second):
    assert found([chat(prose(1), f"{prose(2)} {text}") for text in (first, second)]) == []


def test_images_count_by_their_content(tmp_path):
    for name, content in {"a": b"sea", "b": b"sky", "c": b"sea"}.items():
        (tmp_path / name).write_bytes(content)
    rows = [{"prompt": "What?", "response": "Blue.", "image": str(tmp_path / name)} for name in "abc"]
    assert found(rows) == [(2, 0, "same")]


def test_documents_count_by_their_text_alone():
    texts = [prose(1), prose(2), prose(1).upper(), edited(prose(2))]
    rows = [{"text": text, "url": str(number)} for number, text in enumerate(texts)]
    assert found(rows, is_text=True) == [(2, 0, "same"), (3, 1, "near")]


def test_a_template_hides_no_duplicate_makes_none_and_causes_no_comparisons(monkeypatch):
    compared, are_near = [], near._are_near
    monkeypatch.setattr(near, "_are_near", lambda *args: compared.append(1) or are_near(*args))
    texts = [prose(number, 30) for number in range(300)] + [mistyped(prose(7, 30))]
    rows = [chat(f"{prose(-1, 300)} {text} {prose(-2)}", prose(-3), system=prose(-4, 300)) for text in texts]
    assert found(rows) == [(300, 7, "near")] and len(compared) == 1


def test_a_label_within_a_template_keeps_records_apart():
    rows = [
        chat(f"Put this into {language} for me: {prose(number)}", "Gladly.")
        for number in range(50)
        for language in ("French", "German")
    ]
    assert found(rows) == []


def test_a_leak_may_have_another_completion_or_lack_the_shared_system_prompt():
    training = [chat(prose(number), prose(-number), system=prose(0, 100)) for number in range(1, 30)]
    training += [chat("Write a poem.", prose(number)) for number in range(100, 110)]
    evaluation = [
        {"question": prose(3)},
        chat(mistyped(prose(4)), "4"),
        chat("Write a poem.", "No."),
        training[-1],
    ]
    assert found(training, evaluation) == [(0, 2, "prompt"), (1, 3, "prompt"), (3, 38, "same")]


@pytest.fixture
def leaky(tmp_path):
    rows = [chat(prose(number, 20), "Yes") for number in range(6)]
    training = [*rows, chat(prose(0, 20).upper(), "yes "), chat(mistyped(prose(1, 20)), "Yes")]
    evaluation = [chat(f"{prose(2, 20)} ", "YES"), chat(prose(3, 20), "No"), chat("New?", "Yes")]
    return {
        "dataset": write_records(tmp_path / "train.jsonl", training),
        "eval_dataset": write_records(tmp_path / "test.jsonl", evaluation),
    }


@pytest.mark.parametrize("flags", [{}, {"streaming": True, "max_steps": 1, "num_train_epochs": None}])
def test_check_names_the_records(flags, leaky, settings, capsys):
    checked, train, test = llmtune.check(**settings(**leaky, **flags)), *leaky.values()
    assert [duplicate[:3] for duplicate in checked.duplicates] == [
        (f"{train}, line 7", f"{train}, line 1", "same"),
        (f"{train}, line 8", f"{train}, line 2", "near"),
    ]
    assert [leak[:3] for leak in checked.leaks] == [
        (f"{test}, line 1", f"{train}, line 3", "same"),
        (f"{test}, line 2", f"{train}, line 4", "prompt"),
    ]
    assert checked.findings["overlap"]["evaluation"] == {
        "examples": 3,
        "in_training": 1,
        "prompt_in_training": 2,
    }
    assert f"{train}, line 8 is nearly the same as {train}, line 2" in capsys.readouterr().out


def test_deduplicate_drops_them_and_follows_the_evaluation_data(leaky, dump, caplog):
    assert [line["row"] for line in dump(**leaky, deduplicate=True)] == [0, 1, 4, 5]
    assert (
        "2 of 8 records were dropped by --deduplicate: they match the evaluation data (line 3;" in caplog.text
    )
    write_records(leaky["eval_dataset"], [chat(prose(0, 20), "Yes")])
    assert [line["row"] for line in dump(**leaky, deduplicate=True)] == [1, 2, 3, 4, 5]


def test_documents_are_dropped_before_they_are_joined(dump):
    lines = dump([{"text": text} for text in ("Fog.", "Rain.", "FOG", "Sun.")], stage="pt", deduplicate=True)
    assert make_tokenizer().decode(lines[0]["input_ids"], skip_special_tokens=True) == "Fog.Rain.Sun."


def test_a_split_keeps_a_prompts_records_on_one_side(settings):
    rows = [chat(question, answer) for question in WORDS[:6] for answer in ("a", "b", "c", "A.")]
    assert llmtune.check(**settings(dataset=rows, val_size=5)).leaks
    checked = llmtune.check(**settings(dataset=rows, val_size=5, deduplicate=True))
    trained = [checked.example(index)[0].record for index in range(checked.examples)]
    assert (checked.dropped, checked.leaks) == (6, [])
    assert len(trained) == 12 and len({record // 4 for record in trained}) == 4


def test_deduplicate_is_refused_for_a_stream(train):
    with pytest.raises(UsageError, match="--deduplicate must read all the data"):
        train(deduplicate=True, streaming=True, max_steps=1, num_train_epochs=None)


def overlap(model, rows, task="loss", **flags):
    return llmtune.evaluate(model=model, dataset=rows, task=task, use_cpu=True, bf16=False, **flags).overlap


@pytest.mark.parametrize("streaming", [False, True])
def test_eval_counts_what_the_steps_trained_on_across_a_resume(streaming, train, tmp_path):
    rows = [chat(word, "Yes") for word in WORDS[:20]]
    flags = {"dataset": write_records(tmp_path / "rows.jsonl", rows), "output_dir": tmp_path / "run"}
    flags |= {"streaming": streaming, "max_steps": 3, "save_steps": 1, "num_train_epochs": None}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)
    run = train(**flags).output_dir
    flags["dataset"].unlink()
    assert overlap(run, rows) == (20, 12, 12)
    assert overlap(run / "checkpoint-1", rows) == (20, 4, 4)


def test_a_run_that_an_earlier_release_began_reports_no_count(train, tmp_path, monkeypatch):
    flags = {"output_dir": tmp_path / "run", "save_steps": 1}
    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(TrainedRecords, "save", lambda *_: None)
        train([Crash(2)], **flags)
    assert overlap(train(**flags).output_dir, CHATS) is None


def test_eval_finds_a_record_that_was_trained_under_a_system_prompt(train):
    run = train(dataset=[chat(word, "Yes", system="Be brief.") for word in WORDS[:4]]).output_dir
    assert overlap(run, [{"question": word, "answer": "Yes"} for word in WORDS[1:6]]) == (5, 3, 3)
    assert overlap(run, [chat(word, "Yes", system="Is it rude?") for word in WORDS[1:6]]) == (5, 0, 3)


@pytest.mark.parametrize("kind", ["run", "export", "earlier release", "in memory"])
def test_eval_counts_all_that_a_parent_was_trained_on_or_nothing(kind, train, export, tmp_path):
    rows = [chat(word, "Yes") for word in WORDS[:4]]
    result = train(dataset=rows, finetuning_type="full")
    if kind == "earlier release":
        (result.output_dir / "trained_records.npy").unlink()
    parent = (
        export(result) if kind == "export" else result.model if kind == "in memory" else result.output_dir
    )
    run = train(model_name_or_path=parent, finetuning_type="lora").output_dir
    assert overlap(run, rows) == ((4, 4, 4) if kind == "run" else None)


def test_a_count_survives_a_resume_without_the_parent(train, tmp_path):
    rows = [chat(word, "Yes") for word in WORDS[:4]]
    parent = train(dataset=rows, finetuning_type="full").output_dir
    flags = {"model_name_or_path": parent, "finetuning_type": "full", "output_dir": tmp_path / "child"}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], save_steps=1, **flags)
    shutil.rmtree(parent)
    assert overlap(train(save_steps=1, **flags).output_dir, rows) == (4, 4, 4)


def test_eval_counts_through_a_deleted_parent(train, command, chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    documents = [{"text": word} for word in WORDS[:30]]
    parent = train(stage="pt", dataset=documents[:20], cutoff_len=16, finetuning_type="full").output_dir
    run = train(model_name_or_path=parent, finetuning_type="full").output_dir
    shutil.rmtree(parent)
    assert overlap(run, documents) == (30, 20, 20)
    rows = [
        {"question": "name a COLOUR ", "answer": "blue"},
        chat("Name a colour.", "Red."),
        chat("New?", "No"),
    ]
    flags = {"dataset": write_records(tmp_path / "test.jsonl", rows), "max_new_tokens": 2}
    printed = command("eval", model=run, compare=chat_model, **flags).out
    assert f"{run} was trained on 1 of these 3 records, and the prompts of 1 more." in printed
    assert printed.count("was trained on") == 1 and overlap(chat_model, CHATS) is None
