"""Promises 2 to 4 on two ranks, under DDP, every ZeRO stage and FSDP. One process is the reference."""

import json

import pytest
import torch

import llmtune
import tiny_vision
from llmtune.distributed.fsdp_weights import SHARDS_4_BITS
from processes import run_jobs, seen_by_worker
from reference import curve, load_plain, saved_weights
from rounding import BF16, assert_same_in_bf16
from tiny import (
    CHATS,
    DOCUMENTED,
    EOS,
    PAIRS,
    ROOT,
    make_tokenizer,
    read_records,
    save_classifier,
    save_model,
    write_records,
)

pytestmark = pytest.mark.slow

ENGINES = {
    "ddp": None,
    "zero1": "zero1",
    "zero1-offload": {"zero_optimization": {"stage": 1, "offload_optimizer": {"device": "cpu"}}},
    "zero2": "zero2",
    "zero2-offload": "zero2-offload",
    # The preset would keep a tiny model's weights gathered. Gathering for saves is left unset.
    "zero3": {
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "stage3_max_reuse_distance": 0,
        }
    },
    "zero3-offload": "zero3-offload",
    "fsdp": None,
}
# Seven examples make steps of 4 and 3, in rows that ranks have unequal numbers of, and three are held out.
COMMON = {
    "num_train_epochs": 2,
    "val_size": 3,
    "micro_batch_tokens": 40,
    "logging_steps": 1,
    "learning_rate": 1e-3,
    "adam_epsilon": 1e-4,  # or Adam would blow up the rounding of a gradient that is almost zero
    "bf16": False,
    "use_cpu": True,
}
PPO = {"stage": "ppo", "max_new_tokens": 6, "ppo_buffer_size": 1, "ppo_target": 1}
GRPO = {"stage": "grpo", "max_new_tokens": 4, "num_generations": 2, "grpo_kl_coef": 0.1, "grpo_epochs": 2}
FULL = {"finetuning_type": "full"}
# Two of these seven records have no image, so some ranks and micro-batches get none.
IMAGES = {"model_name_or_path": "@seeing", "dataset": "@seen", "val_size": 1}
EXPERTS = {"model_name_or_path": "@experts"}
HYPERNET = {"finetuning_type": "hypernet", "dataset": "@documented", "hypernet_chunk_len": 16}
STAGES = {
    "pt": {"stage": "pt", "dataset": "@text", "cutoff_len": 32},
    "sft": {},
    "rm": {"stage": "rm", "dataset": "@pairs", "model_name_or_path": "@sft"},
    "ppo": {**PPO, "model_name_or_path": "@sft", "reward_model": "@rm"},
    "dpo": {"stage": "dpo", "dataset": "@pairs", "model_name_or_path": "@sft", "pref_ftx": 0.1},
    "grpo": {**GRPO, "model_name_or_path": "@sft", "reward_model": "@rm"},
    "kto": {"stage": "kto", "dataset": "@pairs", "model_name_or_path": "@sft"},
    "distill": {"stage": "distill", "teacher_model": "@sft"},
}
CASES = {
    **{f"{name}-lora": flags for name, flags in STAGES.items()},
    **{f"{name}-full": flags | FULL for name, flags in STAGES.items()},
    "ppo-separate-critic": STAGES["ppo"] | {"critic": "separate"},
    "ppo-full-separate-critic": STAGES["ppo"] | FULL | {"critic": "separate"},
    "ppo-classifier": {**PPO, "reward_model": "@classifier", "reward_label": 1, "ref_model": "@sft"},
    "distill-samples": STAGES["distill"] | {"distill_on": "samples", "max_new_tokens": 4},
    "smoothed": {"label_smoothing_factor": 0.1, **FULL},
    "focal": {"stage": f"{ROOT}/examples/focal_loss.py:Focal"},
    "rloo": {
        "stage": f"{ROOT}/examples/rloo.py:RLOO",
        "max_new_tokens": 4,
        "reward_model": "@rm",
        "model_name_or_path": "@sft",
    },
    "generated-metrics": {"predict_with_generate": True, "max_new_tokens": 4},
    "new-tokens-tied": {"model_name_or_path": "@tied", "template": "chatml"},
    "grown-vocabulary": {"tokenizer_name_or_path": "@larger", **FULL},
    "experts": EXPERTS | FULL,
    "experts-lora": EXPERTS,
    "padded": {"model_name_or_path": "@hybrid", "packing": False},
    "grpo-linear-attention": STAGES["grpo"] | {"model_name_or_path": "@linear-attention"},
    "state-space": {"model_name_or_path": "@state-space", "activation_checkpointing": True, **FULL},
    "freeze": {"finetuning_type": "freeze", "freeze_trainable_layers": 1},
    "prefix": {"finetuning_type": "prefix", "pre_seq_len": 4},
    "oft": {"finetuning_type": "oft", "oft_block_size": 8},
    "loraplus": {"loraplus_lr_ratio": 4},
    "dora-on-lora": {"model_name_or_path": "@sft", "use_dora": True},
    "ppo-dora": STAGES["ppo"] | {"model_name_or_path": "@dora", "critic": "separate"},
    "ppo-prefix": STAGES["ppo"] | {"finetuning_type": "prefix", "pre_seq_len": 4, "prefix_projection": True},
    "whole-ends": {"model_name_or_path": "@tied", "additional_target": "lm_head,post_attention_layernorm"},
    "shifted": {"shift_attn": True, "rope_scaling": "linear", "rope_factor": 2},
    "checkpointing": {"activation_checkpointing": True},
    "best": {
        "load_best_model_at_end": True,
        "greater_is_better": True,
        "metric_for_best_model": "loss",
        **FULL,
    },
    "hypernet": HYPERNET,
    "distill-hypernet": HYPERNET | {"stage": "distill"},
    "images": IMAGES,
    "images-every-part": IMAGES
    | {"freeze_vision_tower": False, "freeze_multi_modal_projector": False, **FULL},
    "images-dpo-tower": IMAGES | {"stage": "dpo", "dataset": "@seen-pairs", "freeze_vision_tower": False},
    "grpo-images": IMAGES | GRPO | {"reward_function": "text"},
    "streaming": {"streaming": True, "buffer_size": 3, "max_steps": 4, "num_train_epochs": None},
}
ZERO3_CASES = {
    "ppo-by-layer": STAGES["ppo"] | {"ds3_gather_for_generation": False, "generation_batch_size": 1}
}
VERSION_1 = {"version-1": "FULL_STATE_DICT", "version-1-sharded": "SHARDED_STATE_DICT"}
FSDP_CASES = {
    "offload": {"fsdp_config": {"cpu_offload": True}, **FULL},
    "kept-gathered": {"fsdp_config": {"reshard_after_forward": False}, **CASES["best"]},
    "best-adapter": STAGES["rm"] | CASES["best"] | {"finetuning_type": "lora"},
    "own-checkpointing": {"fsdp_config": {"fsdp_activation_checkpointing": True}},
    "tied-full": {"model_name_or_path": "@tied", "template": "chatml", **FULL},
    **dict.fromkeys(VERSION_1, FULL),
    "4-bit": {"quantization_bit": 4},
    "4-bit-dora": {"quantization_bit": 4, "use_dora": True, "activation_checkpointing": True},
    "ppo-4-bit": STAGES["ppo"]
    | {"quantization_bit": 4, "reward_model_quantization_bit": 4, "critic": "separate"},
    "4-bit-experts": EXPERTS | {"quantization_bit": 4, "activation_offloading": True, "tiled_mlp": True},
    "4-bit-teacher": STAGES["distill"] | {"teacher_model_quantization_bit": 4},
    "replicated": STAGES["dpo"] | FULL | {"fsdp": "hybrid_shard"},
    "8-bit": {"quantization_bit": 8},
    "pissa": {"lora_config": {"init_lora_weights": "pissa"}},
    "whole-mlp": {"additional_target": "mlp"},
    "from-scratch": STAGES["pt"] | {"train_from_scratch": True, **FULL},
    "dpo-offload": STAGES["dpo"] | {"fsdp_config": {"cpu_offload": True}},
}
BF16_CASES = {
    f"{name}-bf16": CASES[name] | BF16
    for name in (
        *(f"{stage}-{method}" for stage in ("pt", "sft", "rm", "dpo") for method in ("lora", "full")),
        *("new-tokens-tied", "whole-ends", "experts", "padded", "freeze", "prefix", "checkpointing"),
    )
}
EVERY_CASE = CASES | ZERO3_CASES | FSDP_CASES | BF16_CASES
RESUMED = (
    "sft-lora",
    "hypernet",
    "pt-full",
    "rm-lora",
    "ppo-lora",
    "ppo-full-separate-critic",
    "dpo-lora",
    "grpo-lora",
    "rloo",
)
FSDP_RESUMED = ("rm-full", "experts", "new-tokens-tied", "offload", "sft-full-bf16", *VERSION_1)
COVERING = {
    "ddp": ["rloo", "smoothed", "streaming", "images-every-part"],
    "zero1": ["pt-lora", "rm-full", "grpo-full"],
    "zero2": ["sft-lora", "ppo-lora", "distill-hypernet"],
    "zero2-offload": ["pt-full"],
    "zero3": [
        "sft-lora",
        "pt-full",
        "rm-lora",
        "rm-full",
        "ppo-lora",
        "ppo-full-separate-critic",
        "ppo-by-layer",
        "dpo-full",
        "kto-lora",
        "smoothed",
        "distill-full",
        "new-tokens-tied",
        "images",
        "images-every-part",
        "hypernet",
    ],
    "zero3-offload": ["sft-full"],
    "fsdp": [
        "focal",
        "version-1",
        "distill-full",
        "rm-full",
        "new-tokens-tied",
        "best",
        "sft-lora-bf16",
        "sft-full-bf16",
        "dpo-full-bf16",
        "dpo-full",
        "replicated",
        "grpo-full",
        "ppo-full-separate-critic",
        "ppo-by-layer",
        "ppo-4-bit",
        "4-bit-experts",
        "pissa",
    ],
}


