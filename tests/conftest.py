import functools
import gc
import itertools
import json
import os
import shutil
import subprocess
import time
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from transformers import AutoTokenizer

import interpreter  # noqa: F401
import llmtune
import llmtune.training.run
import trained_by_heart
from llmtune.apps.cli.main import main
from llmtune.core.servers import free_address
from llmtune.rewards.user_code.host import Host
from llmtune.runs.report import charts
from llmtune.runs.report.html_report import RunReport
from processes import TORCHRUN, as_flags, finish, start
from reference import blank_charts, curve
from tiny import CHATS, EOS, PAIRS, make_model, read_records, save_model, write_records
from tiny_vision import save_vision_model, without_video

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}

QUICK = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "learning_rate": 1e-2,
    "bf16": False,
    "use_cpu": True,
}


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="leave out the slow tests, and the reports that no test reads"
    )


def pytest_collection_modifyitems(config, items):
    if config.option.quick:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


def pytest_collection_finish():
    gc.freeze()  # every run collects garbage, and would spend half its time on the libraries' own objects


def pytest_unconfigure():
    gc.unfreeze()  # or Triton would report its objects as leaked


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    for program in (name for marker in item.iter_markers("servers") for name in marker.args):
        if not shutil.which(program):
            pytest.skip(f"needs {program}")
    for marker in item.iter_markers("hub"):
        if problem := _download_problem(marker.args[0]):
            pytest.skip(f"cannot download {marker.args[0]}: {problem}")


@functools.cache
def _download_problem(name):
    try:
        huggingface_hub.hf_hub_download(name, "config.json")
    except (OSError, huggingface_hub.errors.HfHubHTTPError) as error:
        return type(error).__name__
    return None


@pytest.fixture(autouse=True)
def _private_data_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "data-cache")
    monkeypatch.setattr("llmtune.models.families.conversion.HF_HOME", tmp_path / "model-cache")
    monkeypatch.setattr("llmtune.models.loading.provenance.HF_HOME", tmp_path / "model-cache")


@pytest.fixture(scope="session", autouse=True)
def _no_fsync():
    """It takes a tenth of a tiny run, and matters only when the power fails."""
    with patch("os.fsync", lambda _: None):
        yield


@pytest.fixture(autouse=True)
def _blank_report(request, monkeypatch):
    """Its charts take much of a tiny run. A failure to draw them is only a warning, so it fails no test."""
    if not request.node.get_closest_marker("report"):
        monkeypatch.setattr(charts, "as_svg", blank_charts)
        if request.config.option.quick:
            monkeypatch.setattr(RunReport, "_render", lambda *_: "")


@pytest.fixture
def no_worker(monkeypatch):
    """Runs FILE.py:NAME in this process, as a Python object would. A worker takes seconds to start."""
    monkeypatch.setattr(Host, "__init__", lambda host, _, start=Host.__init__: start(host, [len]))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("chat-model"))


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """It has no chat template, and does not stop on ChatML's end token."""
    return save_model(tmp_path_factory.mktemp("base-model"), template=None, eos=EOS)


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_records(tmp_path_factory.mktemp("data") / "chats.jsonl", CHATS)


