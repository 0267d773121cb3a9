"""What is refused before anything loads, and the three launchers."""

import json
import socket
import sys

import pytest
import torch
import yaml
from transformers import TrainingArguments
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config

from llmtune import UsageError
from llmtune.apps.cli.main import main
from llmtune.distributed.deepspeed_config import with_deepspeed
from processes import as_flags, finish, start
from reference import curve, saved_weights
from tiny import save_model

PPO = {"stage": "ppo", "reward_model": "any"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"deepspeed": "zero4"}, "neither a JSON file nor one of: zero1, zero2, zero2-offload, zero3"),
        ({"deepspeed": "zero2"}, "needs a launcher"),
        ({"deepspeed": "zero3", **PPO, "ref_model_quantization_bit": 4}, "cannot shard quantized"),
        ({"deepspeed": "zero3", **PPO, "reward_model_quantization_bit": 8}, "cannot shard quantized"),
        ({"deepspeed": "zero2", **PPO, "ds3_gather_for_generation": False}, "no effect without ZeRO-3"),
        ({"deepspeed": "zero2", "fsdp": True}, "--deepspeed and --fsdp exclude each other"),
        ({"deepspeed": "zero2", "device_map": "auto"}, "--deepspeed and --device_map exclude each other"),
        ({"deepspeed": "zero2", "pure_bf16": True, "bf16": None}, "--pure_bf16 cannot go with --deepspeed"),
        ({"deepspeed": "zero2", "auto_find_batch_size": True}, "--auto_find_batch_size cannot go"),
        ({"deepspeed": "zero2", "optim": "adafactor"}, "needs whole weights"),
        (
            {"deepspeed": {"bf16": {"enabled": True}}},
            "--bf16 is False, and bf16.enabled in --deepspeed is True",
        ),
        ({"deepspeed": {"train_batch_size": 64}}, "is 64, and the flags give 4"),
        ({"deepspeed": {"optimizer": {"type": "Adam"}}, "optim": "sgd"}, "--optim has no effect"),
        ({"deepspeed": {"scheduler": {"type": "WarmupLR"}}, **PPO}, "the policy's learning rate"),
        ({"deepspeed": {"zero_force_ds_cpu_optimizer": True}, "optim": "sgd"}, "would replace --optim sgd"),
        ({"deepspeed": {"comet": {"api_key": "k"}}}, "section comet"),
        ({"deepspeed": {"zero_optimization": {"stage": 2, "ofload_optimizer": {}}}}, "ofload_optimizer"),
        ({"deepspeed": {"zero_optimization": 3}}, "zero_optimization"),
        ({"fsdp": "full_shard"}, "--fsdp needs a launcher"),
        ({"fsdp": "no_shard"}, "--fsdp no_shard is not one of: full_shard,"),
        ({"fsdp_config": {"version": 2}}, "no effect without --fsdp"),
        ({"fsdp": True, "fsdp_config": {"fsdp_version": 1}}, "runs only FSDP2"),
        ({"fsdp": True, "fsdp_config": {"xla": True}}, "does not run on TPUs"),
        ({"fsdp": True, "fsdp_config": "absent.json"}, "Cannot read --fsdp_config absent.json"),
        (
            {"fsdp": True, "fsdp_config": {"activation_checkpointing": 1}, "activation_checkpointing": False},
            "is false, and true in --fsdp_config",
        ),
        ({"fsdp": True, "optim": "adafactor"}, "--optim adafactor cannot update"),
        ({"fsdp": True, "optim": "adamw_bnb_8bit"}, "--optim adamw_bnb_8bit cannot update"),
        ({"device_map": "auto", "finetuning_type": "full"}, "--device_map has no effect"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_combination_is_refused(flags, message, train):
    with pytest.raises(UsageError, match=message):
        train(model_name_or_path="never/looked-for", **flags)


def test_a_quantized_model_is_refused_under_zero3(settings, tmp_path, capsys):
    model = save_model(tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "gptq"}}))
    assert main(["check", *as_flags(settings(model_name_or_path=model, deepspeed="zero3"))]) == 2
    assert "--model_name_or_path is quantized" in capsys.readouterr().err


