"""Real servers, asked through OpenAI's own client."""

import base64
import io
import json
import signal
import socket
import sys
import time

import psutil
import pytest
from transformers import AutoTokenizer, GenerationConfig

import llmtune
from llmtune.commands.serve.folder import scratch_folder
from llmtune.errors import UsageError
from processes import finish, start
from tiny_vision import RECORDS, picture
from trained_by_heart import PUBLISHED, SYSTEM, TICKETS, TOOLS, as_object

openai = pytest.importorskip("openai")  # which a GPU machine may lack

CPU = {"use_cpu": True, "bf16": False}
SLOW = [pytest.mark.hub(PUBLISHED)]
ENGINES = [
    "transformers",
    pytest.param("llama-server", marks=[*SLOW, pytest.mark.servers("llama-server")]),
    pytest.param("vllm", marks=[*SLOW, pytest.mark.servers("vllm")]),
]
FLAGS = {
    "transformers": CPU,
    "llama-server": {"gguf_type": "f32", "use_cpu": True},
    "vllm": {"bf16": False, "cutoff_len": 512, "engine_args": ["--enforce-eager"]},
}


class Served:
    def __init__(self, server, run):
        self.client, self.name, self.run = (
            openai.OpenAI(base_url=server.url, api_key="unused"),
            server.model,
            run,
        )

    def ask(self, messages, **options):
        messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.client.chat.completions.create(
            model=self.name, messages=messages, **{"temperature": 0, "max_tokens": 200} | options
        )


@pytest.fixture(scope="module", params=ENGINES)
def served(request):
    run = request.getfixturevalue("router" if request.param == "transformers" else "served_router")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
        with llmtune.serve(run, port=0, engine=request.param, **FLAGS[request.param]) as server:
            yield Served(server, run)


def test_greedy_text_is_predicts_whole_and_streamed(served):
    prompts = [*(ticket["text"] for ticket in TICKETS), "Something that it never saw", "Café 海?"]
    wanted = llmtune.predict(
        served.run, dataset=[{"prompt": prompt} for prompt in prompts], max_new_tokens=40, **CPU
    )
    assert wanted[0].prediction == as_object(TICKETS[0]) and [
        listed.id for listed in served.client.models.list()
    ] == [served.name]
    for prompt, prediction in zip(prompts, wanted, strict=True):
        [choice] = served.ask(prompt, max_tokens=40).choices
        assert (choice.message.content, choice.finish_reason) == (
            prediction.prediction,
            "stop" if prediction.stopped else "length",
        )
    pieces = [
        chunk.choices[0].delta.content for chunk in served.ask(prompts[1], stream=True) if chunk.choices
    ]
    assert len(pieces) > 5 and "".join(filter(None, pieces)) == wanted[1].prediction


def test_it_stops_at_a_limit_and_at_a_stop_text(served):
    [cut], [stopped] = (
        served.ask("No power", max_tokens=3).choices,
        served.ask("No power", stop=["priority"]).choices,
    )
    assert cut.finish_reason == "length" and as_object(TICKETS[0]).startswith(cut.message.content)
    assert "device" in stopped.message.content and "high" not in stopped.message.content


def test_the_runs_system_prompt_is_added_unless_the_request_has_one(served):
    tokenizer = AutoTokenizer.from_pretrained(served.run)
    for system in (None, "Some other words altogether, and more of them."):
        question = [{"role": "user", "content": "No power"}]
        conversation = [{"role": "system", "content": system or SYSTEM}, *question]
        ids = tokenizer.apply_chat_template(conversation, add_generation_prompt=True, return_dict=False)
        assert served.ask(conversation if system else question, max_tokens=1).usage.prompt_tokens == len(ids)


def test_tools_are_called_and_their_results_are_read(served):
    [choice] = served.ask("Both?", tools=TOOLS).choices
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls]
    assert (
        calls == [("rain", {"city": "Oslo"}), ("rain", {"city": "Lima"})]
        and choice.finish_reason == "tool_calls"
    )

    deltas = (
        chunk.choices[0].delta for chunk in served.ask("Lima?", tools=TOOLS, stream=True) if chunk.choices
    )
    arguments = "".join(call.function.arguments or "" for delta in deltas for call in delta.tool_calls or ())
    assert json.loads(arguments) == {"city": "Lima"}

    call = {"id": "call00001", "type": "function", "function": {"name": "rain", "arguments": arguments}}
    chat = [
        {"role": "user", "content": "Lima?"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "3 mm"},
    ]
    assert served.ask(chat, tools=TOOLS).choices[0].message.content == "It is wet."


only_transformers = pytest.mark.parametrize("served", ["transformers"], indirect=True)


@only_transformers
@pytest.mark.parametrize(
    "field",
    [
        {"n": 2},
        {"tool_choice": "required"},
        {"tool_choice": {"type": "function", "function": {"name": "rain"}}},
        {"parallel_tool_calls": False},
        {"response_format": {"type": "json_object"}},
        {"logprobs": True},
        {"presence_penalty": 1},
        {"verbosity": "low"},
    ],
    ids=str,
)
def test_a_field_that_would_be_ignored_is_refused_by_name(field, served):
    with pytest.raises(openai.BadRequestError) as refusal:
        served.ask("Both?", tools=TOOLS, **field)
    assert [refusal.value.param] == list(field) and refusal.value.type == "invalid_request_error"


@only_transformers
def test_the_other_endpoints_refuse_such_fields_too(served):
    with pytest.raises(openai.BadRequestError, match="logit_bias"):
        served.client.completions.create(model=served.name, prompt="No", logit_bias={"5": 100})
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        served.client.responses.create(model=served.name, input="No", previous_response_id="1")


