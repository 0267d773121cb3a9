import shutil

import pytest

import llmtune
from llmtune.apps.ui.deletion import Deletion
from llmtune.apps.ui.workspace import Workspace
from mishaps import Crash
from web import waiting_job


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    return {folder / name for name in names}


def files_in(folder):
    return {path for path in folder.rglob("*") if path.is_file()}


def test_a_deletion_names_and_leaves_the_files_that_are_not_the_runs(train, chats, tmp_path):
    parent = train(finetuning_type="full", max_steps=1).output_dir
    mine = put(folder := tmp_path / "data", "chats.jsonl", "checkpoint-1-keep/a.txt", "runs/old/a.txt")
    flags = {"plot_loss": True, "report_to": "tensorboard", "max_steps": 1, "save_steps": 1}
    train(model_name_or_path=parent, output_dir=folder, **flags)
    llmtune.evaluate(model=folder, dataset=chats, task="loss")
    assert (folder / "base/config.json").exists() and (folder / "checkpoint-1/optimizer.pt").exists()
    mine |= put(
        folder, "checkpoint-1/a.txt", "checkpoint-7/optimizer.pt", "llmtune_eval/a.json", "base/a.txt"
    )
    mine |= put(folder, "config.json", "model.safetensors")

    deletion = Deletion(Workspace(tmp_path), "data")
    assert {file for path in deletion.spared for file in files_in(path) or [path]} == mine
    deletion.carry_out()
    assert files_in(folder) == mine


@pytest.mark.parametrize(
    ("method", "others"),
    [("lora", ["config.json", "model.safetensors"]), ("full", ["adapter_config.json"])],
)
def test_a_run_without_a_list_of_its_files_owns_only_what_its_settings_save(method, others, train, tmp_path):
    run = train(finetuning_type=method, max_steps=1, output_dir=tmp_path / "folder/run").output_dir
    (run / "llmtune_digests.json").unlink()
    mine = put(run, *others, "training_loss.png", "base/config.json", "base/model.safetensors", "base/a.py")
    Deletion(Workspace(run.parent), "run").carry_out()
    assert files_in(run) == mine


def test_an_unfinished_run_leaves_a_readme_and_a_run_named_base(train, sft_run, tmp_path):
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], output_dir=(folder := tmp_path / "runs"), max_steps=3, save_steps=1)
    mine = put(folder, "README.md", "adapter_model.safetensors")
    mine |= files_in(shutil.copytree(sft_run, folder / "base"))
    (folder / ".llmtune.lock").touch()  # as after a kill
    Deletion(Workspace(tmp_path), "runs").carry_out()
    assert files_in(folder) == mine


def test_a_deletion_names_every_reader_and_waits_for_those_that_have_yet_to_load(train, tmp_path):
    workspace, flags = Workspace(root := tmp_path / "folder"), {"max_steps": 1, "save_steps": 1}
    parent = train(output_dir=root / "parent", **flags).output_dir
    train(model_name_or_path=parent / "checkpoint-1", output_dir=root / "unlisted", **flags)
    (parent / ".children").unlink()  # as in a run of an earlier release
    train(model_name_or_path=parent, output_dir=tmp_path / "outside", **flags)
    shutil.copytree(parent, root / "unrelated")

    asked_before = Deletion(workspace, "parent")
    with waiting_job(root, "queued", "train", {"stage": "ppo", "reward_model": "other,parent"}):
        workspace.forget()
        with pytest.raises(llmtune.UsageError, match="queued needs parent"):
            asked_before.carry_out()
    with (
        waiting_job(root, "unrelated", "eval", {"compare": ["parent", "base"]}),
        pytest.raises(llmtune.UsageError, match="being evaluated"),
    ):
        Deletion(workspace, "parent")

    results = (root / "unlisted/train_results.json").rename(tmp_path / "results")
    shutil.rmtree(root / "unlisted/.parents")  # that release kept no links either
    with pytest.raises(llmtune.UsageError, match="unlisted could not resume"):
        Deletion(workspace, "parent")
    results.rename(root / "unlisted/train_results.json")

    deletion = Deletion(workspace, "parent")
    assert f"depend on it: queued, unlisted, {tmp_path / 'outside'}." in deletion.consequences()
    deletion.carry_out()
    assert not parent.exists()
