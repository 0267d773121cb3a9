"""`predict` with several completions of a prompt, and the data that it keeps of them."""

import itertools
import json
import re
import sys
from collections import Counter
from datetime import date

import pytest
from transformers import AutoTokenizer, GenerationConfig

import llmtune
from llmtune import UsageError
from llmtune.commands.inference import progress
from llmtune.commands.inference.lines import LineMaker
from llmtune.core import atomic
from llmtune.core.config.requests import parse_request
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.pairs import LabelledPairEncoder
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.formats.layouts import Chat
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from llmtune.generation.completion import Completion
from llmtune.runs.store import lock
from reference import plain_scores
from templated import TOOLS, in_form, make_chat, preprocessor_for
from tiny import CHATS, RULES, TEMPLATE, chat, read_records, save_model, write_records

CPU = {"use_cpu": True, "bf16": False}
PROMPTS = [{"prompt": f"Say {number}.", "id": number} for number in range(12)]


def length(completions, **_):
    return [len(text if isinstance(text, str) else text[0]["content"]) for text in completions]


def save_terse(folder, **changes):
    """A fifth of its tokens end a completion."""
    save_model(folder, **changes)
    GenerationConfig(eos_token_id=[3, *range(4, 384, 5)]).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    return save_terse(tmp_path_factory.mktemp("terse"))


@pytest.fixture
def make(terse, tmp_path):
    """Returns the lines of the file, which must be those that Python gets too."""

    def run(**changes):
        flags = {"model": terse, "dataset": PROMPTS, "reward_function": length, "num_generations": 4}
        flags |= {"max_new_tokens": 5, "output_file": tmp_path / "made.jsonl"} | CPU | changes
        records = [prediction.record for prediction in llmtune.predict(**flags)]
        assert records == read_records(flags["output_file"])
        return records

    return run


def finished_by_row(lines):
    finished = (line for line in lines if line["stopped"] and line["prediction"].strip())
    return {row: list(group) for row, group in itertools.groupby(finished, key=lambda line: line["row"])}


def test_each_completion_has_a_line_with_its_record_and_its_own_noise(make):
    lines = make()
    assert [(line["row"], line["prompt"], line["id"]) for line in lines] == [
        (record["id"], record["prompt"], record["id"]) for record in PROMPTS for _ in range(4)
    ]
    assert all(line["score"] == len(line["prediction"]) for line in lines)
    assert len({line["prediction"] for line in lines}) > 30
    assert make(batch_size=3) == lines and make(num_generations=1, temperature=1) == lines[::4]


def test_what_is_kept_is_what_a_plain_loop_picks_from_the_finished_completions(make, caplog):
    lines = make()
    groups, cut = finished_by_row(lines), sum(not line["stopped"] for line in lines)
    best = {row: max(group, key=lambda line: line["score"]) for row, group in groups.items()}
    assert any(not line["stopped"] and line["score"] > best[line["row"]]["score"] for line in lines)

    def as_chat(line):
        return chat(line["prompt"], line["prediction"])["messages"]

    def as_kept(line):
        return {"row": line["row"], **PROMPTS[line["row"]], "messages": as_chat(line), "score": line["score"]}

    assert make(keep="best") == list(map(as_kept, best.values()))
    assert f"{cut} of 48 completions were left out: they were cut off" in caplog.text
    good = [as_kept(line) for line in best.values() if line["score"] >= 4]
    assert make(keep="best", min_reward=4) == good and 0 < len(good) < len(best)
    assert f"{len(best) - len(good)} of 12 prompts were dropped: their best completion is" in caplog.text
    passing = [as_kept(line) for group in groups.values() for line in group if line["score"] >= 4]
    assert sorted(make(min_reward=4), key=str) == sorted(passing, key=str)

    pairs = make(keep="pairs")
    spans = {row: {line["score"] for line in group} for row, group in groups.items()}
    assert [pair["row"] for pair in pairs] == [row for row, scores in spans.items() if len(scores) > 1]
    for pair in pairs:
        scores = spans[pair["row"]]
        assert pair["chosen"] == as_chat(best[pair["row"]]) and pair["chosen_score"] == max(scores)
        assert len(pair["rejected"][-1]["content"]) == pair["rejected_score"] == min(scores)
    assert make(keep="pairs", min_reward=4) == [pair for pair in pairs if pair["chosen_score"] >= 4]