@only_transformers
def test_neutral_fields_tool_choice_none_and_a_temperature_take_effect(served):
    neutral = {"n": 1, "tool_choice": "auto", "presence_penalty": 0, "logprobs": False, "user": "me"}
    assert served.ask("Both?", tools=TOOLS, **neutral).choices[0].message.tool_calls
    [choice] = served.ask("Both?", tools=TOOLS, tool_choice="none", max_tokens=20).choices
    assert not choice.message.tool_calls and choice == served.ask("Both?", max_tokens=20).choices[0]
    first, again, other = (
        served.ask("No power", temperature=50, seed=seed, max_tokens=8).choices[0] for seed in (1, 1, 2)
    )
    assert first == again != other
    assert served.ask("No power", max_tokens=None, max_completion_tokens=3).usage.completion_tokens == 3


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(("number", "when"), [(signal.SIGINT, "ready"), (signal.SIGTERM, "starting")])
@pytest.mark.slow
def test_the_command_serves_an_export_on_loopback_and_a_signal_leaves_nothing(
    number, when, router, export, tmp_path
):
    folder = export(router)
    generation = GenerationConfig.from_pretrained(folder)
    generation.repetition_penalty = 50.0  # which would ruin the JSON
    generation.save_pretrained(folder)
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    flags = [
        "--port=0",
        f"--cache_dir={tmp_path / 'cache'}",
        "--use_cpu",
        "--bf16=false",
        "--served_model_name=team/desk",
    ]
    process = start(
        "-m", "llmtune", "serve", f"--model_name_or_path={folder}", *flags, "--", "--log-level", "warning"
    )
    try:
        line = next(
            printed
            for printed in process.stdout
            if printed.startswith("Serving" if when == "ready" else "Starting")
        )
        while not (children := psutil.Process(process.pid).children(recursive=True)):
            time.sleep(0.1)
        if when == "ready":
            server = Served(llmtune.Server(line.split()[-1], "team/desk"), folder)
            assert server.ask("No power").choices[0].message.content == as_object(TICKETS[0])
            listening = [
                connection
                for child in children
                for connection in child.net_connections()
                if connection.status == "LISTEN"
            ]
            assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
    finally:
        process.send_signal(number)
    assert finish(process).returncode == 128 + number and not any(map(is_alive, children))
    assert not list((tmp_path / "cache").glob("llmtune/serve-*"))
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.slow
def test_sigkill_leaves_no_process_of_the_engine_and_no_merged_copy(router, tmp_path, monkeypatch):
    (engine := tmp_path / "vllm").write_text("#!/bin/sh\nsleep 600 &\necho forked\nwait\n")
    engine.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    flags = [f"--model_name_or_path={router}", f"--cache_dir={tmp_path}", "--port=0", "--engine=vllm"]
    with start("-m", "llmtune", "serve", *flags) as process:
        assert "forked\n" in process.stdout
        children = psutil.Process(process.pid).children(recursive=True)
        copies = [file for file in tmp_path.glob("llmtune/**/*.safetensors") if not file.is_symlink()]
        process.kill()
        finish(process, seconds=30)  # every descendant holds its output open
    assert copies and len(children) >= 2 and not list(tmp_path.glob("llmtune/serve*"))


def test_a_start_removes_an_abandoned_copy_and_not_one_in_use(tmp_path):
    (abandoned := tmp_path / "llmtune/serve-1").mkdir(parents=True)
    abandoned.with_suffix(".lock").touch()
    with scratch_folder(tmp_path) as first, scratch_folder(tmp_path):
        assert first.exists() and not abandoned.exists()
    assert not list(tmp_path.glob("llmtune/*"))


def refused(message, model, **flags):
    with pytest.raises(UsageError, match=message), llmtune.serve(model, **{"port": 0} | flags):
        pass


def test_a_busy_port_and_a_missing_engine_are_named_before_the_model_is_opened(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused(f"Cannot listen on 127.0.0.1, port {port}: Address already in use", "no-model", port=port)
    monkeypatch.setenv("PATH", "")
    refused("needs the program vllm: pip install vllm", "no-model", engine="vllm")
    refused("llama-server, which cannot be found .*conda install", "no-model", engine="llama-server")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    refused(r"pip install 'transformers\[serving\]'", "no-model")


def test_other_mistakes_are_named(rm_run, chat_model, tmp_path):
    (gguf := tmp_path / "model.gguf").touch()
    refused("is a reward model", rm_run)
    refused("needs --engine llama-server", gguf, engine="vllm")
    refused(
        "--gguf_type has no effect with --engine transformers",
        chat_model,
        engine="transformers",
        gguf_type="f16",
    )
    refused("Give --host to llmtune", chat_model, engine_args=["--host=0.0.0.0"])
    refused("may have only letters", chat_model, served_model_name="../x")
    refused(
        "ended with status 2 before it was ready",
        chat_model,
        engine_args="--no-such-flag",
        cache_dir=tmp_path,
    )


@pytest.mark.slow
def test_a_run_on_images_is_served_with_its_processor(vision_model, train):
    flags = {"dataset": RECORDS, "processor_kwargs": {"do_image_splitting": False}}
    run = train(model_name_or_path=vision_model(), **flags).output_dir
    picture(0).save(file := io.BytesIO(), "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    chat = [
        {
            "role": "user",
            "content": [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What?"}],
        }
    ]
    with llmtune.serve(run, port=0, engine="transformers", **CPU) as server:
        [choice] = Served(server, run).ask(chat, max_tokens=8).choices
    assert choice.message.content == llmtune.load(run, **CPU).chat(chat, max_new_tokens=8)
