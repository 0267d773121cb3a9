import io
import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from llmtune import UsageError
from llmtune.apps.cli.argv import read_arguments
from llmtune.apps.cli.main import main
from llmtune.core.config.aliases import translate
from llmtune.core.text import table
from llmtune.errors import Refusals
from llmtune.stages.options import BuiltInConfig
from sweeps import sweep


def test_help_lists_every_option_without_importing_torch():
    code = "from llmtune.apps.cli.main import main; main(['--help'])\n"
    code += "import sys; assert 'torch' not in sys.modules"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert set(re.findall(r"^  --(\w+)", printed, re.MULTILINE)) >= BuiltInConfig.option_names()


@pytest.mark.parametrize(("name", "write"), [("run.yaml", yaml.safe_dump), ("run.json", json.dumps)])
def test_flags_override_a_file_under_any_spelling(name, write, tmp_path):
    (tmp_path / name).write_text(write({"lora_r": 2, "seed": 1, "template": "plain"}))
    words = [str(tmp_path / name), "--lora-rank=4", "--bf16", "--template", "null", "--max_steps", "-1"]
    expected = {"seed": 1, "lora_rank": "4", "bf16": True, "template": None, "max_steps": "-1"}
    assert read_arguments(words) == expected


@pytest.mark.parametrize(
    ("words", "error"),
    [
        (["chekc"], "Did you mean check?"),
        (["absent.yaml"], "Cannot read absent.yaml"),
        (["twice.yaml"], "seed is given twice"),
        (["--stage", "stf", "--model", "m", "--dataset", "d"], "Did you mean sft?"),
        (["--model", "m", "--dataset", "d", "--quantization_bit", "4", "run.yaml"], "--quantization_bit"),
        (["--model", "m", "--dataset", "d"], "--output_dir is required"),
        (["--model", "./absent/model", "--dataset", "d", "--output_dir", "o"], "is not a folder here"),
    ],
    ids=str,
)
def test_a_mistake_ends_with_status_2(words, error, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "twice.yaml").write_text("seed: 1\nseed: 2\n")
    assert main(words) == 2
    assert error in capsys.readouterr().err


@pytest.mark.parametrize("terminal", sweep([False, True], quick=[False]))
def test_a_run_prints_a_summary_progress_and_the_next_command_only(terminal, chat_model, chats, tmp_path):
    flags = [
        "--model_name_or_path",
        chat_model,
        "--dataset",
        chats,
        "--output_dir",
        "run",
        "--cache_dir",
        "cache",
    ]
    environment = os.environ | {"TTY_COMPATIBLE": str(int(terminal)), "COLUMNS": "120"}
    done = subprocess.run(
        [sys.executable, "-m", "llmtune", *flags],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    printed = re.sub(r"\x1b\[[\d;?]*\w", "", done.stdout)
    assert re.search(r"step 3/3 .*loss \d\.\d+ +[\d,]+ tokens/s +[\d:]+ left", printed)
    assert ("━" in printed) == terminal
    assert (
        re.search(r"micro-batch +packed", printed)
        and "llmtune --stage rm --model_name_or_path run" in printed
    )
    assert re.sub(r"(step .*━.*\n)+", r"\1", printed).count("\n") < 20  # a bar is redrawn as time passes


@pytest.mark.parametrize(
    ("stored", "flags", "expected"),
    [
        ({"quantization_bit": 4}, ["--load_in_8bit=false"], {"quantization_bit": 4}),
        ({"quantization_bit": 4}, ["--load_in_4bit=false"], {}),
        (
            {"chat_template_kwargs": {"effort": "high"}},
            ["--enable_thinking=false"],
            {"chat_template_kwargs": {"effort": "high", "enable_thinking": False}},
        ),
    ],
    ids=str,
)
def test_a_flag_for_a_part_of_a_setting_leaves_the_rest(stored, flags, expected, tmp_path):
    (file := tmp_path / "run.json").write_text(json.dumps(stored))
    assert translate(read_arguments([str(file), *flags]), (), Refusals()) == expected


def test_a_command_takes_its_own_spellings_over_a_file_and_a_launchers_rank(chat_model, chats, tmp_path):
    stored = {"model": str(chat_model), "dataset": str(chats), "max_samples": 3, "max_new_tokens": 1}
    (file := tmp_path / "run.json").write_text(json.dumps(stored))
    assert (
        main(["--local_rank=0", "predict", str(file), "--limit=2", f"--output_file={tmp_path / 'out'}"]) == 0
    )
    assert len((tmp_path / "out").read_text().splitlines()) == 2


def test_a_terminal_that_has_only_ascii_gets_escapes(chat_model, tmp_path, monkeypatch):
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "Olé"}))
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["check", "--model_name_or_path", str(chat_model), "--dataset", str(data)]) == 0
    terminal.flush()
    assert rb"Ol\xe9" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    "text", ["--- rules ---", "---", "--", "-x", "-1e-5", "--be brief", "--mode=strict is on", "-- a\nb"]
)
def test_a_value_may_start_with_dashes(text):
    assert read_arguments(["--system_prompt", text, "--bf16"]) == {"system_prompt": text, "bf16": True}


def test_a_text_that_looks_like_a_flag_needs_an_equals_sign():
    assert read_arguments(["--system_prompt=--brief"]) == {"system_prompt": "--brief"}
    with pytest.raises(UsageError, match="--system_prompt needs a value"):
        read_arguments(["--system_prompt", "--brief"])


def test_a_table_keeps_text_as_text_and_counts_wide_characters():
    lines = table(["[bold]", "海海"], [[":smile:", "1"], ["\x1b", "[/x]"], ["short"]]).splitlines()
    assert lines == ["[bold]   海海", ":smile:     1", "\\x1b     [/x]", "short"]
