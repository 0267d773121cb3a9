"""Promise 1, for the system prompt, the source prefix and the columns: they go wherever the model goes."""

import json
from importlib.resources import files

import pytest
from transformers import AutoTokenizer

import llmtune
from llmtune.data.chat.instructions import instructions_of, set_instructions
from mishaps import Crash
from reference import answers
from tiny import CHATS, PAIRS, ROOT, TEMPLATE, chat, make_tokenizer, read_records, write_records

SYSTEM, PREFIX = 'Say "{{ 7 * 7 }}" %} #}\\n\n海😀\t', "Ticket: "
FLAGS = {"system_prompt": SYSTEM, "source_prefix": PREFIX}
ASKED = chat("Late?", "Yes.", "Why?")["messages"]
INSTRUCTED = chat(f"{PREFIX}Late?", "Yes.", "Why?", system=SYSTEM)["messages"]


def served(model, messages):
    tokenizer = AutoTokenizer.from_pretrained(model) if model else make_tokenizer()
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)


def as_version_1(run):
    """That format has the instructions only in its settings."""
    (run / "chat_template.jinja").write_text(TEMPLATE)
    (run / "llmtune_digests.json").unlink()
    return run


@pytest.mark.parametrize("is_old", [False, True], ids=["", "from version 1"])
@pytest.mark.usefixtures("no_worker")
def test_through_later_stages_and_an_export(is_old, train, export, dump):
    run = train(**FLAGS).output_dir
    run = as_version_1(run) if is_old else run
    assert served(export(run), ASKED) == served(None, INSTRUCTED)
    online = {"stage": "grpo", "reward_function": f"{ROOT}/tests/first_token.py:reward", "max_new_tokens": 2}
    for flags in ({"stage": "dpo", "dataset": PAIRS}, online, {"stage": "pt", "dataset": [{"text": "Fog."}]}):
        run = train(model_name_or_path=run, **flags).output_dir
        assert served(run, ASKED) == served(None, INSTRUCTED)
    folder = export(run)
    assert served(folder, ASKED) == served(None, INSTRUCTED)
    assert dump(CHATS, model_name_or_path=folder) == dump(CHATS, **FLAGS) != dump(CHATS)


def test_a_request_or_a_later_run_may_bring_its_own(train, dump):
    run = train(**FLAGS).output_dir
    with_system = chat(f"{PREFIX}Late?", system="Be long.")["messages"]
    assert served(run, with_system) == served(None, with_system)
    assert dump([chat(f"{PREFIX}Late?", "Yes.")], **FLAGS) == dump([chat("Late?", "Yes.")], **FLAGS)
    later = train(model_name_or_path=run, system_prompt="Be long.", template="chatml").output_dir
    assert served(later, ASKED[:1]) == served(None, with_system)
    bare = train(model_name_or_path=run, system_prompt="", source_prefix="").output_dir
    assert AutoTokenizer.from_pretrained(bare).chat_template == TEMPLATE


def test_a_reward_model_reads_chats_as_it_was_trained_to(train, predict):
    run = train(stage="rm", dataset=PAIRS, **FLAGS).output_dir
    records = [{"messages": messages[:-1]} for messages in (ASKED, INSTRUCTED)]
    plain, instructed = (line["score"] for line in predict(run, records))
    assert plain == pytest.approx(instructed)
    assert predict(run, records[:1], system_prompt="")[0]["score"] != pytest.approx(plain)


