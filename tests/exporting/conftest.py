import hashlib
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from llmtune.commands.export.gguf.llama_cpp import CONVERTER

_GPT2 = "3ce83efda5659b07b1ad37ca97ca5797ea4285d9b9ab0dc679e4a720c9da7454"


def _knowing_any_tokenizer(text=b"", sha256=hashlib.sha256, **options):
    """The converter knows a tokenizer by the hash of a list of ids."""
    return SimpleNamespace(hexdigest=lambda: _GPT2) if text.startswith(b"[") else sha256(text, **options)


@pytest.fixture
def any_tokenizer(forked_converter):
    """Has the converter take a tiny tokenizer for GPT-2's."""
    forked_converter["sha256"] = _knowing_any_tokenizer


def _run_script(arguments, output, in_hashlib):
    vars(hashlib).update(in_hashlib)
    torch.set_num_threads(1)  # a fork has lost the others
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdout = sys.stderr = os.fdopen(output, "w")
    sys.argv = arguments
    sys.path.insert(0, str(Path(arguments[0]).parent))
    runpy.run_path(arguments[0], run_name="__main__")


@pytest.fixture
def forked_converter(monkeypatch):
    """Runs llama.cpp's converter in a fork, since a new Python spends most of its time on importing torch."""
    real, in_hashlib = subprocess.run, {}

    def run(command, **options):
        if not str(command[min(1, len(command) - 1)]).endswith(CONVERTER):
            return real(command, **options)
        with tempfile.TemporaryFile() as output:
            fork = multiprocessing.get_context("fork").Process(
                target=_run_script, args=(command[1:], output.fileno(), in_hashlib)
            )
            fork.start()
            fork.join()
            output.seek(0)
            return subprocess.CompletedProcess(command, fork.exitcode, output.read())

    monkeypatch.setattr(subprocess, "run", run)
    monkeypatch.setenv("LLAMA_ARG_THREADS", "1")  # tiny models only wait for a second thread
    return in_hashlib


@pytest.fixture
def ollama(ollama_server):
    """Creates a model from an export, and returns a function that sends it a chat."""

    def ask(messages, **further):
        response = ollama_server.request(
            "/api/chat", {"model": "own", "messages": messages, "stream": False, **further}
        )
        assert response.status_code == 200, response.text
        return response.json()

    def create(folder):
        done = subprocess.run(["ollama", "create", "own", "-f", folder / "Modelfile"], capture_output=True)
        assert done.returncode == 0, done.stderr
        return ask

    return create