def test_a_tie_makes_no_pair_and_a_repeat_no_second_chat(make, router, caplog):
    tied = {"reward_function": lambda completions, **_: [0] * len(completions), "max_new_tokens": 60}
    assert make(keep="pairs", **tied) == []
    assert "12 of 12 prompts were dropped: no finished completion is better" in caplog.text
    assert len(make(keep="best", **tied)) == 12 and "12 of 12 prompts were kept, though no" in caplog.text
    sure = {"model": router, "dataset": [{"text": "No power"}], "temperature": 0.05, "max_new_tokens": 60}
    assert (
        len(make(keep="all", **sure)) == 1 and "3 of 4 completions were left out: they repeat" in caplog.text
    )
    noisy = {"reward_function": lambda completions, **_: list(range(len(completions)))}
    assert make(keep="pairs", **sure, **noisy) == []


def test_the_score_is_the_weighted_sum_of_a_model_a_function_and_a_metric(make, rm_run):
    rewards = {"reward_model": rm_run, "reward_function": [length, "label"], "reward_weights": [2, 0.1, 5]}
    [sample] = make(dataset=PROMPTS[:1], keep="best")
    answer = sample["messages"][-1]["content"]
    [line] = make(dataset=[PROMPTS[0] | {"answer": answer}], keep="best", **rewards)
    expected = 2 * plain_scores(rm_run, [sample["messages"]])[0].item() + 0.1 * len(answer) + 5
    assert line["answer"] == answer and line["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("keep", "stage"), [("best", "sft"), ("pairs", "dpo"), ("pairs", "rm")])
def test_the_file_trains_as_it_is_whatever_the_records_columns(keep, stage, make, terse, dump, train, caplog):
    alpaca = {"instruction": "Add.", "input": "1, 2", "history": [["Hi", "Yes?"]], "output": "3"}
    records = [
        alpaca | {"system": RULES, "Score": "high", "original_score": 1, "row": "B"},
        CHATS[2] | {"label": False, "margin": 9},
        {"prompt": "Why?", "chosen": "So.", "rejected": "No.", "reasoning": "It is why."},
        {"message_tree_id": 1, "message_id": 1, "role": "prompter", "text": "How?"},
    ]
    lines = make(dataset=records, keep=keep, num_generations=12, system_prompt="Be brief.")
    assert lines[0].items() >= (alpaca | {"row": 0, "original_row": "B", "original_score": 1}).items()
    assert lines[0]["original_original_Score"] == "high" and lines[1]["original_margin"] == 9
    prompts = [
        chat("Hi", "Yes?", "Add.\n1, 2", system=RULES)["messages"],
        CHATS[2]["messages"][:-1],
        *(chat(question, system="Be brief.")["messages"] for question in ("Why?", "How?")),
    ]
    sides = ["messages"] if keep == "best" else ["chosen", "rejected"]
    expected = [(prompts[line["row"]], line[side][-1]) for line in lines for side in sides]
    caplog.clear()
    sequences = dump(lines, stage=stage, model_name_or_path=terse)
    assert "not read" not in caplog.text
    tokenizer = AutoTokenizer.from_pretrained(terse)
    for sequence, (prompt, completion) in zip(sequences, expected, strict=True):
        text = tokenizer.apply_chat_template([*prompt, completion], tokenize=False)
        assert tokenizer.decode(sequence["input_ids"]).rstrip() == text.rstrip()
        if stage != "rm":
            trained = tokenizer.decode([label for label in sequence["labels"] if label >= 0])
            assert trained == completion["content"] + tokenizer.eos_token
    assert train(stage=stage, model_name_or_path=terse, dataset=lines).steps == 1


def completion_of(preprocessor, record, ids, reward):
    prompt = PromptEncoder(preprocessor, 10**5).encode(0, make_record("chat", record), Report(name="chat"))
    completion = Completion.of(prompt, ids, preprocessor.renderer)
    completion.metrics["reward"] = reward
    return completion


def lines_of(preprocessor, keep, group):
    flags = {"model": "unused", "dataset": PROMPTS, "reward_function": length, "keep": keep}
    return LineMaker(parse_request("predict", flags), preprocessor, 10**5).lines(group, Counter())


def trained_sequences(encoder, line):
    return encoder.encode(0, make_record("line", json.loads(json.dumps(line))), Report(name="line")).sequences


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "gptoss", "gemma4", "glm4moe"])
def test_what_was_sampled_is_what_is_trained_with_tools_reasoning_and_earlier_turns(template):
    preprocessor = preprocessor_for(template)
    renderer, checked = preprocessor.renderer, Counter()
    for seed in range(6):
        messages, tools = make_chat(seed, has_remarks=False)
        messages = [
            message for message in in_form(messages, "reasoning_content") if message["role"] != "developer"
        ]
        for end, message in enumerate(messages):
            if message["role"] != "assistant" or len(message.get("tool_calls", ())) > 1:
                continue
            record = {"messages": messages[: end + 1], "tools": tools}
            try:
                full = preprocessor.preprocess(Chat(**record), make_record("chat", {}), Report(name="chat"))
            except UsageError:  # the template cannot write this chat
                continue
            other = full.of([*full.messages[:-1], {"role": "assistant", "content": "No."}])
            group = [
                completion_of(preprocessor, record, renderer.turn(side, end).completion, reward)
                for side, reward in ((other, 0), (full, 1))
            ]
            [line], [pair] = (lines_of(preprocessor, keep, group) for keep in ("best", "pairs"))
            sequences = trained_sequences(ChatEncoder(preprocessor, 10**5), line)
            sequences += trained_sequences(LabelledPairEncoder(preprocessor, 10**5, False), pair)
            for sequence, completion in zip(sequences, [group[1], group[1], group[0]], strict=True):
                size = len(completion.sequence.ids)
                assert sequence.labels[:size] == completion.sequence.labels
                assert sequence.ids[:size] == completion.sequence.ids
            assert ("tool_calls" in line["messages"][-1]) == ("tool_calls" in message)
            checked.update(message.keys())
    assert checked["tool_calls"] and checked["reasoning_content"]


