import json
import re
import shutil
import signal

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, GenerationConfig

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.models.shards import Shards
from reference import assert_same, load_plain, plain_scores, saved_weights
from sweeps import sweep
from tiny import END, EOS, FAMILIES, PAIRS, save_model

CHATS = [[*pair["prompt"], {"role": "assistant", "content": pair["chosen"]}] for pair in PAIRS]


def test_the_command_makes_a_standalone_model(train, base_model, chats, tmp_path, capsys):
    base = shutil.copytree(base_model, tmp_path / "original")
    first = train(model_name_or_path=base, template="chatml")
    second, folder = train(model_name_or_path=first.output_dir, hub_token="a-secret-word"), tmp_path / "out"
    assert main(["export", f"--model_name_or_path={second.output_dir}", f"--export_dir={folder}"]) == 0
    assert re.search(r"difference +\d.* on average", capsys.readouterr().out)
    for gone in (base, first.output_dir, second.output_dir):
        shutil.rmtree(gone)
    assert_same(load_plain(folder), second.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert tokenizer.chat_template == second.tokenizer.chat_template
    assert tokenizer.convert_ids_to_tokens(GenerationConfig.from_pretrained(folder).eos_token_id) == [
        END,
        EOS,
    ]
    card = (folder / "README.md").read_text()
    assert all(
        text in card for text in (f"base: {base.name}", chats.name, "learning_rate: 0.01", "train_loss: ")
    )
    assert "a-secret-word" not in card and str(tmp_path.parent) not in card


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["llama", "gpt2", "lfm2"]))
def test_every_family_exports(family, train, export, tmp_path):
    result = train(model_name_or_path=save_model(tmp_path / family, family))
    assert_same(load_plain(export(result)), result.model)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_type_and_the_shard_size_can_be_chosen(dtype, export, sft_run):
    folder = export(sft_run, export_dtype=dtype, export_size=3e-5)
    assert len(list(folder.glob("*.safetensors"))) > 2
    assert {weight.dtype for weight in saved_weights(folder).values()} == {getattr(torch, dtype)}
    assert load_plain(folder).dtype == getattr(torch, dtype)
    assert_same(load_plain(folder).float(), load_plain(sft_run), atol=0.1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("fault", ["the tuning is lost", "one token is wrong", "the disk is full"])
def test_a_wrong_export_fails_and_leaves_the_last_one(
    fault, dtype, export, sft_run, chat_model, tmp_path, monkeypatch
):
    folder = export(sft_run, export_dir=tmp_path / "exports/model")
    before, write, untuned = saved_weights(folder), Shards.write, saved_weights(chat_model)

    def write_wrongly(shards, name, tensor):
        if fault == "the tuning is lost":
            tensor = untuned[f"model.{name}"].to(tensor)
        elif fault == "one token is wrong" and name == "lm_head.weight":
            tensor = tensor.index_fill(0, torch.tensor(200), 0)
        write(shards, name, tensor)
        if fault == "the disk is full":
            raise OSError("No space left on device")

    monkeypatch.setattr(Shards, "write", write_wrongly)
    with pytest.raises(UsageError, match=r"The export is not kept|No space left"):
        export(sft_run, export_dir=folder, overwrite_export_dir=True, export_dtype=dtype)
    assert list(folder.parent.iterdir()) == [folder]
    torch.testing.assert_close(saved_weights(folder), before)


def test_only_an_export_is_replaced_and_only_on_request(export, sft_run, chat_model):
    folder = export(sft_run, export_size=3e-5)
    with pytest.raises(UsageError, match="add --overwrite_export_dir"):
        export(chat_model, export_dir=folder)
    with pytest.raises(UsageError, match="would replace the model that is exported"):
        export(folder, export_dir=folder, overwrite_export_dir=True)
    export(chat_model, export_dir=folder, overwrite_export_dir=True)
    assert saved_weights(folder).keys() == saved_weights(chat_model).keys()
    (folder / "notes.txt").touch()
    for target in (folder, sft_run):
        with pytest.raises(UsageError, match="which is no export's"):
            export(chat_model, export_dir=target, overwrite_export_dir=True)


@pytest.mark.parametrize(
    ("family", "flags"), [("llama", {}), ("gpt2", {}), ("qwen3", {"finetuning_type": "full"})], ids=str
)
def test_a_reward_model_becomes_a_classifier(family, flags, train, export, tmp_path):
    run = train(stage="rm", model_name_or_path=save_model(tmp_path / family, family), dataset=PAIRS, **flags)
    folder = export(run)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForSequenceClassification.from_pretrained(folder),
    )
    assert model.config.pad_token_id == tokenizer.pad_token_id != tokenizer.eos_token_id
    batch = tokenizer.apply_chat_template(CHATS, padding=True, return_tensors="pt")
    torch.testing.assert_close(
        model(**batch).logits[:, 0], plain_scores(run.output_dir, CHATS), atol=1e-4, rtol=0
    )


