"""Metrics in `llmtune eval`, during sft, and as rewards."""

import http.server
import json
import shutil
import threading
from html.parser import HTMLParser

import pytest

import llmtune
from llmtune.errors import UsageError
from reference import curve
from tiny import chat, read_records, write_records
from trained_by_heart import CALLS, TICKETS, as_object, calling

# The model knows the first four, and these two contradict what it was taught.
ASKED = [*TICKETS, TICKETS[0] | {"priority": "low"}, TICKETS[1] | {"category": "<script>alert(1)</script>"}]
CPU = {"use_cpu": True, "bf16": False}


@pytest.fixture
def run(router, tmp_path):
    """A copy, because an evaluation is recorded in its run."""
    return shutil.copytree(router, tmp_path / "router", ignore=shutil.ignore_patterns("llmtune_eval"))


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.rows = set(), []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, _):
        self.tags.add(tag)
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, text):
        if self.rows and text.strip():
            self.rows[-1] = [*self.rows[-1], text.strip()]


def test_json_references_are_graded_as_json_by_default(run, capsys):
    result = llmtune.evaluate(run, dataset=ASKED, max_new_tokens=48, **CPU)
    wanted = {"json_exact": 4 / 6, "json_valid": 1, "field_accuracy": 5 / 6, "field_accuracy/priority": 5 / 6}
    assert {name: result.metrics[name] for name in wanted} == pytest.approx(wanted)
    assert result.confusion["priority"] == {"high": {"high": 2}, "low": {"low": 3, "high": 1}}
    assert [item["failure"] for item in result.failures] == [
        "It differs in priority.",
        "It differs in category.",
    ]
    low, high = result.intervals["json_exact"]
    assert 0 < low < 4 / 6 < high <= 1

    table = capsys.readouterr().out.partition("generation, 6 items")[2]
    assert table.splitlines()[1].split()[:2] == ["json_exact", "0.6667"]
    assert "rouge" not in table and result.metrics["rouge_1"] > 80  # programs may still read it


def test_the_page_has_each_failure_beside_its_prompt_and_reference(run):
    result = llmtune.evaluate(run, dataset=ASKED, compare="base", max_new_tokens=48, **CPU)
    page = Page(result.report)
    assert result.report.parent == run / "llmtune_eval" and "script" not in page.tags
    failures = [row for row in page.rows if row and row[0].startswith("row ")]
    assert [row[:5] for row in failures] == [
        ["row 4", "No power", as_object(ASKED[4]), as_object(TICKETS[0]), "It differs in priority."],
        ["row 5", "Wrong bill", as_object(ASKED[5]), as_object(TICKETS[1]), "It differs in category."],
    ]
    assert all(row[-1].startswith("It is not valid JSON.") for row in [row[:7] for row in failures])
    assert [
        "json_exact",
        str(run),
        "0.6667",
        "{:.4g} to {:.4g}".format(*result.intervals["json_exact"]),
    ] in page.rows


def test_several_models_are_compared_with_the_first(run, sft_run, evaluate, tmp_path):
    flags = {"metric": "json", "max_new_tokens": 48}
    found = evaluate(run, None, ASKED, compare=f"base,{sft_run},{run}", **flags)
    alone = evaluate(sft_run, None, ASKED, prompt_column="text", response_column="category,priority", **flags)
    _, other, same = found["comparisons"]
    assert other["metrics"] == alone["metrics"] and other["items"] == alone["items"]
    assert other["differences"]["json_exact"]["difference"] == pytest.approx(4 / 6)
    assert same["differences"]["json_exact"] == {"difference": 0, "interval": [0, 0]}
    assert (
        found["differences"] == found["comparisons"][0]["differences"]
        and (tmp_path / "out.eval.html").exists()
    )


def test_tool_calls_are_graded_by_name_and_arguments_in_any_order(run):
    records = [calling("Both?", "Lima", "Oslo"), CALLS[2], calling("Lima?", "Rome"), calling("Hello", "Lima")]
    result = llmtune.evaluate(run, dataset=records, max_new_tokens=160, **CPU)
    assert [(item["tool_call_accuracy"], item["tool_name_accuracy"]) for item in result.items] == [
        (1, 1),
        (1, 1),
        (0, 1),
        (0, 0),
    ]
    assert result.confusion["tool"]["rain"] == {"rain": 1, "(none)": 1}


