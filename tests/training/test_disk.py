"""Checkpoints neither fill the disk, nor are read again to be hashed."""

import shutil
from types import SimpleNamespace

import pytest

from llmtune import UsageError
from llmtune.core import digests
from llmtune.runs.store.checkpoints import read_checkpoint
from mishaps import AtStep

FULL = {"finetuning_type": "full", "max_steps": 8}


def steps_kept(run):
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def small_disk(train, tmp_path, monkeypatch):
    """Returns a function that shrinks the disk of tmp_path/run to some number of checkpoints."""
    size = bytes_in(train(**FULL).output_dir / "checkpoint-8")

    def shrink(checkpoints):
        usage = lambda _: SimpleNamespace(free=checkpoints * size - bytes_in(tmp_path / "run"))  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", usage)

    return shrink


@pytest.fixture
def files_read(monkeypatch):
    names, real = [], digests._of_file
    monkeypatch.setattr(digests, "_of_file", lambda path: names.append(path) or real(path))
    return names


def test_by_default_the_newest_two_are_kept(train):
    class SaveAlways(AtStep):
        def on_step_end(self, args, state, control, **_):
            control.should_save = True

    assert steps_kept(train([SaveAlways(None, None)], max_steps=5).output_dir) == [4, 5]


@pytest.mark.parametrize(("room", "count"), [(1000, 8), (7, 3), (2.5, 1)])
def test_checkpoints_that_were_asked_for_take_at_most_half_of_the_disk(
    room, count, small_disk, train, tmp_path
):
    small_disk(room)
    run = train(**FULL, save_steps=1, output_dir=tmp_path / "run").output_dir
    assert steps_kept(run) == list(range(9 - count, 9))


def test_a_disk_without_room_for_two_is_refused_before_the_first_step(small_disk, train, tmp_path):
    small_disk(1.5)
    with pytest.raises(UsageError, match="needs room for 2 checkpoints"):
        train([AtStep(1, pytest.fail)], **FULL, output_dir=tmp_path / "run")
    assert train(**FULL, output_dir=tmp_path / "run", save_strategy="no").steps == 8


def test_the_large_files_are_hashed_as_they_are_written(train, files_read):
    checkpoint, large = (
        read_checkpoint(train(**FULL).output_dir / "checkpoint-8"),
        {"optimizer.pt", "model.safetensors"},
    )
    assert files_read and not large & {path.name for path in files_read}
    assert large <= checkpoint.digests.keys() and checkpoint.damage() is None


def test_readers_divide_a_checkpoint_and_one_of_them_finds_its_damage(train, files_read):
    checkpoint = read_checkpoint(train(max_steps=1).output_dir / "checkpoint-1")
    content = (file := checkpoint.path / "optimizer.pt").read_bytes()
    file.write_bytes(content[::-1])
    files_read.clear()
    found = [checkpoint.damage(reader, 3) for reader in range(3)]
    assert list(filter(None, found)) == ["its optimizer.pt is damaged"]
    assert sorted(path.name for path in files_read) == sorted(checkpoint.sizes)


def test_a_local_base_is_hashed_once_and_again_after_a_change(
    train, chat_model, files_read, tmp_path, monkeypatch
):
    monkeypatch.setattr(digests, "_SECONDS_TO_SETTLE", 0)
    weights = shutil.copytree(chat_model, tmp_path / "base") / "model.safetensors"
    flags = {"model_name_or_path": weights.parent, "max_steps": 1, "cache_dir": tmp_path / "cache"}
    run = train(**flags).output_dir
    train(**flags | {"model_name_or_path": run})
    assert files_read.count(weights) == 1
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UsageError, match="is not the file that"):
        train(**flags | {"model_name_or_path": run})
