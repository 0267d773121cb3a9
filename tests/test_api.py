"""The Python functions give what the commands give."""

import contextlib
import json
import pickle
import subprocess
import sys
import threading

import pandas
import pytest
import torch
import transformers
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune
from llmtune import ToolCall, UsageError
from reference import plain_answer
from tiny import PAIRS
from trained_by_heart import SYSTEM, TICKETS, TOOLS, as_object

CPU = {"use_cpu": True, "bf16": False}


@pytest.fixture(scope="module")
def model(router):
    return llmtune.load(router, **CPU)


def test_importing_and_listing_runs_do_not_wait_for_torch(router):
    code = "import sys, llmtune; assert llmtune.list_runs(sys.argv[1]) and 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, router], check=True)


def test_a_reply_is_what_plain_peft_generates_with_the_runs_system_prompt(model, router, chat_model):
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chat_model), router)
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": "Something new"}]
    wanted = plain_answer(plain, AutoTokenizer.from_pretrained(router), messages)
    assert model.chat("Something new", max_new_tokens=8) == model.chat(messages, max_new_tokens=8) == wanted
    reply = model.chat("No power")
    assert (
        json.loads(reply)["priority"] == "high"
        and reply.stopped
        and not model.chat("No power", max_new_tokens=2).stopped
    )


def test_decoding_is_for_one_call(model):
    hot = {"temperature": 5, "max_new_tokens": 8}
    assert (
        model.chat("Hi", seed=1, **hot) == model.chat("Hi", seed=1, **hot) != model.chat("Hi", seed=2, **hot)
    )
    assert model.chat("Hi", **hot) != model.chat("Hi", **hot)
    assert model.chat("Dim screen") == as_object(TICKETS[3])


def test_a_chat_that_ends_in_the_assistants_message_is_continued(model):
    start = '{"category": "device"'
    chat = [{"role": "user", "content": "No power"}, {"role": "assistant", "content": start}]
    assert start + model.chat(chat) == as_object(TICKETS[0])


def test_a_tool_is_called_and_its_result_is_read(model):
    chat = [{"role": "user", "content": "Lima?"}]
    reply = model.chat(chat, tools=TOOLS)
    assert (reply, reply.tool_calls) == ("", [ToolCall("rain", {"city": "Lima"})])
    assert pickle.loads(pickle.dumps(reply)).tool_calls == reply.tool_calls
    answer = model.chat([*chat, reply.message, {"role": "tool", "content": "3 mm"}], tools=TOOLS)
    assert (answer, answer.tool_calls) == ("It is wet.", []) and chat == [
        {"role": "user", "content": "Lima?"}
    ]


def test_a_python_function_is_a_tool(router):
    def rain(city: str):
        """Rain.

        Args:
            city: Where.
        """

    seen, model = [], llmtune.load(router, tools=[rain], **CPU)
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: seen.append(args[0]) if isinstance(module, torch.nn.Embedding) else None
    ):
        model.chat("Lima?", max_new_tokens=1)
    assert '"description": "Where."' in AutoTokenizer.from_pretrained(router).decode(seen[-1].flatten())


def test_a_stream_adds_up_to_the_reply_and_ends_in_its_calls(model):
    pieces = list(model.stream("Wrong bill"))
    assert len(pieces) > 5 and "".join(pieces) == as_object(TICKETS[1])
    assert list(model.stream("Both?", TOOLS)) == [
        ToolCall("rain", {"city": city}) for city in ("Oslo", "Lima")
    ]
    pieces = list(model.stream("Hello", TOOLS))
    assert len(pieces) > 1 and "".join(pieces) == "Good day."


def test_closing_a_stream_stops_the_model(chat_model, caplog):
    model, threads = llmtune.load(chat_model, **CPU), threading.active_count()
    stream = model.stream("Hi", max_new_tokens=2000, repetition_penalty=1.0)
    next(stream)
    stream.close()
    assert threading.active_count() == threads and "cut off" not in caplog.text
    assert model.chat("Hi", max_new_tokens=2000).stopped is False  # so the stream would not have ended


def test_a_score_is_predicts(rm_run):
    model, [line] = llmtune.load(rm_run, **CPU), llmtune.predict(rm_run, dataset=PAIRS[:1], **CPU)
    prompt, chosen, rejected = PAIRS[0].values()
    assert model.score(prompt[0]["content"], chosen) == pytest.approx(line.chosen_score, abs=1e-5)
    conversation = [*prompt, {"role": "assistant", "content": rejected}]
    assert model.score(conversation) == pytest.approx(line.rejected_score, abs=1e-5)
    with pytest.raises(UsageError, match="is a reward model"):
        model.chat("Hi")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.score("Hi", "Ho"), "is no reward model"),
        (lambda model: model.chat(["Hi", "Ho"]), "a text or a list of messages"),
        (lambda model: model.chat([]), "has no messages"),
        (lambda model: model.stream("Hi", temprature=1), "Did you mean --temperature"),
        (lambda model: model.chat("Hi", system_prompt="Other"), "no option --system_prompt"),
        (lambda model: model.chat("Hi", tools=[{"a": 1}]), "each with a name"),
        (lambda model: model.chat("Hi", tools=[lambda city: 0]), "--tools cannot be read"),
        (lambda model: llmtune.predict(model, dataset=TICKETS), "must be a name, a folder or the result"),
    ],
)
def test_a_mistake_is_a_usage_error(call, message, model):
    with pytest.raises(UsageError, match=message):
        call(model)


def test_predict_takes_a_data_frame_and_keeps_the_places_of_skipped_records(router, predict):
    rows = [{"text": "No power"}, {"text": " "}, {"text": "Dim screen"}]
    found = llmtune.predict(router, dataset=pandas.DataFrame(rows), **CPU)
    assert [item.prediction for item in found] == [as_object(TICKETS[0]), None, as_object(TICKETS[3])]
    assert [item.prediction for item in found] == [line["prediction"] for line in predict(router, rows)]
    [line] = predict(router, [{"prompt": "Lima?", "tools": TOOLS}])
    assert line["tool_calls"] == [{"name": "rain", "arguments": {"city": "Lima"}}]


def test_check_returns_what_the_command_prints(chat_model, command, tmp_path):
    rows = [{"prompt": "Hi", "completion": "word " * 60}, {"prompt": "word " * 60, "completion": "Ho"}]
    pandas.DataFrame(rows).to_csv(file := tmp_path / "rows.csv", index=False)
    found = llmtune.check(model=chat_model, dataset=rows, cutoff_len=32, dump=tmp_path / "dump.jsonl", **CPU)
    printed = json.loads(command("check", model=chat_model, dataset=file, cutoff_len=32, json=True).out)
    assert (found.examples, found.cut, found.dropped, found.tokens) == (1, 1, 1, 32) and len(
        found.warnings
    ) == 2
    assert (found.trained_tokens, found.steps) == (printed["trained_tokens"], printed["steps"])
    assert found.findings.keys() == printed.keys() and (tmp_path / "dump.jsonl").exists()


@pytest.mark.parametrize("extra", [0, 0.01])
def test_a_model_with_a_loss_of_its_own_is_refused(extra, train, chat_model):
    class WithZLoss(transformers.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            if self.training and output.loss is not None:
                output.loss = output.loss + extra * output.logits.logsumexp(-1).square().mean()
            return output

    with pytest.raises(llmtune.UsageError, match="loss of its own") if extra else contextlib.nullcontext():
        assert train(model_name_or_path=WithZLoss.from_pretrained(chat_model), max_steps=1).steps == 1
