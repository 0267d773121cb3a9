"""Uploads and downloads, against a stand-in for the Hub."""

import threading

import huggingface_hub
import pytest

from llmtune import UsageError
from reference import assert_same
from stand_in_hub import COMMIT, TOKEN, Hub
from tiny import PAIRS

PUSH = {"push_to_hub": True, "hub_token": TOKEN, "hub_model_id": "me/tuned"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        constants = {
            "ENDPOINT": server.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": server.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "downloads"),
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_OFFLINE": False,
        }
        for name, value in constants.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", server.url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps its first endpoint
        yield server
        server.shutdown()


def test_check_tells_a_policy_from_a_reward_model_without_its_weights(hub, chat_model, dump, tmp_path):
    hub.files["me/chat"] = {file.name: file.read_bytes() for file in chat_model.iterdir()}
    hub.private["me/chat"] = False
    assert dump(PAIRS, stage="dpo", model_name_or_path="me/chat")
    downloads = {file.name for file in (tmp_path / "downloads").glob("*/snapshots/*/*")}
    assert "config.json" in downloads and "model.safetensors" not in downloads


@pytest.mark.parametrize("flags", [{}, {"rope_scaling": "linear", "rope_factor": 2}], ids=str)
def test_a_run_is_uploaded_without_its_data_and_loads_by_name(flags, hub, train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/private.txt").touch()
    result = train(output_dir=tmp_path / "run", hub_private_repo=True, **PUSH, **flags)
    files = hub.files["me/tuned"]
    assert (
        hub.private["me/tuned"] and {"README.md", "llmtune.yaml", "adapter_model.safetensors"} <= files.keys()
    )
    assert not [name for name in files if name.startswith(("samples", "checkpoint", "private", "."))]
    assert not any(TOKEN.encode() in content for content in files.values())
    assert b"push_to_hub" not in files["llmtune.yaml"]
    result.output_dir.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match="If it is private, log in"):
        train(model_name_or_path="me/tuned")
    model = {"model_name_or_path": "me/tuned"}
    if not flags:  # so the base is not in the upload
        with pytest.raises(UsageError, match="is not here"):
            train(**model, hub_token=TOKEN)
        model = {"adapter_name_or_path": "me/tuned"}
    assert_same(train(**model, hub_token=TOKEN, learning_rate=0).model, result.model)


def test_an_upload_names_no_local_folder_and_keeps_its_text(hub, train, tmp_path):
    best = {"val_size": 2, "load_best_model_at_end": True}
    train(model_name_or_path=train().output_dir, system_prompt="/no_think/at/all", **best, **PUSH)
    files = hub.files["me/tuned"]
    assert [name for name, content in files.items() if str(tmp_path.parent).encode() in content] == []
    assert b"best_model_checkpoint" in files["trainer_state.json"]
    assert b"system_prompt: /no_think/at/all" in files["llmtune.yaml"]


def test_an_export_replaces_an_earlier_upload_and_then_works_offline(hub, train, export, monkeypatch):
    result = train(**PUSH)
    folder = export(result, **PUSH)
    assert hub.files["me/tuned"]["model.safetensors"] == (folder / "model.safetensors").read_bytes()
    assert not {"adapter_config.json", "llmtune.yaml"} & hub.files["me/tuned"].keys()
    child = train(model_name_or_path="me/tuned", model_revision="main", learning_rate=0)
    assert COMMIT in (child.output_dir / "adapter_config.json").read_text()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    hub.files.clear()
    assert_same(train(model_name_or_path=child.output_dir, learning_rate=0).model, result.model)
    with pytest.raises(UsageError, match="not in the cache, and HF_HUB_OFFLINE forbids"):
        train(model_name_or_path="me/other")


def test_a_wrong_token_shows_before_training(hub, train, tmp_path):
    with pytest.raises(UsageError, match="Cannot create me/tuned on the Hub"):
        train(output_dir=tmp_path / "run", **PUSH | {"hub_token": "not-the-token"})
    assert not list(tmp_path.glob("run/*.yaml"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model_name_or_path": "me/gated"}, "me/gated is gated. Accept its terms"),
        ({"model_name_or_path": "me/absent"}, "the Hub has no model of that name"),
        ({"model_name_or_path": "me/empty", "model_revision": "v9"}, "has no branch, tag or commit v9"),
    ],
    ids=str,
)
def test_a_model_that_cannot_be_had_gets_a_plain_message(flags, message, hub, train):
    hub.files["me/empty"], hub.private["me/empty"] = {}, False
    with pytest.raises(UsageError, match=message):
        train(**flags)


@pytest.mark.parametrize(("method", "part"), [("lora", ""), ("full", "checkpoint-1")])
def test_an_export_is_compared_with_the_revision_that_was_tuned(
    method, part, hub, train, export, command, chat_model, chats
):
    export(chat_model, **PUSH)
    run = train(model_name_or_path="me/tuned", finetuning_type=method, save_steps=1)
    folder = export(run.output_dir / part)
    flags = {"model": folder, "task": "loss", "dataset": chats, "compare": "base"}
    command("eval", **flags)
    record = folder / "llmtune_export.json"
    record.write_text(record.read_text().replace(COMMIT, "v9"))
    command("eval", "has no branch, tag or commit v9", **flags)
