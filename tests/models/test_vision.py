"""Which parts of a vision-language model train, and how images reach the other stages and commands."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoProcessor

import llmtune
from llmtune import UsageError
from llmtune.core import compat
from llmtune.core.config.model_options import LoaderConfig
from llmtune.core.text import printable
from llmtune.models.loading.opening import open_model
from llmtune.models.vision import inputs as vision
from reference import curve
from sweeps import sweep
from tiny_vision import (
    CHATS,
    PAIRS,
    RECORDS,
    load_stock,
    picture,
    stock_inputs,
    stock_logprobs,
    stock_reply,
    with_files,
)


def trained_parts(result):
    names = [name for name, weight in result.model.named_parameters() if weight.requires_grad]
    return {"projector" if "merger" in name else "tower" if "visual" in name else "text" for name in names}


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ({}, {"text"}),
        ({"freeze_vision_tower": False, "freeze_language_model": True}, {"tower"}),
        ({"freeze_multi_modal_projector": False}, {"text", "projector"}),
        (
            {"freeze_multi_modal_projector": False, "freeze_language_model": True, "finetuning_type": "full"},
            {"projector"},
        ),
        ({"freeze_vision_tower": False, "finetuning_type": "freeze"}, {"text", "tower"}),
    ],
)
def test_the_flags_choose_the_parts(flags, parts, vision_model, train):
    result = train(model_name_or_path=vision_model("qwen3_vl"), dataset=RECORDS[:4], logging_steps=1, **flags)
    assert trained_parts(result) == parts and curve(result.history, "grad_norm")[0] > 0


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
@torch.no_grad()
def test_images_that_are_encoded_together_as_on_a_gpu_get_their_own_features(
    family, vision_model, tmp_path, monkeypatch
):
    reader = open_model(LoaderConfig(model_name_or_path=str(vision_model(family)))).images
    model, _ = load_stock(vision_model(family))
    if not compat.takes(model.forward, "mm_encoder_outputs"):
        pytest.skip("this release of transformers cannot take an encoded image")
    images = (picture(0), picture(1, (16, 40)), picture(2))
    keys = [reader.key_of(str(reader.store.file_for(image, tmp_path))) for image in images]
    eyes = vision.Vision(reader, encodes_apart=True)
    together = eyes.encode(model, keys)
    for key in keys:
        torch.testing.assert_close(together[key].tensors, eyes.encode(model, [key])[key].tensors)
    monkeypatch.setattr(vision, "_CACHE_BYTES", together[keys[2]].bytes)
    eyes._features(model.requires_grad_(False), keys)
    assert list(eyes._cache) == keys[2:]


def test_a_reward_model_scores_images_for_predict_eval_and_ppo(
    vision_model, train, predict, evaluate, tmp_path
):
    base = vision_model("qwen2_5_vl")
    run = train(stage="rm", model_name_or_path=base, dataset=PAIRS).output_dir
    (model, processor), head = load_stock(run, base), load_file(run / "value_head.safetensors")["weight"][0]
    outputs = (model(**stock_inputs(processor, chat), output_hidden_states=True) for chat in CHATS)
    expected = [(output.hidden_states[-1][0, -1] @ head).item() for output in outputs]
    lines = predict(run, with_files(RECORDS, tmp_path))
    assert [line["score"] for line in lines] == pytest.approx(expected, abs=1e-4)
    assert llmtune.load(run, bf16=False).score(CHATS[1]) == pytest.approx(expected[1], abs=1e-4)
    assert len(evaluate(run, "preference", with_files(PAIRS, tmp_path))["items"]) == len(PAIRS)
    flags = {"stage": "ppo", "reward_model": run, "max_new_tokens": 4, "max_steps": 2, "logging_steps": 1}
    first = train(model_name_or_path=base, dataset=RECORDS, critic="separate", **flags).history[0]
    assert first["kl"] == pytest.approx(0, abs=1e-5) and first["approx_kl"] < 1e-6


def test_a_reward_function_gets_pil_images(vision_model, train):
    def bright(prompts, images, **_):
        for prompt, [image] in zip(prompts, images, strict=True):
            assert prompt[0]["content"][0]["image"].tobytes() == image.tobytes() == picture(0).tobytes()
        return list(range(len(prompts)))

    records = [{"prompt": [{"role": "user", "content": "What?"}], "images": [picture(0)]}]
    flags = {"stage": "grpo", "reward_function": bright, "num_generations": 2, "max_new_tokens": 2}
    assert train(model_name_or_path=vision_model(), dataset=records, **flags).metrics["last_reward"] == 0.5


def test_a_student_that_is_its_teacher_has_nothing_to_learn_from_images(vision_model, train):
    flags = {"model_name_or_path": vision_model(), "teacher_model": vision_model(), "logging_steps": 1}
    assert curve(train(stage="distill", dataset=RECORDS, **flags).history)[0] == pytest.approx(0, abs=1e-6)


def test_eval_and_chat_see_images(vision_model, evaluate, command, tmp_path):
    model, processor = load_stock(base := vision_model("llava"))
    loss = -torch.cat([stock_logprobs(model, processor, chat) for chat in CHATS]).mean().item()
    assert evaluate(base, "loss", with_files(RECORDS, tmp_path))["metrics"]["loss"] == pytest.approx(
        loss, abs=1e-4
    )
    picture(0).save(file := tmp_path / "sea.png")
    printed = command("chat", model=base, image=file, prompt="What is in this picture?", max_new_tokens=6).out
    assert printed == printable(stock_reply(model, processor, CHATS[0][:1])) + "\n"


def test_a_stream_must_show_an_image_at_its_start(vision_model, train):
    flags = {"model_name_or_path": vision_model(), "streaming": True, "buffer_size": 4, "max_steps": 3}
    flags["num_train_epochs"] = None
    assert train(**flags, dataset=RECORDS).steps == 3
    with pytest.raises(UsageError, match="record 5: the first --buffer_size records have no image"):
        train(**flags, dataset=[RECORDS[3]] * 4 + RECORDS)


@pytest.mark.parametrize(
    "flags", [{"quantization_bit": 4}, {"bf16": True}, {"activation_checkpointing": True}], ids=str
)
def test_images_train_in_less_memory(flags, vision_model, train):
    shared = {"model_name_or_path": vision_model("qwen3_vl"), "dataset": RECORDS, "logging_steps": 1}
    losses = [curve(train(**shared, freeze_vision_tower=False, **changes).history) for changes in (flags, {})]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4 if "activation_checkpointing" in flags else 0.15)


@pytest.mark.parametrize("family", sweep(["gemma3", "qwen3_5"], quick=["gemma3"]))
def test_a_reward_model_is_exported_as_its_familys_classifier(family, vision_model, train, export):
    run = train(stage="rm", model_name_or_path=vision_model(family), dataset=PAIRS).output_dir
    classifier = AutoModelForSequenceClassification.from_pretrained(exported := export(run))
    score = classifier(**stock_inputs(AutoProcessor.from_pretrained(exported), CHATS[0])).logits.item()
    assert score == pytest.approx(llmtune.load(run, bf16=False).score(CHATS[0]), abs=1e-4)