@pytest.mark.parametrize("metric", ["tool_call", None])
def test_the_last_call_of_a_longer_chat_is_graded(metric, run, train):
    wrong = CALLS[0] | {"messages": calling("Lima?", "Rome")["messages"] + CALLS[0]["messages"][2:]}
    flags = {"metric": metric, "max_new_tokens": 160}
    assert (
        llmtune.evaluate(run, dataset=[CALLS[0], wrong], **flags, **CPU).metrics["tool_call_accuracy"] == 0.5
    )
    data = {"dataset": TICKETS, "eval_dataset": [CALLS[0], wrong], "max_steps": 1, "learning_rate": 1e-9}
    flags["predict_with_generate"] = True
    assert train(model_name_or_path=run, **data, **flags).metrics["eval_tool_call_accuracy"] == 0.5


def test_a_few_tool_calls_do_not_hide_the_other_references(run, train):
    records = [*ASKED[4:], calling("Lima?", "Lima")]
    found = llmtune.evaluate(run, dataset=records, max_new_tokens=160, **CPU).metrics
    assert (next(iter(found)), found["json_exact"], found["tool_call_accuracy"]) == ("json_exact", 0, 1)
    flags = {
        "dataset": TICKETS,
        "eval_dataset": records,
        "max_steps": 1,
        "learning_rate": 1e-9,
        "max_new_tokens": 160,
    }
    during = train(model_name_or_path=run, predict_with_generate=True, **flags).metrics
    assert {name: during[f"eval_{name}"] for name in found} == found


@pytest.mark.report
def test_records_keep_apart_and_no_other_file_is_replaced(run, export, tmp_path, caplog):
    (template := tmp_path / "client" / "own.jinja").parent.mkdir()
    template.write_text((run / "chat_template.jinja").read_text())
    report, flags = (run / "report.html").read_bytes(), {"max_new_tokens": 1, "template": template, **CPU}
    for name, output in {"t.dev.jsonl": "report.json", "t.test.jsonl": "llmtune_eval/mine.json"}.items():
        llmtune.evaluate(
            run, dataset=write_records(tmp_path / name, TICKETS), output_file=run / output, **flags
        )
    assert list(llmtune.list_runs(run)[0].evaluations) == ["t.dev", "t.test"] and "mine.json" in caplog.text
    card = (export(run) / "README.md").read_text()
    assert (
        (run / "report.html").read_bytes() == report
        and "template: own.jinja" in card
        and "client" not in card
    )


def test_a_function_is_called_like_a_reward_and_needs_no_references(run, evaluate, tmp_path):
    (file := tmp_path / "mine.py").write_text(
        "def urgent(completions, vip, log_extra):\n"
        "    log_extra('size', [len(each) for each in completions])\n"
        "    return [None if each is None else float('high' in text) for text, each in zip(completions, "
        "vip)]\n"
        "def one(prompts, **_):\n"
        "    return [1.0] * len(prompts)\n"
    )
    records = [
        {"text": ticket["text"], "vip": None if index == 3 else True} for index, ticket in enumerate(TICKETS)
    ]
    found = evaluate(run, None, records, metric=f"{file}:urgent", max_new_tokens=48)
    assert found["metrics"]["urgent"] == pytest.approx(2 / 3) and next(iter(found["metrics"])) == "urgent"
    assert found["items"][1]["failure"] == "urgent is 0." and found["items"][0]["size"] == len(
        as_object(TICKETS[0])
    )

    rewards = {"reward_function": f"{file}:urgent,{file}:one", "reward_weights": "2,0.5"}
    found = evaluate(run, None, records, max_new_tokens=48, **rewards)["metrics"]
    assert (found["reward"], found["rewards/urgent/mean"]) == pytest.approx((1.5, 2 / 3))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"metric": "accuracy"}, "it must be FILE.py:NAME, MODULE.NAME, or one of json, label"),
        ({"metric": "json", "dataset": [chat("Hi", "Ho")]}, "record 1: the reference is not a JSON object"),
        ({"metric": "label", "dataset": [{"prompt": "Hi"}]}, "no completion"),
        ({"metric": "json,json"}, "two results that are called json_exact"),
        ({"metric": "json", "task": "loss"}, "--metric has no effect with --task loss"),
        ({"metric": "json", "answer_pattern": "x"}, "--answer_pattern has no effect"),
        ({"metric": "judge"}, "needs --judge_url and --judge_model"),
        ({"judge_url": "http://127.0.0.1:1/v1"}, "--judge_url has no effect"),
        ({"metric": "tool_call", "template": "zephyr"}, "needs a chat template that writes tool calls"),
        (
            {"metric": lambda completions: [1], "max_new_tokens": 1},
            "The metric <lambda> returned 1 rewards for 6",
        ),
        ({"compare": "base,base"}, "names a model twice"),
        ({"report_file": "."}, "--report_file . is a folder"),
    ],
)
def test_a_mistake_is_named(flags, message, run):
    with pytest.raises(UsageError, match=message):
        llmtune.evaluate(run, **{"dataset": ASKED, **CPU} | flags)


