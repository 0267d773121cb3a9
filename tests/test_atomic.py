"""Only a failure to write is blamed on the disk."""

import resource
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from llmtune import UsageError
from llmtune.core import atomic
from llmtune.runs.store import checkpoints
from mishaps import AtStep
from tiny import make_tokenizer

WRITERS = {
    "python": lambda path: path.write_bytes(bytes(10_000)),
    "torch": lambda path: torch.save(torch.zeros(10_000), path),
    "safetensors": lambda path: save_file({"weight": torch.zeros(10_000)}, path),
    "tokenizers": lambda path: make_tokenizer().backend_tokenizer.save(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_failure_to_write_names_the_disk_and_gives_back_the_space(writer, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(UsageError, match=r"Cannot write to .* GB free"), atomic.saving(tmp_path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1_000, limits[1]))
        try:
            WRITERS[writer](atomic.staging(tmp_path, "file"))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("writer", ["python", "safetensors", "tokenizers"])
def test_a_failure_of_another_cause_does_not_blame_the_disk(writer, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Not a directory") as caught, atomic.saving(tmp_path):
        WRITERS[writer](tmp_path / "file/inside")
    assert "free" not in str(caught.value) and "room" not in str(caught.value)


def test_a_writer_that_refuses_its_input_keeps_its_own_error(tmp_path):
    weight = torch.zeros(4)
    with pytest.raises(RuntimeError, match="share memory"), atomic.saving(tmp_path):
        save_file({"one": weight, "other": weight}, atomic.staging(tmp_path, "file"))


def test_any_other_error_in_a_save_shows_itself_and_spares_the_checkpoints(train, tmp_path, monkeypatch):
    def fail(*_):
        raise RuntimeError("invalid python storage")

    flags = {"output_dir": tmp_path / "run", "num_train_epochs": 2, "save_steps": 1, "save_total_limit": 1}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=r"^invalid python storage$"):
        train([AtStep(3, lambda: patch.setattr(torch, "save", fail))], **flags)
    assert [checkpoint.step for checkpoint in checkpoints.complete_checkpoints(tmp_path / "run")] == [2]
    assert train(**flags).steps == 4


def test_a_folder_stays_if_its_replacement_cannot_move_in(tmp_path, monkeypatch):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    real = Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, to: 1 / 0 if path.name == "new" else real(path, to))
    with pytest.raises(ZeroDivisionError):
        atomic.publish(tmp_path / "new", tmp_path / "old")
    assert (tmp_path / "old" / "file").read_text() == "old" and len(list(tmp_path.iterdir())) == 2
