"""The example notebook runs in a real kernel."""

import json
import re
import shutil

import pytest

from tiny import ROOT
from trained_by_heart import PUBLISHED

nbclient, nbformat = map(pytest.importorskip, ("nbclient", "nbformat"))  # which a GPU machine may lack


def execute(notebook, folder):
    """Returns each code cell's outputs, under its source."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    nbclient.NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": folder / "examples"}}
    ).execute()
    return {cell.source: cell.outputs for cell in notebook.cells if cell.cell_type == "code"}


def outputs_of(outputs, words):
    return next(cell_outputs for source, cell_outputs in outputs.items() if words in source)


def printed(outputs):
    return "".join(output.text for output in outputs if output.get("name") == "stdout")


@pytest.mark.slow
def test_progress_is_one_bar_and_text_is_plain(chat_model, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    notebook = nbformat.reads(
        (ROOT / "examples/tickets.ipynb").read_text().replace(PUBLISHED, str(chat_model)), 4
    )
    notebook.cells = [
        cell for cell in notebook.cells if "needs-llama-cpp" not in cell.metadata.get("tags", ())
    ]
    outputs = execute(notebook, tmp_path)

    training = outputs_of(outputs, "llmtune.train")
    [bar] = [output.data["text/html"] for output in training if output.output_type == "display_data"]
    assert "<progress value='36' max='36'" in bar and re.search(r"36/36 .*loss \d", bar)
    assert (
        "Saved in" in printed(training)
        and "step 1" not in printed(training)
        and "\x1b" not in printed(training)
    )
    bars = [
        output for output in outputs_of(outputs, "llmtune.evaluate") if output.output_type == "display_data"
    ]
    assert ["<progress value='12' max='12'" in bar.data["text/html"] for bar in bars] == [True] * 2


@pytest.mark.servers("llama-quantize", "llama-server", "ollama")
@pytest.mark.hub(PUBLISHED)
def test_the_whole_job_runs_on_a_real_model(ollama_server, tmp_path):
    outputs = execute(nbformat.read(ROOT / "examples/tickets.ipynb", 4), tmp_path)
    streamed, served, in_ollama = (
        json.loads(printed(outputs_of(outputs, words)).strip().splitlines()[-1])
        for words in ("model.stream", "llmtune.serve", '"ollama", "run"')
    )
    assert streamed == served and streamed["category"] == in_ollama["category"] == "billing"
