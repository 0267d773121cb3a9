import io
import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

import llmtune
from llmtune.core.text import printable
from llmtune.data.chat.rendering import ChatRenderer
from reference import load_plain, plain_answer
from tiny import CHATS, chat
from trained_by_heart import TOOLS


class Keyboard(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="module")
def talker(chat_model, tmp_path_factory):
    """It knows a few chats by heart. One has markup, an escape code and a character of three tokens."""
    rows = [
        CHATS[2],
        chat("And cows?", "Who?", system=CHATS[2]["messages"][0]["content"]),
        chat("Paint.", "[bold]\x1b[2J海"),
    ]
    folder = tmp_path_factory.mktemp("talker")
    flags = {
        "finetuning_type": "full",
        "learning_rate": 1e-2,
        "max_steps": 40,
        "bf16": False,
        "use_cpu": True,
    }
    return llmtune.train(
        model=chat_model, dataset=rows, output_dir=folder / "run", cache_dir=folder, **flags
    ).output_dir


def test_a_chat_has_history_until_it_is_cleared(command, talker, monkeypatch):
    lines = ["What do bees make?", "", "/oops", "And cows?", "/clear", "And cows?", "/exit", "Unread"]
    monkeypatch.setattr("sys.stdin", Keyboard("\n".join(lines) + "\n"))
    printed = command("chat", model=talker, system_prompt=CHATS[2]["messages"][0]["content"])
    assert printed.out.replace(">", "").split() == ["Honey.", "Cows", "give", "milk.", "Who?"]


@pytest.mark.parametrize("piped", [True, False])
def test_one_answer_is_all_that_is_printed_and_is_only_text(piped, command, talker, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setattr("sys.stdin", io.StringIO("Paint.\n"))
    assert command("chat", model=talker, prompt=None if piped else "Paint.").out == "[bold]\\x1b[2J海\n"


def test_an_answer_streams_and_ctrl_c_stops_only_that(command, talker, monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", Keyboard("Paint.\n/clear\nPaint.\n"))
    seen = []

    def interrupt(*_):
        if "[bold]" not in "".join(seen):
            seen.append(capsys.readouterr().out)
            if "[bold]" in "".join(seen):
                raise KeyboardInterrupt

    with torch.nn.modules.module.register_module_forward_pre_hook(interrupt):
        rest = command("chat", model=talker).out
    assert "海" not in "".join(seen) and rest.count("海") == 1


def test_old_exchanges_make_room_aloud(command, talker, monkeypatch, caplog):
    monkeypatch.setattr("sys.stdin", Keyboard("Paint.\n" + "word " * 50 + "\nPaint.\n"))
    assert command("chat", model=talker, cutoff_len=40).out.count("海") == 2
    assert "there is room for 39" in caplog.text and "first 1 exchanges are left out" in caplog.text


@pytest.mark.parametrize("cutoff", [40, 75, 200])
def test_a_long_chat_keeps_all_that_fits_and_is_tokenized_few_times(cutoff, chat_model, caplog, monkeypatch):
    messages = chat(*["Hi", "Ho"] * 64, "Hi")["messages"]
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    prompts = (
        tokenizer.apply_chat_template(messages[2 * n :], add_generation_prompt=True) for n in range(65)
    )
    dropped = next(n for n, prompt in enumerate(prompts) if len(prompt["input_ids"]) <= cutoff - 1)
    model, chats, prompt = llmtune.load(chat_model, cutoff_len=cutoff, use_cpu=True), [], ChatRenderer.prompt
    monkeypatch.setattr(ChatRenderer, "prompt", lambda self, chat: chats.append(chat) or prompt(self, chat))
    model.chat(messages, max_new_tokens=1)
    assert f"the first {dropped} exchanges are left out" in caplog.text and len(chats) <= 8


def test_the_models_own_sampling_is_the_default(command, sft_run, tmp_path):
    run = shutil.copytree(sft_run, tmp_path / "run")
    GenerationConfig(do_sample=True, temperature=2.0, eos_token_id=3).save_pretrained(run)
    one, again, other, greedy = (
        command("chat", model=run, prompt="Hi", max_new_tokens=8, **flags).out
        for flags in ({"seed": 1}, {"seed": 1}, {"seed": 2}, {"top_k": 1})
    )
    assert one == again != other
    expected = plain_answer(load_plain(sft_run), AutoTokenizer.from_pretrained(run), chat("Hi")["messages"])
    assert greedy == printable(expected) + "\n"


def test_mistakes(command, chat_model, rm_run):
    command("chat", "is a reward model", model=rm_run, prompt="Hi")
    command("chat", "The prompt is empty", model=chat_model, prompt=" ")
    command("chat", "--dataset has no effect", model=chat_model, prompt="Hi", dataset="x")


def test_a_call_is_printed_and_the_user_types_its_result(command, router, monkeypatch, tmp_path):
    (tools := tmp_path / "tools.json").write_text(json.dumps([tool["function"] for tool in TOOLS]))
    call = '{"name": "rain", "arguments": {"city": "Lima"}}\n'
    assert command("chat", model=router, tools=json.dumps(TOOLS), prompt="Lima?").out == call
    monkeypatch.setattr("sys.stdin", Keyboard("Lima?\n3 mm\n"))
    assert command("chat", model=router, tools=tools).out == f"\n> {call}\nresult of rain> It is wet.\n\n> \n"


def test_tools_that_the_template_would_drop_are_refused(command, chat_model):
    command(
        "chat",
        "needs a chat template that writes tool calls",
        model=chat_model,
        tools=json.dumps(TOOLS),
        prompt="Hi",
    )
    command("chat", "--tools cannot be read", model=chat_model, tools="missing.json", prompt="Hi")
