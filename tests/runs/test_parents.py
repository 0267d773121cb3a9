"""A run does not depend on the runs that it reads."""

import shutil
from pathlib import Path

import pytest

import llmtune
from llmtune import UsageError
from llmtune.core.config.yaml_files import read_settings
from mishaps import Crash
from reference import assert_same
from tiny import PAIRS, save_model

STEPS = {"max_steps": 3, "save_steps": 1}


def stop(train, **flags):
    with pytest.raises(ConnectionAbortedError):
        train([Crash(2)], **flags)


@pytest.mark.parametrize(
    ("parent_method", "child_method", "fate"),
    [("lora", "lora", "deleted"), ("full", "lora", "retrained"), ("full", "full", "deleted")],
)
def test_a_stopped_child_resumes_without_its_parent(
    parent_method, child_method, fate, train, tmp_path, caplog
):
    parent, child = train(finetuning_type=parent_method).output_dir, tmp_path / "child"
    flags = {"model_name_or_path": parent, "finetuning_type": child_method, **STEPS}
    unbroken = train(**flags)
    stop(train, output_dir=child, **flags)
    if fate == "deleted":
        shutil.rmtree(parent)
    else:
        train(finetuning_type=parent_method, output_dir=parent, overwrite_output_dir=True, seed=1)
        assert f"{child} began from" in caplog.text
    assert_same(train([Crash(1)], output_dir=child, **flags).model, unbroken.model)
    assert read_settings(child / "llmtune.yaml")["model_name_or_path"] == str(parent)
    assert not list(child.glob(".parents/**/model.safetensors"))


def test_ppo_resumes_without_its_reward_model(ppo, rm_run, tmp_path):
    flags = {"reward_model": shutil.copytree(rm_run, tmp_path / "rm"), **STEPS}
    unbroken = ppo(**flags)
    stop(ppo, output_dir=tmp_path / "child", **flags)
    shutil.rmtree(tmp_path / "rm")
    assert_same(ppo([Crash(1)], output_dir=tmp_path / "child", **flags).model, unbroken.model)


def test_a_run_and_its_checkpoint_are_both_kept(train, tmp_path):
    parent = train(**STEPS).output_dir
    flags = {"stage": "dpo", "dataset": PAIRS, "output_dir": tmp_path / "child", **STEPS}
    flags |= {"model_name_or_path": parent / "checkpoint-1", "ref_model": parent}
    stop(train, **flags)
    shutil.rmtree(parent)
    assert train([Crash(1)], **flags).steps == 3


def test_a_whole_model_that_cannot_be_linked_is_not_replaced(train, tmp_path, monkeypatch):
    def across_file_systems(*_):
        raise OSError("Invalid cross-device link")

    monkeypatch.setattr(Path, "hardlink_to", across_file_systems)
    parent, child = train(finetuning_type="full").output_dir, tmp_path / "child"
    flags = {"model_name_or_path": parent, "finetuning_type": "full", "output_dir": child, **STEPS}
    stop(train, **flags)
    with pytest.raises(UsageError, match=f"{child} could not resume without it"):
        train(output_dir=parent, overwrite_output_dir=True)
    train(**flags)
    train(output_dir=parent, overwrite_output_dir=True)


def test_the_base_of_a_chain_is_found_without_its_links(train, chats, tmp_path):
    def base_loss():
        result = llmtune.evaluate(child, dataset=chats, task="loss", compare="base", bf16=False)
        return result.compared[0].metrics["loss"]

    base = save_model(tmp_path / "first")
    parent = train(model_name_or_path=base, finetuning_type="full").output_dir
    child = train(model_name_or_path=parent).output_dir
    before = base_loss()
    other = train(
        finetuning_type="full", train_from_scratch=True, stage="pt", dataset=[{"text": "a b c" * 40}]
    )
    train(model_name_or_path=other.output_dir, output_dir=parent, overwrite_output_dir=True)
    assert base_loss() == before
    shutil.copy(other.output_dir / "model.safetensors", base)
    with pytest.raises(UsageError, match="has changed since or is gone"):
        base_loss()
