import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM

import llmtune
from llmtune.apps.cli.main import main
from processes import as_flags
from tiny import CHATS, DOCUMENTED, END, EOS, FAMILIES, PAIRS, RULES, chat, save_model, write_records


@pytest.fixture
def check(settings, capsys, tmp_path):
    def run(rows=CHATS, *words, **flags):
        capsys.readouterr()
        run_settings = settings(dataset=write_records(tmp_path / "rows.jsonl", rows), **flags)
        assert main(["check", *as_flags(run_settings), "--json", *words]) == 0
        assert not run_settings["output_dir"].exists()
        return json.loads(capsys.readouterr().out)

    return run


def test_the_counts_are_those_of_the_dump_and_no_weights_load(check, dump, tmp_path, monkeypatch):
    monkeypatch.delattr(AutoModelForCausalLM.__base__, "from_pretrained")
    rows = [*CHATS[:2], CHATS[0], chat("word " * 40, "Yes"), chat("Go on.", "word " * 40)]
    held_out = write_records(
        tmp_path / "held.jsonl", [CHATS[0], chat("Count to nine.", "No."), CHATS[4], CHATS[1]]
    )
    found = check(rows, cutoff_len=64, eval_dataset=held_out, max_eval_samples=3, num_train_epochs=3)
    lines = dump(rows, cutoff_len=64)
    (data,) = found["data"]
    assert (data["kept"], data["cut"], data["dropped"], len(data["notes"])) == (4, 1, 1, 2)
    assert found["trained_tokens"] == sum(label != -100 for line in lines for label in line["labels"])
    assert found["tokens"] == sum(len(line["input_ids"]) for line in lines)
    assert found["lengths"] == {"32": 2, "64": 2}
    assert (found["duplicates"], found["ended"], found["steps"]) == (1, 3, 3)
    assert found["overlap"] == {"evaluation": {"examples": 3, "in_training": 1, "prompt_in_training": 2}}


def test_the_json_keeps_its_released_keys(check):
    found = check([CHATS[0], chat("word " * 40, "Yes"), {"messages": 7}], cutoff_len=64, skip_bad_rows=True)
    (data,) = found["data"]
    assert data.keys() == {
        *("name", "rows", "kept", "cut", "dropped", "bad", "bad_rows", "notes"),
        *("examples", "tokens", "targets", "longest", "columns", "unused_columns"),
    }
    assert (data["rows"], len(data["bad_rows"])) == (3, 1)
    assert list(data["notes"].values()) == [{"rows": 1, "places": ["line 2"]}]
    assert {"tokens_per_row", "largest_row_tokens", "trained_tokens"} <= found.keys()


def test_sharing_is_counted_as_the_micro_batches_are_packed(check, dump):
    rows = [chat(question, "A", system=RULES) for question in "1234"]
    ids = [line["input_ids"] for line in dump(rows)]
    shared = next(position for position, tokens in enumerate(zip(*ids, strict=True)) if len(set(tokens)) > 1)
    assert check(rows)["share_saved_by_sharing"] == pytest.approx(3 * shared / sum(map(len, ids)))
    assert check(rows, packing=False)["share_saved_by_sharing"] == 0


@pytest.mark.parametrize(("family", "packs"), [("qwen3_5_text", True), ("jamba", False)])
def test_sharing_is_promised_only_to_a_model_that_packs(family, packs, check, tmp_path):
    rows = [chat(question, "A", system=RULES) for question in "12"]
    found = check(rows, model_name_or_path=save_model(tmp_path / family, family))
    assert (found["share_saved_by_sharing"] > 0) == packs


def test_pairs_say_how_often_the_longer_completion_wins(check):
    rows = [{"prompt": "Q", "chosen": chosen, "rejected": "12"} for chosen in ("1", "123", "1234")]
    found = check(rows, stage="rm")
    assert (found["longer_wins"], found["pairs"]) == (2, 3)


def test_the_end_token_is_followed_to_the_saved_model(check, base_model):
    end = check(model_name_or_path=base_model, template="chatml")["end_token"]
    assert end == {
        "token": END,
        "is_trained": True,
        "stops_the_saved_model": True,
        "is_new_to_the_model": True,
    }
    end = check([{"text": "Fog."}], model_name_or_path=base_model, stage="pt", add_eos_token=False)[
        "end_token"
    ]
    assert (end["token"], end["is_trained"]) == (EOS, False)


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"finetuning_type": "full"},
        {"finetuning_type": "freeze", "bf16": True},
        {"use_dora": True, "additional_target": "lm_head"},
        {"finetuning_type": "oft", "oft_block_size": 8},
        {"finetuning_type": "hypernet", "dataset": DOCUMENTED, "hypernet_chunk_len": 16},
    ],
    ids=str,
)
def test_the_estimate_has_the_runs_weights_and_budget(flags, settings, train):
    found, result = llmtune.check(**settings(**flags)).findings, train(**flags)
    assert found["memory"]["parts"]["activations"] > 0
    weights = list(result.model.parameters())
    assert found["memory"]["parts"]["weights"] == sum(weight.nbytes for weight in weights)
    assert found["memory"]["parts"]["gradients and optimizer"] == 3 * sum(
        weight.nbytes for weight in weights if weight.requires_grad
    )
    assert (
        f"micro_batch_tokens: {found['tokens_per_row']}\n" in (result.output_dir / "llmtune.yaml").read_text()
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_traced(family, check, tmp_path):
    found = check(model_name_or_path=save_model(tmp_path / family, family), gpus="H100", bf16=True)
    assert found["memory"]["parts"]["activations"] > 0 and found["step"]["flops"] > 0


@pytest.mark.parametrize("stage", ["sft", "rm", "ppo"])
def test_a_trial_runs_the_largest_micro_batch(stage, check, rm_run):
    passes = []
    flags = {
        "stage": stage,
        "activation_checkpointing": stage == "rm",
        "reward_model": rm_run if stage == "ppo" else None,
    }

    def note(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            passes.append(inputs[0].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        found = check(CHATS if stage == "sft" else PAIRS, "--trial", **flags)
    assert passes[-1] == found["largest_row_tokens"]
    assert (
        found["trial"]["peak_bytes"] > found["memory"]["parts"]["weights"] and found["trial"]["seconds"] > 0
    )


def test_what_would_stop_training_stops_the_check(settings, sft_run, chat_model, tmp_path, capsys):
    (shutil.copytree(chat_model, tmp_path / "empty") / "model.safetensors").unlink()
    for flags, message in (
        ({"lora_target": "q_porj"}, "Did you mean q_proj"),
        ({"lora_target": "q_proj", "additional_target": "q_proj"}, "name the same module"),
        ({"finetuning_type": "freeze", "freeze_trainable_layers": 9}, "from 1 to the model's 2"),
        ({"output_dir": sft_run}, "holds a run already"),
        ({"model_name_or_path": tmp_path / "empty"}, "has no weights"),
        ({"resume_from_checkpoint": tmp_path / "none"}, "cannot use"),
    ):
        assert main(["check", *as_flags(settings(**flags))]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize("on_terminal", [False, True])
def test_trained_text_is_marked_and_data_stays_text(on_terminal, settings, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(on_terminal)))
    rows = write_records(tmp_path / "rows.jsonl", [chat("[red]\x1b[2J", "Yes")])
    assert main(["check", *as_flags(settings(dataset=rows))]) == 0
    printed = capsys.readouterr().out
    assert (f"\x1b[1;32mYes{END}" if on_terminal else f"⟦Yes{END}⟧") in printed
    assert "[red]\\x1b[2J" in printed
