"""The limit on the user's code holds whatever that code does."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from runpy import run_path

import psutil
import pytest

from llmtune import ToolCall, UsageError
from llmtune.core.config.stage_options import ToolOptions
from llmtune.errors import RewardError
from llmtune.rewards.user_code import calling
from llmtune.rewards.user_code.host import Host
from llmtune.rl.toolbox import Toolbox
from reference import curve

FILE = Path(__file__).with_name("unruly.py")
CODE = run_path(str(FILE))
LATE = "{'error': 'The call took longer than 0.5 seconds.'}"
INTERRUPTIBLE = {
    "block": LATE,
    "swallow": LATE,
    "swallow_cancellation": LATE,
    "cancel": "{'error': 'CancelledError'}",
    "leave": "{'error': 'gone'}",
}
NAMES = [*INTERRUPTIBLE, "count", "awaited", "dawdle", "interrupt", "backtrack", "ignore_signals", "crash"]


def toolbox_of(tools):
    return Toolbox(ToolOptions(tools=tools, tool_timeout=0.5), Host(tools))


def texts(toolbox, *names):
    return [result.text for [result] in toolbox.run([(None, [ToolCall(name, {})]) for name in names])]


def on_the_main_thread(function):
    return function()


def on_another_thread(function):
    with ThreadPoolExecutor() as pool:
        return pool.submit(function).result()


def in_a_notebook(function):
    async def cell():
        return function()

    return asyncio.run(cell())


@pytest.fixture(scope="module")
def from_file():
    return toolbox_of([f"{FILE}:{name}" for name in NAMES])


def test_a_tool_from_a_file_gives_an_error_and_the_others_keep_their_state(from_file):
    [before] = texts(from_file, "count")
    for name, error in (INTERRUPTIBLE | {"interrupt": "{'error': 'KeyboardInterrupt'}"}).items():
        assert texts(from_file, name, "awaited") == [error, "fine"]
    assert texts(from_file, "count") == [str(int(before) + 1)]


def test_async_tools_that_block_each_have_their_own_time(from_file):
    assert texts(from_file, *["dawdle"] * 5) == ["fine"] * 5


@pytest.mark.parametrize("name", ["backtrack", "crash"])
@pytest.mark.slow
def test_a_tool_that_takes_its_process_down_gives_an_error_and_the_rest_go_on(name, from_file):
    assert texts(from_file, name) == [LATE] and texts(from_file, "awaited") == ["fine"]


@pytest.mark.parametrize("where", [on_the_main_thread, on_another_thread, in_a_notebook])
def test_a_tool_given_as_an_object_gives_an_error(where):
    toolbox = toolbox_of([CODE[name] for name in NAMES])
    for name, error in INTERRUPTIBLE.items():
        assert where(lambda name=name: texts(toolbox, name, "awaited")) == [error, "fine"]


@pytest.mark.parametrize(
    ("name", "where", "error"),
    [
        ("backtrack", on_the_main_thread, r"took longer than --reward_timeout 0\.2"),
        ("swallow", on_the_main_thread, r"took longer .*unruly\.py, line"),
        ("block", on_the_main_thread, r"took longer .*unruly\.py, line"),
        ("swallow", on_another_thread, "took longer"),
        ("block", in_a_notebook, "took longer"),
        ("cancel", on_the_main_thread, "failed: CancelledError"),
    ],
)
def test_a_reward_given_as_an_object_fails_with_its_cause(name, where, error):
    with pytest.raises(RewardError, match=error):
        where(lambda: calling.run(CODE[name], 0.2, "The reward"))
    assert where(lambda: calling.run(CODE["awaited"], 5, "The reward")) == "fine"


@pytest.mark.slow
def test_a_reward_that_no_signal_reaches_saves_and_resumes_to_the_unbroken_run(train, tmp_path, monkeypatch):
    flags = {"stage": "grpo", "max_new_tokens": 2, "num_generations": 2, "reward_function": f"{FILE}:noise"}
    before = set(psutil.Process().children())
    unbroken = train(**flags).history
    assert set(psutil.Process().children()) <= before  # the worker may hold a GPU
    monkeypatch.setenv("STUCK_AT", "1")
    with pytest.raises(UsageError, match=r"(?s)noise failed: it ran past its time limit.*Step 1 is saved"):
        train(output_dir=tmp_path / "run", reward_timeout=0.5, **flags)
    monkeypatch.delenv("STUCK_AT")
    resumed = train(output_dir=tmp_path / "run", **flags).history
    assert curve(resumed, "reward") == curve(unbroken, "reward") and curve(unbroken, "calls") == [1, 2]


def test_the_worker_flushes_its_files_and_ends_quietly_with_its_subprocesses(tmp_path, capfd):
    (tmp_path / "tools.py").write_text(
        "import subprocess\n"
        "log = open(__file__ + '.log', 'w')\n"
        "def start():\n"
        "    'Starts.'\n"
        "    log.write('started')\n"
        "    return subprocess.Popen(['sleep', '600']).pid\n"
    )
    toolbox = toolbox_of([f"{tmp_path}/tools.py:start"])
    sleeper = psutil.Process(int(texts(toolbox, "start")[0]))
    del toolbox
    psutil.wait_procs([sleeper], timeout=2)
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE
    assert (tmp_path / "tools.py.log").read_text() == "started" and not capfd.readouterr().err
