"""ModelScope's real client, against a local stand-in for the endpoints that its source calls."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml
from modelscope_hub import HubConfig, config

from llmtune import UsageError
from reference import assert_same, load_plain
from tiny import CHATS, save_model, write_records


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        repository, _, action = url.path.removeprefix("/api/v1/").partition("/repo")
        folder = self.server.root / repository / query.get("Revision", "")
        self.server.tokens.append(str(self.headers))
        status, body = (
            404,
            json.dumps({"Code": 10010205001, "Message": "not found", "Success": False}).encode(),
        )
        if folder.is_dir() and action in ("/files", "/tree"):
            files = [
                {"Path": str(file.relative_to(folder)), "Type": "blob", "Size": file.stat().st_size}
                | {"Sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
                for file in folder.rglob("*.*")
            ]
            status, body = 200, json.dumps({"Code": 200, "Data": {"Files": files}}).encode()
        elif folder.is_dir() and "FilePath" in query:
            status, body = 200, (folder / query["FilePath"]).read_bytes()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        server.root, server.tokens = tmp_path / "hub", []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("MODELSCOPE_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MODELSCOPE_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("MODELSCOPE_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")  # or it would ask for its region
        config.set_default_config(HubConfig())
        yield server
        server.shutdown()


def data_set(hub, name):
    (folder := hub.root / "datasets" / name / "master").mkdir(parents=True)
    (folder / "dataset_infos.json").write_text('{"default": {"splits": {"train": {"name": "train"}}}}')
    return folder


def test_a_run_records_its_hub_and_revision_and_finds_its_base_again(hub, train, predict, tmp_path):
    model = save_model(hub.root / "models/maker/tiny/v2")
    (model / "configuration.json").write_text('{"framework": "pytorch", "task": "text-generation"}')
    write_records(data_set(hub, "maker/chats") / "train.jsonl", CHATS)
    named = {"model_name_or_path": "maker/tiny", "model_revision": "v2", "dataset": "maker/chats"}
    run = train(**named, hub="modelscope", hub_token="hf_secret").output_dir
    assert_same(load_plain(run), train(model_name_or_path=model).model)
    saved = yaml.safe_load((run / "llmtune.yaml").read_text())
    assert (saved["hub"], saved["model_revision"], saved["model_name_or_path"]) == (
        "modelscope",
        "v2",
        "maker/tiny",
    )
    assert "hf_secret" not in str(hub.tokens)

    expected = predict(run, CHATS[:1], max_new_tokens=3)
    shutil.rmtree(tmp_path / "cache")
    assert predict(run, CHATS[:1], max_new_tokens=3) == expected


def test_the_variable_and_dataset_info_choose_it_and_listed_splits_are_read(hub, dump, tmp_path, monkeypatch):
    folder = data_set(hub, "maker/older")
    (folder / "older.json").write_text(json.dumps({"zh": {"train": {"meta": "part1.jsonl", "file": ""}}}))
    write_records(folder / "part1.jsonl", CHATS[:2])
    write_records(tmp_path / "local.jsonl", CHATS[2:4])
    entries = {
        "only": {"ms_hub_url": "maker/older"},
        "both": {"ms_hub_url": "maker/older", "file_name": "local.jsonl"},
    }
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))

    def ids(name, **flags):
        return [line["input_ids"] for line in dump(name, **flags)]

    remote, local, registry = ids(CHATS[:2]), ids(CHATS[2:4]), {"dataset_dir": tmp_path}
    assert (ids("only", **registry), ids("both", **registry)) == (remote, local)
    monkeypatch.setenv("USE_MODELSCOPE_HUB", "1")
    assert ids("both", **registry) == ids("maker/older:zh") == remote
    assert ids("both", **registry, hub="huggingface") == local


def test_a_missing_model_is_named(hub, train):
    with pytest.raises(
        UsageError, match="maker/absent is not a file or folder here, and ModelScope does not give it"
    ):
        train(model_name_or_path="maker/absent", hub="modelscope")