def supports(engine, case):
    if engine == "fsdp":
        return True
    return case in CASES or (engine == "zero3" and case in ZERO3_CASES)


def pairs(cases, engines=ENGINES):
    return [
        pytest.param(engine, case, marks=[] if case in COVERING.get(engine, []) else [pytest.mark.matrix])
        for engine in engines
        for case in cases
        if supports(engine, case)
    ]


@pytest.fixture(scope="module")
def job(tmp_path_factory, chat_model, sft_run, rm_run, vision_model):
    folder = tmp_path_factory.mktemp("engines")
    larger = make_tokenizer()
    larger.add_tokens(["colour", "harbour"])
    larger.save_pretrained(folder / "larger")
    made = {
        "@sft": sft_run,
        "@rm": rm_run,
        "@chats": write_records(folder / "chats.jsonl", CHATS + CHATS[:2]),
        "@pairs": write_records(folder / "pairs.jsonl", PAIRS + PAIRS[:2]),
        "@text": write_records(folder / "text.jsonl", [{"text": str(row)} for row in CHATS[:3]]),
        "@tied": save_model(folder / "tied", template=None, eos=EOS, tie_word_embeddings=True),
        "@experts": save_model(folder / "experts", "qwen3_moe"),
        "@hybrid": save_model(folder / "hybrid", "lfm2"),
        "@linear-attention": save_model(folder / "linear-attention", "qwen3_5_text"),
        "@state-space": save_model(folder / "state-space", "nemotron_h"),
        "@classifier": save_classifier(folder / "classifier"),
        "@larger": folder / "larger",
        "@documented": write_records(folder / "documented.jsonl", (DOCUMENTED * 3)[:10]),
        "@seeing": vision_model("llava"),
        "@seen": write_records(folder / "seen.jsonl", tiny_vision.with_files(tiny_vision.RECORDS, folder)),
        "@seen-pairs": write_records(
            folder / "sides.jsonl", tiny_vision.with_files(tiny_vision.PAIRS, folder)
        ),
    }
    dora = {"dataset": CHATS, "use_dora": True, "output_dir": folder / "dora", "cache_dir": folder}
    made["@dora"] = llmtune.train(model=chat_model, **COMMON | dora).output_dir

    def make(engine, case, variant="whole"):
        flags = COMMON | {"model_name_or_path": chat_model, "dataset": "@chats"} | EVERY_CASE[case]
        flags = {name: made.get(str(value), value) for name, value in flags.items()}
        flags |= {"output_dir": folder / f"{engine}-{case}-{variant}", "cache_dir": folder / "cache"}
        if engine == "alone":
            unset = dict.fromkeys(("ds3_gather_for_generation", "fsdp", "fsdp_config"))
            return flags | {"per_device_train_batch_size": 4} | unset
        flags = ({"fsdp": True} if engine == "fsdp" else {"deepspeed": ENGINES[engine]}) | flags
        if case == "replicated":
            flags["mishaps"] = {"environment": {"LOCAL_WORLD_SIZE": "1"}}
        return flags | {"per_device_train_batch_size": 2, "save_steps": 3}

    return make


