"""`llmtune check --gpus`, on models of real size that have a config and a tokenizer, but no weights."""

import json
import re
import shlex

import pytest
from transformers import AutoConfig

import llmtune
from llmtune.apps.cli.main import main
from llmtune.core.gpus import Gpus
from processes import as_flags
from tiny import chat, make_tokenizer, write_records

LLAMA_8B = {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
PARAMETERS, IN_LAYERS, LORA_PARAMETERS = 8_030_261_248, 6_979_321_856, 20_971_520  # as Meta and peft count
ROWS = [chat(f"{number}?", "~" * 1000) for number in range(8)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    AutoConfig.for_model("llama", **LLAMA_8B, max_position_embeddings=131072).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    dataset = write_records(folder / "rows.jsonl", ROWS)
    return {"model_name_or_path": folder, "dataset": dataset, "per_device_train_batch_size": 2}


@pytest.mark.parametrize(
    ("text", "count", "name", "gigabytes"),
    [
        ("8xH100", 8, "H100", 85),
        ("2 X nvidia geforce rtx 4090", 2, "4090", 25),
        ("A100-SXM4-80GB", 1, "A100", 85),
        ("4xa100 40gb", 4, "A100-40GB", 42),
        ("V100-16GB", 1, "V100-16GB", 16),
        ("2x48GB", 2, "48GB", 48),
        ("8x27.6GiB", 8, "27.6GiB", 30),
    ],
)
def test_gpus_are_read_as_people_write_them(text, count, name, gigabytes):
    gpus = Gpus.parse(text)
    assert (gpus.count, gpus.gpu.name, round(gpus.gpu.capacity / 1e9)) == (count, name, gigabytes)


@pytest.mark.parametrize(
    ("text", "message"),
    [("8xA600", "Did you mean A6000"), ("8", "2x48GB"), ("0xH100", "from 1 to"), ("2x0GB", "does not know")],
)
def test_other_words_are_refused(text, message):
    with pytest.raises(llmtune.UsageError, match=message):
        Gpus.parse(text)


def test_the_parts_are_those_counted_by_hand(job):
    result = llmtune.check(**job, gpus="4xH100", num_train_epochs=5)
    found, parts = result.findings, result.findings["memory"]["parts"]
    assert result.fits and result.steps == 5 and result.memory_bytes == sum(parts.values())
    assert parts["weights"] == 2 * PARAMETERS + 4 * LORA_PARAMETERS
    assert parts["gradients and optimizer"] == 12 * LORA_PARAMETERS
    assert found["disk"]["export_bytes"] == 2 * PARAMETERS
    assert found["step"]["traffic_bytes"] == 2 * 3 / 4 * 4 * LORA_PARAMETERS
    # A frozen weight takes 4 operations a token. lm_head and attention add about a tenth.
    assert 1.05 < found["step"]["flops"] / (4 * IN_LAYERS * found["largest_row_tokens"]) < 1.2
    assert found["step"]["host_waits"] == 0


def test_fsdp_divides_the_weights_and_the_reference(job):
    pairs = [{"prompt": "Well?", "chosen": "Yes.", "rejected": "No."}] * 8
    flags = job | {"stage": "dpo", "dataset": pairs, "finetuning_type": "full", "fsdp": True}
    parts = llmtune.check(**flags, gpus="8xH100").findings["memory"]["parts"]
    assert parts["auxiliary models"] == 2 * PARAMETERS / 8
    gathered = 2 * (PARAMETERS - IN_LAYERS * 29 / 32)
    assert parts["weights"] == pytest.approx(4 * PARAMETERS / 8 + gathered, rel=0.001)


def test_checkpointed_layers_keep_no_copy_of_their_trained_weights(job):
    found = llmtune.check(**job, finetuning_type="full", activation_checkpointing=True, gpus="B200").findings
    assert found["memory"]["parts"]["activations"] < IN_LAYERS  # a copy would take two bytes for each


def test_fsdp_keeps_8_bit_weights_whole(job):
    parts = llmtune.check(**job, quantization_bit=8, fsdp=True, gpus="8xH100").findings["memory"]["parts"]
    assert parts["weights"] > IN_LAYERS


def test_deepspeeds_batch_size_is_that_of_all_the_gpus(job):
    deepspeed = {"train_batch_size": 8, "zero_optimization": {"stage": 2}}
    parts = llmtune.check(**job, deepspeed=deepspeed, gpus="4xH100").findings["memory"]["parts"]
    assert parts["gradients and optimizer"] == (2 + 12) * LORA_PARAMETERS / 4


def test_a_rollout_has_a_kv_cache(job):
    flags = {"stage": "grpo", "reward_function": "text", "max_new_tokens": 600, "num_generations": 4}
    found = llmtune.check(**job, **flags, gpus="H100").findings
    assert 512 < found["data"][0]["longest"] + 600 <= 768  # three pages
    assert found["memory"]["parts"]["KV cache"] == 8 * 768 * 32 * 2 * 8 * 128 * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"sequence_parallel_size": 4}, "needs a multiple of 4 processes, and this run has 2"),
        (
            {"stage": "grpo", "reward_function": "text", "rollout_engine": "vllm", "vllm_gpus": 2},
            "leaves none",
        ),
        ({"tiled_mlp": True, "deepspeed": "zero3"}, "cannot go with ZeRO-3"),
        (
            {"activation_offloading": True, "activation_checkpointing": False},
            "needs activation checkpointing",
        ),
        ({"trial": True}, "cannot go with --gpus"),
    ],
)
def test_what_those_gpus_cannot_do_is_refused(flags, message, job):
    with pytest.raises(llmtune.UsageError, match=message):
        llmtune.check(**job, **flags, gpus="2xH100")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpus", "flags", "count", "expected"),
    [
        ("14GB", {}, 1, {"quantization_bit": 4}),
        (
            "8GB",
            {"activation_checkpointing": False, "quantization_bit": 4},
            1,
            {"activation_checkpointing": None},
        ),
        (
            "A10",
            {"finetuning_type": "full", "deepspeed": "zero2"},
            2,
            {"deepspeed": None, "fsdp": True, "fsdp_config": {"cpu_offload": True}, "num_processes": 2},
        ),
    ],
    ids=str,
)
def test_a_run_that_does_not_fit_gets_flags_that_do(gpus, flags, count, expected, job, capsys):
    assert main(["check", *as_flags(job | flags), "--gpus", gpus, "--json"]) == 2
    printed = capsys.readouterr()
    advice = json.loads(printed.out)["advice"]
    assert (advice["flags"], advice["gpus"]) == (expected, count)
    assert ("CHANGES the result" in printed.err) == ("quantization_bit" in advice["flags"])

    words = shlex.split(
        re.search(r"(?: with (.*?))?(?: and| without|, in )", advice["text"].split("It fits")[1])[1] or ""
    )
    remaining = {name: value for name, value in flags.items() if name not in advice["flags"]}
    enough = f"{advice['gpus']}x{gpus.rpartition('x')[2]}"
    assert main(["check", *as_flags(job | remaining), *words, "--gpus", enough, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["memory"]["estimate_bytes"] == advice["estimate_bytes"]


def test_a_vllm_on_the_same_gpu_is_counted_asleep_and_awake(job):
    flags = job | {"stage": "grpo", "dataset": [{"prompt": "Well?"}] * 8, "max_new_tokens": 64}
    flags |= {"reward_function": lambda completions: [0] * len(completions), "rollout_engine": "vllm"}
    result = llmtune.check(**flags, gpus="1x32GB")
    parts = result.findings["memory"]["parts"]
    assert parts["sleeping vLLM"] > 0 and parts["vLLM awake, at least"] > 2 * PARAMETERS
    assert result.memory_bytes > 4 * PARAMETERS and not result.fits