@pytest.fixture
def judge():
    """A stand-in for the judge's server. `verdict` decides from the two replies."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            case = json.loads(body["messages"][-1]["content"])
            server.seen.append((case, self.headers["Authorization"], body["messages"][0]["content"]))
            message = {"role": "assistant", "content": server.verdict(case["reply A"], case["reply B"])}
            self.send_response(200 if (self.path, body["model"]) == ("/v1/chat/completions", "wise") else 404)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message}]}).encode())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.verdict = (
            [],
            lambda first, second: f"A is nice.\n**Verdict: {'AB'['high' in second]}**",
        )
        server.flags = {"judge_url": f"http://127.0.0.1:{server.server_port}/v1", "judge_model": "wise"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_judge_sees_both_orders(run, judge, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "the-judges-key")
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-the-judge")
    records = [
        {"prompt": "No power", "completion": "meh"},
        {"prompt": "Wrong bill", "completion": "high"},
        {"prompt": "Dim screen", "completion": "meh"},
    ]
    result = llmtune.evaluate(
        run,
        dataset=records,
        metric="judge",
        judge_criteria="Which is {urgent}?",
        max_new_tokens=48,
        **judge.flags,
        **CPU,
    )
    # In the third, the judge only ever favours the first position.
    assert [(item["judge_win_rate"], item["judge_consistency"]) for item in result.items] == [
        (1, 1),
        (0, 1),
        (0.5, 0),
    ]
    orders = [
        (case["reply A"], case["reply B"])
        for case, *_ in judge.seen
        if case["conversation"][-1]["content"] == "No power"
    ]
    assert orders == [(as_object(TICKETS[0]), "meh"), ("meh", as_object(TICKETS[0]))]
    assert all(key == "Bearer the-judges-key" and "Which is {urgent}?" in text for _, key, text in judge.seen)


def test_the_judge_reads_the_records_system_message_and_not_the_runs(run, judge, train):
    chats = [[{"role": "user", "content": "No power"}]]
    chats.append([{"role": "system", "content": "Be kind."}, *chats[0]])
    records = [{"prompt": chat, "completion": "meh"} for chat in chats]
    flags = {"metric": "judge", "max_new_tokens": 2, "system_prompt": "Be long.", "source_prefix": "Q: "}
    llmtune.evaluate(run, dataset=records, **flags, **judge.flags, **CPU)
    train(dataset=records, eval_dataset=records, max_steps=1, **flags, **judge.flags)
    seen = [case["conversation"] for case, *_ in judge.seen if "2 + 2" not in str(case)]
    assert len(seen) == 8 and [seen.count(chat) for chat in chats] == [4, 4]


def test_without_references_the_judge_compares_the_models(run, judge):
    records = [{"prompt": "No power"}, {"prompt": "Paid twice"}]
    result = llmtune.evaluate(
        run, dataset=records, metric="judge", compare="base", max_new_tokens=48, **judge.flags, **CPU
    )
    assert (result.metrics["judge_win_rate"], result.compared[0].metrics["judge_win_rate"]) == (1, 0.5)
    assert [item["reference"] for item in result.items] == [
        item["prediction"] for item in result.compared[0].items
    ]


def test_a_judge_without_a_verdict_or_with_a_wrong_name_is_reported(run, judge, caplog, monkeypatch):
    flags = {"dataset": ASKED[4:], "metric": "judge", "max_new_tokens": 48, **judge.flags, **CPU}
    judge.verdict = lambda *_: "A hard choice."
    found = llmtune.evaluate(run, **flags).metrics
    assert (found["judge_no_verdict"], found["judge_win_rate"]) == (
        1,
        0.5,
    ) and "gave no verdict" in caplog.text
    monkeypatch.setattr("llmtune.commands.inference.model.load_frozen", None)  # no weights may load
    with pytest.raises(UsageError, match=r"The judge foolish at .* failed: Error code: 404"):
        llmtune.evaluate(run, **flags | {"judge_model": "foolish"})


def test_a_metric_picks_the_best_checkpoint(run, train):
    """Training unlearns the held-out answers, so the first checkpoint is the best and the last is not."""
    swapped = [
        ticket | {"priority": {"high": "low", "low": "high"}[ticket["priority"]]} for ticket in TICKETS
    ]
    schedule = {"max_steps": 12, "eval_steps": 2, "learning_rate": 2e-3, "lr_scheduler_type": "constant"}
    flags = {"dataset": swapped, "eval_dataset": TICKETS, "metric": "json", "max_new_tokens": 48}
    result = train(model_name_or_path=run, load_best_model_at_end=True, **schedule, **flags)
    exact = curve(result.history, "eval_json_exact")
    assert max(exact) > exact[-1] and result.metrics["eval_json_exact"] == max(exact)
    found = llmtune.evaluate(result, dataset=TICKETS, max_new_tokens=48, **CPU).metrics
    assert all(
        found[name] == result.metrics[f"eval_{name}"] for name in ("json_exact", "field_accuracy/priority")
    )
    assert "metric: json" in (result.output_dir / "llmtune.yaml").read_text()


def test_a_function_during_sft_gets_the_records_columns_and_the_step(run, train):
    seen = []

    def spy(prompts, completions, priority, trainer_state):
        seen.append((prompts, priority, trainer_state.global_step))
        return [float(label in text) for text, label in zip(completions, priority, strict=True)]

    flags = {
        "dataset": TICKETS,
        "eval_dataset": ASKED[3:5],
        "max_steps": 1,
        "learning_rate": 1e-9,
        "max_new_tokens": 48,
    }
    assert train(model_name_or_path=run, metric=spy, **flags).metrics["eval_spy"] == 0.5
    assert seen == [(["Dim screen", "No power"], ["low", "low"], 1)]


def test_a_built_in_reward_trains_as_the_same_function_does(run, train):
    def by_hand(completions, category, priority):
        rewards = []
        for text, *wanted in zip(completions, category, priority, strict=True):
            try:
                found = json.loads(text)
            except ValueError:
                rewards.append(0)
                continue
            right = [
                found.get(name) == value for name, value in zip(("category", "priority"), wanted, strict=True)
            ]
            rewards.append((1 + sum(right) / 2 + (all(right) and len(found) == 2)) / 3)
        return rewards

    flags = {
        "stage": "grpo",
        "model_name_or_path": run,
        "dataset": ASKED,
        "max_steps": 2,
        "max_new_tokens": 48,
        "num_generations": 8,
        "temperature": 0.85,
        "learning_rate": 1e-3,
        "logging_steps": 1,
    }
    built_in, custom = train(reward_function="json", **flags), train(reward_function=by_hand, **flags)
    for name in ("reward", "grad_norm"):
        assert curve(built_in.history, name) == pytest.approx(curve(custom.history, name))
    assert curve(built_in.history, "grad_norm")[0] > 0 and 0 < curve(built_in.history, "json_exact")[0] < 1
    assert (
        read_records(built_in.output_dir / "rollouts.jsonl")
        and "reward_function: json\n" in (built_in.output_dir / "llmtune.yaml").read_text()
    )


def test_a_record_that_no_reward_suits_is_refused_before_training(train):
    rows = [{"prompt": "A", "answer": "{}"}, {"prompt": "B", "answer": "7"}]
    flags = {"stage": "grpo", "dataset": rows, "max_new_tokens": 2, "num_generations": 2}
    with pytest.raises(UsageError, match="record 2: the reference is not a JSON object"):
        train(reward_function="json", **flags)
    assert train(reward_function="json,math", **flags).steps == 1