def test_without_deepspeed_the_error_says_how_to_install_it(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    with pytest.raises(UsageError, match="pip install deepspeed"):
        train(deepspeed="zero2")


@pytest.mark.parametrize("name", ["torchrun", "deepspeed", "accelerate"])
@pytest.mark.slow
def test_a_launcher_runs_zero3_and_one_rank_prints(name, settings, train, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # The JSON's own batch size and clipping hold where no flag says otherwise.
    deepspeed_config = {
        "zero_optimization": {"stage": 3},
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0.01,
    }
    (tmp_path / "own.json").write_text(json.dumps(deepspeed_config))
    launcher, deepspeed = {
        "torchrun": (
            f"torch.distributed.run --nproc_per_node 2 --master_port {port} -m",
            tmp_path / "own.json",
        ),
        "deepspeed": (
            f"deepspeed.launcher.runner --num_accelerators 2 --master_addr 127.0.0.1 "
            f"--master_port {port} --module",
            tmp_path / "own.json",
        ),
        "accelerate": (
            f"accelerate.commands.launch --num_processes 2 --main_process_port {port} --use_deepspeed "
            f"--deepspeed_config_file {tmp_path / 'own.json'} -m",
            None,
        ),
    }[name]
    flags = settings(deepspeed=deepspeed, per_device_train_batch_size=None, optim="sgd", cache_dir=tmp_path)
    done = finish(start("-m", *launcher.split(), "llmtune", *as_flags(flags)))
    assert done.returncode == 0, done.stderr
    assert "is deprecated" not in done.stderr
    assert [done.stdout.count(text) for text in ("DeepSpeed ZeRO-3", "step 1/2", "Saved in")] == [1, 1, 1]
    run, alone = flags["output_dir"], train(optim="sgd", max_grad_norm=0.01)
    assert len(list(run.glob("checkpoint-2/global_step2/zero_pp_rank_*_optim_states.pt"))) == 2
    assert yaml.safe_load((run / "llmtune.yaml").read_text())["max_grad_norm"] == 0.01
    torch.testing.assert_close(saved_weights(run), saved_weights(alone.output_dir), atol=1e-7, rtol=0)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
)  # it needs two GPUs to spread over
@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_a_device_map_keeps_the_curve(stage, device, train, ppo):
    run, flags = {"sft": train, "ppo": ppo}[stage], {"use_cpu": device == "cpu", "fp16": False}
    spread = run(device_map="auto", **flags)
    assert curve(spread.history) == pytest.approx(curve(run(**flags).history), abs=1e-3)
    assert len({weight.device for weight in spread.model.parameters()}) > (
        device == "cuda" and torch.cuda.device_count() > 1
    )


@pytest.mark.cuda
@pytest.mark.parametrize(
    "engine", [{"fsdp": True}, {"deepspeed": "zero2-offload"}, {"deepspeed": "zero3"}], ids=str
)
@pytest.mark.parametrize("method", ["lora", "full"])
def test_sharding_on_gpus_keeps_the_weights(engine, method, settings, train):
    if "deepspeed" in engine:
        pytest.importorskip("deepspeed")
    processes = min(torch.cuda.device_count(), 2)
    flags = {"use_cpu": False, "fp16": False, "finetuning_type": method, "optim": "sgd", "val_size": 2}
    run_settings = settings(per_device_train_batch_size=4 // processes, **flags, **engine)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}", "-m", "--"]
    done = finish(start(*launcher, "llmtune", *as_flags(run_settings)))
    assert done.returncode == 0, done.stderr
    weights = saved_weights(run_settings["output_dir"]), saved_weights(train(**flags).output_dir)
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize("betas_in_json", [False, True])
@pytest.mark.slow
def test_accelerates_own_deepspeed_settings_and_a_jsons_betas_take_effect(
    betas_in_json, settings, train, tmp_path
):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    shared = {"gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "zero_stage": 2}
    if betas_in_json:
        optimizer = {"type": "AdamW", "params": {"torch_adam": True, "betas": [0.9, 0.5]}}
        deepspeed_config = {
            "zero_optimization": {"stage": shared.pop("zero_stage")},
            "optimizer": optimizer,
            **shared,
        }
        (tmp_path / "own.json").write_text(json.dumps(deepspeed_config))
        shared = {"deepspeed_config_file": str(tmp_path / "own.json")}
    config = {
        "compute_environment": "LOCAL_MACHINE",
        "distributed_type": "DEEPSPEED",
        "deepspeed_config": shared,
    }
    (tmp_path / "own.yaml").write_text(
        yaml.safe_dump(config | {"num_processes": 1, "main_process_port": port})
    )
    flags = settings(
        per_device_train_batch_size=1, cache_dir=tmp_path, adam_beta2=None if betas_in_json else 0.5
    )
    launcher = ["-m", "accelerate.commands.launch", "--config_file", tmp_path / "own.yaml", "-m"]
    done = finish(start(*launcher, "llmtune", *as_flags(flags)))
    assert done.returncode == 0 and "DeepSpeed ZeRO-2" in done.stdout, done.stderr
    alone = train(per_device_train_batch_size=2, max_grad_norm=0.5, adam_beta2=0.5).output_dir
    torch.testing.assert_close(saved_weights(flags["output_dir"]), saved_weights(alone), atol=1e-4, rtol=0)


def test_a_flags_beta_reaches_a_json_optimizer_that_has_none():
    def resolved(**parameters):
        deepspeed_config = {"optimizer": {"type": "AdamW", "params": parameters}}
        return with_deepspeed({"deepspeed": deepspeed_config, "adam_beta2": 0.5}, on_cpu=True)["deepspeed"]

    config = HfTrainerDeepSpeedConfig(resolved())
    config.trainer_config_process(TrainingArguments(adam_beta2=0.5, use_cpu=True))
    unset_hf_deepspeed_config()
    assert config.config["optimizer"]["params"]["betas"] == [0.9, 0.5]
    with pytest.raises(UsageError, match=r"--adam_beta2 is 0\.5, and optimizer\.params\.betas"):
        resolved(betas=[0.9, 0.95])