def test_an_exported_reward_model_gives_ppo_the_runs_rewards(ppo, export, rm_run):
    first, second = (ppo(reward_model=model, max_steps=1).history[0] for model in (rm_run, export(rm_run)))
    for name in ("reward", "value_loss"):  # the second shows how the scores were normalised
        assert second[name] == pytest.approx(first[name], abs=1e-4)


@pytest.mark.parametrize("name", ["sft_run", "rm_run"])
def test_the_cards_code_runs(name, export, request):
    folder, found = export(request.getfixturevalue(name)), {}
    code = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace("path/to/this/folder", str(folder)), found)
    assert (
        type(found["model"]).__name__ == json.loads((folder / "config.json").read_text())["architectures"][0]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"export_dri": "x"}, "Did you mean --export_dir"),
        ({"export_dir": None}, "--export_dir is required"),
        ({"learning_rate": 1}, "There is no option --learning_rate"),
        ({"merge_into": "original"}, "--merge_into has no effect"),
        ({"hub_model_id": "a/b"}, "no effect without --push_to_hub"),
        ({"export_device": "cuda:99"}, "is not a device here"),
    ],
    ids=str,
)
def test_a_mistake_is_named(flags, message, export, sft_run):
    with pytest.raises(UsageError, match=message):
        export(sft_run, **flags)


def test_a_few_layers_trained_in_mixed_precision_keep_their_update(train, export, chat_model):
    result = train(finetuning_type="freeze", bf16=True, learning_rate=2e-5)
    assert_same(result.model, load_plain(chat_model), atol=0.1)
    trained = result.model.model.layers[1].mlp.up_proj.weight
    for folder in (result.output_dir, export(result)):
        assert load_plain(folder).model.layers[1].mlp.up_proj.weight.equal(trained)


def test_an_update_that_rounding_drowns_is_pointed_out(train, export, chat_model, monkeypatch, caplog):
    run = train(model_name_or_path=export(chat_model, export_dtype="bfloat16"), learning_rate=5e-5)
    assert_same(load_plain(export(run)), load_plain(run.output_dir, dtype=torch.float32))
    assert "would keep it whole" not in caplog.text
    export(run, export_dtype="bfloat16")
    assert "--export_dtype float32 would keep it whole" in caplog.text
    monkeypatch.setattr("llmtune.models.loading.adapters._add_update", lambda layer: None)
    with pytest.raises(UsageError, match="nothing of the tuning is in it"):
        export(run, export_dtype="bfloat16")


def test_a_run_on_an_export_outlives_it(train, export, sft_run, chat_model):
    folder = export(sft_run)
    result = train(model_name_or_path=folder)
    export(chat_model, export_dir=folder, overwrite_export_dir=True)
    assert_same(load_plain(result.output_dir), result.model)


def test_an_interrupted_export_leaves_the_last_one(export, sft_run, chat_model, monkeypatch):
    folder = export(sft_run)
    monkeypatch.setattr("os.fsync", lambda _: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        export(chat_model, export_dir=folder, overwrite_export_dir=True)
    assert_same(load_plain(folder), load_plain(sft_run))


def test_the_working_folder_is_not_replaced(export, sft_run, tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    with pytest.raises(UsageError, match="Name a folder inside it"):
        export(sft_run, export_dir=".")
