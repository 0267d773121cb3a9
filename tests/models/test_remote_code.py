import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

from llmtune import UsageError
from reference import assert_same, curve, load_plain
from tiny import read_records

CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, TokenizersBackend

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def generate(self, text, tokenizer):
        raise NotImplementedError

class OwnTokenizer(TokenizersBackend):
    def _pad(self, inputs, max_length=None, padding_strategy=None, pad_to_multiple_of=None):
        raise NotImplementedError
"""


@pytest.fixture
def remote_model(chat_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(chat_model, tmp_path / "own")
    (folder / "own_code.py").write_text(CODE)
    model = {"AutoConfig": "own_code.OwnConfig", "AutoModelForCausalLM": "own_code.OwnModel"}
    changes = {
        "config.json": {"model_type": "own", "auto_map": model},
        "tokenizer_config.json": {
            "tokenizer_class": "OwnTokenizer",
            "auto_map": {"AutoTokenizer": [None, "own_code.OwnTokenizer"]},
        },
    }
    for name, change in changes.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | change))
    return folder


def test_remote_code_needs_trust_and_is_worked_round_and_exported(
    remote_model, train, ppo, export, chat_model, tmp_path
):
    with pytest.raises(UsageError, match="add --trust_remote_code"):
        train(model_name_or_path=remote_model)
    assert not list(tmp_path.glob("modules/**/own_code.py"))

    result, native = (
        ppo(model_name_or_path=remote_model, trust_remote_code=True),
        ppo(model_name_or_path=chat_model),
    )
    assert curve(result.history, "reward") == pytest.approx(curve(native.history, "reward"))
    assert read_records(result.output_dir / "rollouts.jsonl")
    assert result.tokenizer.pad({"input_ids": [[5], [6, 7]]})["attention_mask"] == [[1, 0], [1, 1]]

    exported = export(result, trust_remote_code=True)
    shutil.rmtree(remote_model)
    assert (exported / "own_code.py").read_text() == CODE
    assert_same(
        AutoModelForCausalLM.from_pretrained(exported, trust_remote_code=True), load_plain(native.output_dir)
    )