@pytest.fixture(scope="module", autouse=True)
def _launched(job, request, tmp_path_factory):
    """One launch runs what all the selected tests of this file look at."""
    jobs = {}
    for item in request.session.items:
        if item.module is request.module:
            engine, case = item.callspec.params["engine"], item.callspec.params["case"]
            jobs[engine, case] = [job(engine, case)]
            if "resumed" in item.name:
                broken = job(engine, case, "broken")
                mishaps = {"crash_at": 4, "saves_as_version_1": VERSION_1.get(case)}
                jobs[engine, case, "broken"] = [broken | {"mishaps": mishaps}, broken]
    done = run_jobs([job for group in jobs.values() for job in group], tmp_path_factory.mktemp("launch"))
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-9000:]


def history(flags):
    return json.loads((flags["output_dir"] / "trainer_state.json").read_text())["log_history"]


def assert_engine(engine, seen):
    assert "error" not in seen
    assert seen["dtensors"] == (engine == "fsdp")
    if engine == "fsdp":
        assert seen["wrappers"] == []
        assert seen["share_of_weights"] == 1 or seen["reduced_in"] == ["torch.float32"]
        return
    assert seen["wrappers"] == ["DistributedDataParallel" if engine == "ddp" else "DeepSpeedEngine"]
    assert seen["optimizer"].endswith("Stage3") == seen["sharded_on_loading"] == engine.startswith("zero3")
    assert seen["offloads"] == engine.endswith("offload")
    if engine.startswith(("zero1", "zero2")):
        assert seen["divides_gradients"] == engine.startswith("zero2")