def test_a_prefill_is_joined_and_a_malformed_call_is_never_kept():
    preprocessor = preprocessor_for("qwen2_5")

    def best(record, *texts):
        ids = (preprocessor.renderer.tokenizer.encode(f"{text}<|im_end|>") for text in texts)
        group = [completion_of(preprocessor, record, tokens, -rank) for rank, tokens in enumerate(ids)]
        return lines_of(preprocessor, "best", group)[0]["messages"]

    prefilled = {"prompt": chat("Colour?", "It is")["messages"]}
    assert best(prefilled, " blue.") == chat("Colour?", "It is blue.")["messages"]
    malformed = '<tool_call>\n{"name": "tide", "argu\n</tool_call>'
    assert best({"prompt": "Tide?", "tools": TOOLS}, malformed, " ", "Low.")[-1]["content"] == "Low."


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ({"temperature": 0}, "Greedy decoding would give 4 equal completions"),
        ({"do_sample": False}, "Greedy decoding"),
        ({"keep": "best", "reward_function": None}, "--keep best needs --reward_model or --reward_function"),
        ({"min_reward": 0, "reward_function": None}, "--min_reward needs"),
        ({"keep": "pairs", "num_generations": 1}, "--keep pairs needs --num_generations 2"),
        ({"vllm_config": {"seed": 1}}, "--vllm_config has no effect without --rollout_engine vllm"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_refused(flags, error, make):
    with pytest.raises(UsageError, match=error):
        make(**flags)


def states_on_disk(folder, work):
    """Returns each state of the folder's files that a SIGKILL between two lines of the writer would leave."""
    states = {}

    def on_line(*_):
        files = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        states[str(sorted(files.items()))] = files
        return on_line

    writer = (progress.__file__, atomic.__file__, lock.__file__)
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename in writer else None)
    try:
        work()
    finally:
        sys.settrace(None)
    return states.values()