@pytest.fixture(scope="session")
def sft_run(chat_model, chats, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    flags = {"dataset": chats, "output_dir": folder / "run", "cache_dir": folder, **QUICK}
    return llmtune.train(model=chat_model, **flags).output_dir


@pytest.fixture(scope="session")
def rm_run(sft_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rm")
    flags = {
        "dataset": PAIRS,
        "output_dir": folder / "run",
        "cache_dir": folder,
        **QUICK,
        "num_train_epochs": 3,
    }
    return llmtune.train(stage="rm", model=sft_run, **flags).output_dir


@pytest.fixture(scope="session")
def router(chat_model, tmp_path_factory):
    return trained_by_heart.train(chat_model, tmp_path_factory.mktemp("router"))


@pytest.fixture(scope="session")
def served_router(tmp_path_factory):
    """It has a published tokenizer, which llama.cpp's converter knows, and heads that vLLM can run."""
    folder, tokenizer = (
        tmp_path_factory.mktemp("served"),
        AutoTokenizer.from_pretrained(trained_by_heart.PUBLISHED),
    )
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    model = make_model(eos_id=tokenizer.eos_token_id, initializer_range=0.05, **sizes)
    for part in (model, tokenizer):
        part.save_pretrained(folder / "base")
    return trained_by_heart.train(folder / "base", folder, max_steps=50, learning_rate=3e-3)


@pytest.fixture
def ppo(train, sft_run, rm_run):
    """Two rollouts of four prompts, each feeding four steps."""
    sizes = {"max_new_tokens": 6, "per_device_train_batch_size": 2, "ppo_buffer_size": 2, "logging_steps": 1}
    models = {"model_name_or_path": sft_run, "reward_model": rm_run}
    flags = {"stage": "ppo", "learning_rate": 1e-3, **sizes, **models}
    return lambda callbacks=(), run=None, **changes: (
        run(**flags | changes) if run else train(callbacks, **flags | changes)
    )


@pytest.fixture
def settings(chat_model, chats, tmp_path):
    """A quick fp32 run on the CPU, in a new folder each time."""
    numbers = itertools.count()

    def make(**changes):
        places = {"model_name_or_path": chat_model, "dataset": chats}
        folder = tmp_path / f"run{next(numbers)}"
        return QUICK | places | {"output_dir": folder} | changes

    return make


@pytest.fixture
def train(settings):
    return lambda callbacks=(), **changes: llmtune.train(callbacks=callbacks, **settings(**changes))


@pytest.fixture
def export(tmp_path):
    """Exports a run or a model into a new folder."""
    folders = (tmp_path / f"export{number}" for number in itertools.count())
    return lambda run, **flags: llmtune.export(
        **{"model": getattr(run, "output_dir", run), "export_dir": next(folders)} | flags
    )


@pytest.fixture
def chain(train, ppo):
    """Runs pt, sft, rm and ppo, each from the one before. Only pt gets the `first` flags."""

    def run(first, **every):
        text = [{"text": str(row)} for row in CHATS[:2]]
        pt = train(**{"stage": "pt", "dataset": text, "cutoff_len": 48} | every | first)
        sft = train(model_name_or_path=pt.output_dir, **every)
        rm = train(stage="rm", model_name_or_path=sft.output_dir, dataset=PAIRS, **every)
        tuned = ppo(model_name_or_path=sft.output_dir, reward_model=rm.output_dir, max_steps=2, **every)
        assert tuned.history[0]["kl"] == 0 and tuned.history[0]["approx_kl"] < 1e-6
        assert all(curve(result.history, "grad_norm")[-1] > 0 for result in (pt, sft, rm, tuned))
        return pt, sft, rm, tuned

    return run


@pytest.fixture
def dump(settings, tmp_path):
    """The lines of `llmtune check --dump`. A list of rows is written to a file first."""

    def run(dataset, **changes):
        if isinstance(dataset, list):
            dataset = write_records(tmp_path / "rows.jsonl", dataset)
        path = tmp_path / "dump.jsonl"
        assert main(["check", *as_flags(settings(dataset=dataset, dump=path, **changes))]) == 0
        return read_records(path)

    return run


@pytest.fixture
def command(capsys):
    """Runs a command in fp32, and returns what it printed. With `error`, it must end with that."""

    def run(name, error=None, **flags):
        capsys.readouterr()
        status = main([name, *as_flags({"use_cpu": True, "bf16": False} | flags)])
        printed = capsys.readouterr()
        assert status == (2 if error else 0) and (error or "") in printed.err, printed.err
        return printed

    return run


@pytest.fixture
def predict(command, tmp_path):
    """The lines that `llmtune predict` writes for these rows."""

    def run(model, rows, **flags):
        files = {
            "dataset": write_records(tmp_path / "asked.jsonl", rows),
            "output_file": tmp_path / "out.jsonl",
        }
        command("predict", model=model, **files, **flags)
        return read_records(files["output_file"])

    return run


@pytest.fixture
def evaluate(command, tmp_path):
    """The results of `llmtune eval`, with their items. A list of rows is written to a file first."""

    def run(model, task, dataset=None, **flags):
        if isinstance(dataset, list):
            dataset = write_records(tmp_path / "asked.jsonl", dataset)
        command("eval", model=model, task=task, dataset=dataset, output_file=tmp_path / "out.json", **flags)
        return json.loads((tmp_path / "out.json").read_bytes())

    return run


@pytest.fixture
def launch(settings, tmp_path):
    """Runs the command on two processes, and returns its output directory."""

    def run(error=None, launcher=TORCHRUN, **changes):
        flags = settings(cache_dir=tmp_path / "launch-cache", **changes)
        done = finish(start(*launcher, "llmtune", *as_flags(flags)))
        assert bool(done.returncode) == bool(error), done.stdout + done.stderr
        assert (done.stderr.count(error) if error else done.stdout.count("Saved in")) == 1, done.stderr
        return flags["output_dir"]

    return run


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    """A script stands in for nvidia-smi. Another program has most of GPU 1."""
    lines = "".join(f"{index}, GPU-{index}, {60000 if index == 1 else index}, 81559\\n" for index in range(4))
    (script := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{lines}'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.fixture
def ollama_server(tmp_path, monkeypatch):
    """Starts an Ollama with a store of its own, and points the `ollama` command at it."""
    address, quiet = free_address(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    monkeypatch.setenv("OLLAMA_HOST", address.url)
    environment = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "ollama"), "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=os.environ | environment, **quiet) as server:
        try:
            while subprocess.run(["ollama", "list"], **quiet).returncode:
                assert server.poll() is None
                time.sleep(0.2)
            yield address
        finally:
            server.terminate()


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """Gives the folder of a family's tiny vision-language model."""
    with without_video():
        yield functools.cache(
            lambda family="idefics3": save_vision_model(tmp_path_factory.mktemp(family), family)
        )
