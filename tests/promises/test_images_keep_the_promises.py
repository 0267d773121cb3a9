"""The four promises on vision-language models. Stock transformers reads one chat at a time."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import llmtune
from llmtune.core import compat
from reference import curve, saved_weights
from sweeps import sweep
from tiny import write_records
from tiny_vision import (
    CHATS,
    FAMILIES,
    PAIRS,
    RECORDS,
    load_stock,
    stock_inputs,
    stock_logprobs,
    stock_reply,
    with_files,
)

ONE_STEP = {"per_device_train_batch_size": len(CHATS), "max_steps": 1, "logging_steps": 1}
# With these, a step subtracts exactly the gradient.
DESCENT = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
EVERY_PART = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}
WITH_HYBRID = (*FAMILIES, "qwen3_5")


def length(completions, **_):
    return [len(str(completion)) for completion in completions]


STAGES = {
    "sft": {"dataset": RECORDS},
    "dpo": {"stage": "dpo", "dataset": PAIRS},
    "kto": {"stage": "kto", "dataset": PAIRS},
    "rm": {"stage": "rm", "dataset": PAIRS},
    "grpo": {"stage": "grpo", "dataset": RECORDS, "reward_function": length, "num_generations": 3}
    | {"max_new_tokens": 5, "grpo_epochs": 2, "grpo_kl_coef": 0.1},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_trained_ids_are_the_processors_and_no_image_has_loss(family, vision_model, dump, tmp_path):
    model, processor = load_stock(vision_model(family))
    file = write_records(tmp_path / "chats.jsonl", with_files(RECORDS, tmp_path))
    lines = dump(file, model_name_or_path=vision_model(family), train_on_prompt=True)
    for line, chat in zip(lines, CHATS, strict=True):
        ids = stock_inputs(processor, chat)["input_ids"][0].tolist()
        assert line["input_ids"] == ids
        assert line["labels"][1:] == [
            -100 if token == model.config.image_token_id else token for token in ids[1:]
        ]


@pytest.mark.parametrize(
    "flags",
    [{}, EVERY_PART, {"packing": False, "micro_batch_tokens": 150}],
    ids=["frozen", "every part", "padded"],
)
@pytest.mark.parametrize("family", sweep(WITH_HYBRID, quick=["idefics3", "qwen3_vl"]))
def test_the_loss_and_the_gradient_are_stock(family, flags, vision_model, train, capsys):
    base = vision_model(family)
    result = train(
        model_name_or_path=base, dataset=RECORDS, finetuning_type="full", **ONE_STEP, **DESCENT, **flags
    )
    assert ("packed, with" in capsys.readouterr().out) == (family != "gemma3" and "packing" not in flags)

    model, processor = load_stock(base)
    loss = -torch.cat([stock_logprobs(model, processor, chat) for chat in CHATS]).mean()
    loss.backward()
    assert curve(result.history)[0] == pytest.approx(loss.item(), abs=1e-5)
    saved = dict(AutoModelForImageTextToText.from_pretrained(result.output_dir).named_parameters())
    text = {*model.get_decoder().parameters(), *model.lm_head.parameters()}
    for name, weight in model.named_parameters():
        is_trained = weight.grad is not None and (weight in text or flags is EVERY_PART)
        expected = weight - weight.grad if is_trained else weight
        torch.testing.assert_close(saved[name], expected, atol=2e-5, rtol=1e-4, msg=name)


@pytest.mark.parametrize("family", sweep(WITH_HYBRID, quick=["idefics3", "qwen3_vl"]))
def test_a_run_and_its_export_reply_as_stock_libraries_do(
    family, vision_model, train, export, predict, tmp_path
):
    base = vision_model(family)
    result = train(model_name_or_path=base, dataset=RECORDS, **EVERY_PART)
    exported = export(result)
    assert saved_weights(exported).keys() == saved_weights(base).keys()
    (adapted, processor), (merged, its_processor) = load_stock(result.output_dir, base), load_stock(exported)
    with torch.no_grad():
        live = stock_logprobs(result.model, processor, CHATS[4])
        torch.testing.assert_close(stock_logprobs(adapted, processor, CHATS[4]), live, atol=1e-4, rtol=0)
        torch.testing.assert_close(stock_logprobs(merged, its_processor, CHATS[4]), live, atol=1e-4, rtol=0)
    replies = [stock_reply(merged, processor, chat[:-1]) for chat in CHATS]
    lines = predict(result.output_dir, with_files(RECORDS, tmp_path), max_new_tokens=6)
    assert [line["prediction"] for line in lines] == replies
    loaded = llmtune.load(exported, bf16=False, use_cpu=True)
    assert [loaded.chat(CHATS[index][:-1], max_new_tokens=6) for index in (3, 4)] == replies[3:5]


@pytest.mark.parametrize(
    ("stage", "family"),
    [
        ("dpo", "qwen2_5_vl"),
        ("kto", "llava"),
        ("rm", "idefics3"),
        ("rm", "gemma3"),
        ("grpo", "qwen3_vl"),
        ("grpo", "gemma3"),
    ],
)
def test_batching_and_resuming_change_nothing(stage, family, vision_model, train):
    flags = STAGES[stage] | {"model_name_or_path": vision_model(family), "max_steps": 3, "logging_steps": 1}
    flags |= {"learning_rate": 1e-3, "adam_epsilon": 1e-4, "save_steps": 1, "save_total_limit": 9}
    packed, alone = train(**flags), train(**flags, packing=False, micro_batch_tokens=8)
    assert min(curve(packed.history, "grad_norm")) > 0
    assert curve(alone.history) == pytest.approx(curve(packed.history), abs=1e-4)
    torch.testing.assert_close(
        saved_weights(alone.output_dir), saved_weights(packed.output_dir), atol=2e-5, rtol=0
    )
    resumed = train(**flags, resume_from_checkpoint=str(packed.output_dir / "checkpoint-1"))
    torch.testing.assert_close(
        saved_weights(resumed.output_dir), saved_weights(packed.output_dir), atol=1e-6, rtol=0
    )


def test_dpo_has_the_loss_of_a_plain_loop(vision_model, train):
    base = vision_model("qwen3_vl")
    start = train(model_name_or_path=base, dataset=RECORDS, finetuning_type="full").output_dir
    result = train(**STAGES["dpo"], **ONE_STEP, model_name_or_path=start, ref_model=base, pref_beta=0.1)
    (policy, processor), (reference, _) = load_stock(start), load_stock(base)

    def log_ratio(prompt, completion):
        def total(model, chat):
            return stock_logprobs(model, processor, chat).sum() if len(chat) > 1 else 0

        earlier = total(policy, prompt[:-1]) - total(reference, prompt[:-1])
        return total(policy, prompt + completion) - total(reference, prompt + completion) - earlier

    margins = [
        log_ratio(pair["prompt"], pair["chosen"])
        - log_ratio(pair["prompt"], [{"role": "assistant", "content": pair["rejected"]}])
        for pair in PAIRS
    ]
    expected = -torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean()
    assert curve(result.history)[0] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("stage", "family"), [("dpo", "llava"), ("dpo", "gemma3"), ("grpo", "llava"), ("grpo", "gemma3")]
)
def test_an_image_is_encoded_once(stage, family, vision_model, train):
    """That holds across a pair or a group, the reference model, generation and epochs."""
    model, _ = load_stock(vision_model(family))
    if not compat.takes(model.forward, "mm_encoder_outputs"):
        pytest.skip("this release of transformers cannot take an encoded image")
    images, kind = [], type(model.get_encoder("image"))

    def count(module, _, output):
        if isinstance(module, kind):
            images.append(len(output.last_hidden_state))

    with torch.nn.modules.module.register_module_forward_hook(count):
        train(
            **STAGES[stage],
            model_name_or_path=vision_model(family),
            num_train_epochs=2,
            micro_batch_tokens=64,
        )
    assert sum(images) == 5 + 2  # the start-up comparison encodes its own image in both ways