def test_a_job_that_is_killed_at_any_moment_ends_with_the_file_of_an_unbroken_one(make, tmp_path, caplog):
    seen, first_rows = [], set()

    def length(completions, id):
        seen.extend(id)
        return list(map(len, completions))

    def work(folder):
        seen.clear()
        caplog.clear()
        make(keep="pairs", batch_size=24, reward_function=length, output_file=folder / "pairs.jsonl")
        return [message for message in caplog.messages if " were " in message]

    report = work(unbroken := tmp_path / "unbroken")
    assert report
    for number, files in enumerate(states_on_disk(tmp_path / "killed", lambda: work(tmp_path / "killed"))):
        folder = tmp_path / str(number)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content + b'{"row": 11, "pro' * (name.suffix == ".jsonl"))
        assert work(folder) == report and [path.name for path in folder.iterdir()] == ["pairs.jsonl"]
        assert (folder / "pairs.jsonl").read_bytes() == (unbroken / "pairs.jsonl").read_bytes()
        first_rows.add(min(seen, default=None))
    assert first_rows == {0, 6, None}


@pytest.fixture
def stopped(make):
    """Leaves a job whose reward has failed at the seventh record."""

    def length(completions, id):
        return [len(text) / (number != 6) for text, number in zip(completions, id, strict=True)]

    def run(**flags):
        with pytest.raises(UsageError, match="division by zero"):
            make(batch_size=4, reward_function=length, **flags)

    return run


def test_a_job_does_not_continue_under_other_settings(make, stopped, chat_model, tmp_path):
    stopped()
    file = tmp_path / "made.jsonl"
    before = file.read_bytes()
    for changes, reason in [
        ({"seed": 1}, "--seed was null, and is now 1"),
        ({"keep": "best"}, '--keep was null, and is now "best"'),
        ({"system_prompt": "Hm."}, "--system_prompt was null"),
        ({"reward_function": lambda completions: [0] * len(completions)}, "--reward_function was"),
        ({"dataset": [*PROMPTS[:-1], PROMPTS[-1] | {"id": 0}]}, "--dataset or the chat template has changed"),
        (
            {"model": save_terse(tmp_path / "other", initializer_range=0.1)},
            "--model_name_or_path has changed",
        ),
    ]:
        with pytest.raises(UsageError, match=f"(?s)Cannot continue.*{reason}.*To start again"):
            make(**changes)
        assert file.read_bytes() == before
    file.write_bytes(before.replace(b"Say", b"Sax"))
    with pytest.raises(UsageError, match="Its lines have been changed"):
        make()
    file.write_bytes(before)
    assert make(batch_size=7) == make(output_file=tmp_path / "unbroken.jsonl")
    stopped()
    file.unlink()
    assert make(seed=1) == make(seed=1, output_file=tmp_path / "unbroken.jsonl")


def test_a_job_keeps_the_date_on_which_it_began(make, stopped, tmp_path):
    model = save_terse(tmp_path / "dated", template='{{ strftime_now("%d %m %Y") }}' + TEMPLATE)
    day, state = date(2020, 2, 3), tmp_path / "made.jsonl.unfinished" / "progress"
    state.parent.mkdir()
    state.write_text(json.dumps({"day": str(day)}))
    (tmp_path / "made.jsonl").touch()
    stopped(model=model)
    assert make(model=model) == make(model=model, template_date=day) != make(model=model)


def test_a_second_job_is_kept_away_from_the_file(make):
    def length(completions):
        with pytest.raises(UsageError, match=r"Another run is writing.*choose another --output_file"):
            make()
        return list(map(len, completions))

    assert len(make(reward_function=length)) == 48


def test_a_reward_models_job_continues_too(rm_run, tmp_path, caplog):
    caplog.set_level("INFO", "llmtune")
    flags = {"dataset": write_records(tmp_path / "chats.jsonl", CHATS), "batch_size": 3, **CPU}
    flags["output_file"] = tmp_path / "scores.jsonl"
    unbroken = llmtune.predict(rm_run, **flags)
    job = llmtune.commands.predict.run(parse_request("predict", {"model": rm_run, **flags}))
    next(job)
    job.close()
    assert len(read_records(flags["output_file"])) == 3
    assert llmtune.predict(rm_run, **flags) == unbroken and re.search("Continuing .* after 3", caplog.text)