@pytest.mark.parametrize(("engine", "case"), pairs(CASES | ZERO3_CASES | FSDP_CASES))
def test_two_ranks_equal_one_process(engine, case, job):
    together, alone = job(engine, case), job("alone", case)
    assert_engine(engine, seen_by_worker(together))
    is_online = case.startswith(("ppo", "grpo", "rloo"))
    if alone.get("load_best_model_at_end"):
        alone["save_steps"] = 3
    if not alone["output_dir"].exists():
        llmtune.train(**alone)
    for name in (
        "loss",
        "grad_norm",
        *(("reward", "kl", "eval_reward") if is_online else ("eval_loss",)),
    ):
        assert curve(history(together), name) == pytest.approx(curve(history(alone), name), abs=1e-4) != []
    weights = [saved_weights(job["output_dir"]) for job in (together, alone)]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    if "images" in case:  # no gradient reaches the last layer of LLaVA's tower, and its biases start at zero
        weights[0] = {name: weight for name, weight in weights[0].items() if "language_model" in name}
        tiny_vision.load_stock(
            together["output_dir"], None if "finetuning_type" in alone else alone["model_name_or_path"]
        )
    else:
        load_plain(together["output_dir"])
    is_blank = "hypernet" in case  # of the adapter beside it
    assert all(weight.any() for name, weight in weights[0].items() if not (is_blank and "lora_B" in name))
    if is_online:
        answers = [read_records(job["output_dir"] / "rollouts.jsonl") for job in (together, alone)]
        assert [line["answer"] for line in answers[0]] == [line["answer"] for line in answers[1]]
    if engine == "fsdp":
        seen = seen_by_worker(together)
        stays_whole = case == "8-bit" or (case in ("4-bit", "4-bit-dora", "ppo-4-bit") and not SHARDS_4_BITS)
        assert seen["sharded_on_loading"] != stays_whole
        assert seen["share_of_weights"] == pytest.approx(1 if case == "replicated" else 0.5, abs=0.02)
    if engine == "fsdp" and case == "dpo-full":  # the ranks score different examples
        scored = [seen_by_worker(together, rank)["tokens_scored"] for rank in (0, 1)]
        assert scored[0] != scored[1]
    if engine in ("zero3", "fsdp") and case in ("dpo-full", "ppo-full-separate-critic"):
        assert seen_by_worker(together)["most_copied"] == 9  # the weights of one layer
    if engine == "fsdp" and case == "focal":  # no micro-batch leaves a layer's gradient unsharded
        assert seen["reductions"] == seen["layers_trained"] > 2 * len(seen["steps"])
    if engine in ("zero3", "fsdp") and case in ("ppo-lora", "ppo-by-layer", "sft-lora"):
        assert seen_by_worker(together)["most_gathered"] == (1 if case == "ppo-lora" else 0.5)


@pytest.mark.parametrize(("engine", "case"), pairs(BF16_CASES))
def test_two_ranks_equal_one_process_in_bf16(engine, case, job):
    together, alone = job(engine, case), job("alone", case)
    assert_engine(engine, seen_by_worker(together))
    llmtune.train(**alone)
    assert_same_in_bf16(together["output_dir"], alone["output_dir"])
    if case.startswith("dpo"):  # the policy starts as its reference
        assert curve(history(together), "margin")[0] == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize(("engine", "case"), pairs(RESUMED) + pairs(FSDP_RESUMED, ["fsdp"]))
def test_a_resumed_run_equals_an_unbroken_one(engine, case, job):
    resumed, unbroken = job(engine, case, "broken"), job(engine, case)
    assert_engine(engine, seen_by_worker(resumed))
    assert seen_by_worker(resumed)["steps"][0] == 4
    for name in ("loss", "grad_norm", "learning_rate", "reward", "kl_coef"):
        assert curve(history(resumed), name) == curve(history(unbroken), name)
    weights = [saved_weights(job["output_dir"]) for job in (resumed, unbroken)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