@pytest.mark.parametrize("kind", ["on the policy's base", "whole", "classifier", "with no instructions"])
def test_a_reward_is_the_score_of_the_reward_model_alone(kind, train, export, predict, ppo):
    flags = {} if kind == "with no instructions" else FLAGS
    method = "full" if kind == "whole" else "lora"
    reward = train(stage="rm", dataset=PAIRS, finetuning_type=method, **flags).output_dir
    reward = export(reward) if kind == "classifier" else reward
    policy = train(system_prompt="Be long.", source_prefix="Q: ", template="default").output_dir
    systems = {"Late?": None, "Early?": "Be long.", "Why?": "Be kind.", "Q: How?": None}
    records = [chat(question, system=system) for question, system in systems.items()]
    alone = llmtune.load(reward, use_cpu=True, bf16=False)

    for record, line in zip(
        records, predict(policy, records, reward_model=reward, max_new_tokens=3), strict=True
    ):
        assert line["score"] == pytest.approx(alone.score(record["messages"], line["prediction"]), abs=1e-4)
    run = ppo(model_name_or_path=policy, reward_model=reward, dataset=records, max_steps=1).output_dir
    for line in (lines := read_records(run / "rollouts.jsonl")):
        [record] = (
            candidate
            for candidate in records
            if line["prompt"].endswith(candidate["messages"][-1]["content"])
        )
        assert line["reward"] == pytest.approx(alone.score(record["messages"], line["answer"]), abs=1e-4)
    assert len(lines) == len(records)


@pytest.mark.slow
def test_under_every_published_template():
    def render(tokenizer, messages):
        try:
            return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except Exception:  # it takes no system message, or no plain text
            return None

    def in_parts(messages):
        return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]

    bare, instructed, rendered = make_tokenizer(), make_tokenizer(), 0
    for path in (files("trl") / "chat_templates").glob("*.jinja"):
        bare.chat_template = instructed.chat_template = path.read_text(encoding="utf-8")
        set_instructions(instructed, FLAGS)
        assert instructions_of(instructed) == FLAGS
        expected = render(bare, INSTRUCTED)
        assert render(instructed, ASKED) == expected, path.name
        rendered += bool(expected)
        if "qwen3_vl" in path.name:  # vLLM gives such a template lists of parts
            assert render(instructed, in_parts(ASKED)) == expected
        set_instructions(instructed, {})
        assert instructed.chat_template == bare.chat_template
    assert rendered > 30


def test_a_run_that_began_without_its_models_prompt_resumes_without_it(train, tmp_path, caplog):
    flags = {"model_name_or_path": train(system_prompt=SYSTEM).output_dir, "output_dir": tmp_path / "later"}
    flags |= {"max_steps": 4, "save_steps": 2}
    with pytest.raises(ConnectionAbortedError):
        train([Crash(3)], system_prompt="", **flags)
    record = json.loads((file := tmp_path / "later/checkpoint-2/checkpoint.json").read_bytes())
    record["identity"]["system_prompt"] = None  # as version 1 recorded it
    del record["record_digest"]
    file.write_text(json.dumps(record))
    assert served(train(**flags).output_dir, ASKED) == served(None, ASKED)
    assert "goes on without it" in caplog.text


@pytest.mark.usefixtures("no_worker")
def test_the_columns_names_are_not_retyped(train, export, predict, evaluate, dump, command, tmp_path, caplog):
    tickets = [{"subject": "Late", "body": "Again.", "team": "post", "question": "decoy"}]
    standard = [{"prompt": "Late\nAgain.", "completion": "post"}]
    run = train(
        dataset=tickets, prompt_column="subject", context_column="body", response_column="team"
    ).output_dir
    later = train(stage="dpo", model_name_or_path=run, dataset=PAIRS).output_dir
    command(
        str(later / "llmtune.yaml"),
        dataset=write_records(tmp_path / "pairs.jsonl", PAIRS),
        output_dir=tmp_path / "again",
    )
    for model in (run, export(later)):
        by_run, usual = (answers(predict(model, rows, max_new_tokens=3)) for rows in (tickets, standard))
        assert by_run == usual
        assert evaluate(model, "loss", tickets)["metrics"] == evaluate(model, "loss", standard)["metrics"]
        assert dump([tickets[0] | {"question": None}], model_name_or_path=model) == dump(standard)
    caplog.clear()
    assert dump([standard[0] | {"subject": "T-1042"}], model_name_or_path=run) == dump(standard)
    assert "both 'prompt', which is read, and 'subject'" in caplog.text
    compared = evaluate(run, "loss", tickets, compare=export(train()))["compared"]
    assert compared["metrics"] == evaluate(compared["model"], "loss", standard)["metrics"]
    by_column = predict(run, tickets, prompt_column="body", max_new_tokens=3)
    assert answers(by_column) == answers(predict(run, [{"prompt": "Again."}], max_new_tokens=3))
