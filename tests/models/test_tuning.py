"""The tuning methods, chains of adapters, and new tokens."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoTokenizer

from llmtune import UsageError
from llmtune.apps.cli.main import main
from mishaps import Crash
from reference import assert_same, curve, load_plain, logits, saved_weights
from tiny import chat, make_model, read_records, save_model

PREFIX = {"finetuning_type": "prefix", "pre_seq_len": 4}
FREEZE = {"finetuning_type": "freeze", "freeze_trainable_layers": 1}
METHODS = {
    "dora": {"use_dora": True},
    "rslora": {"use_rslora": True},
    "whole-modules": {"additional_target": "lm_head,input_layernorm"},
    "pissa": {"lora_config": {"init_lora_weights": "pissa"}},
    "rank-pattern": {"lora_config": '{"rank_pattern": {"q_proj": 2}}'},
    "freeze": FREEZE,
    "prefix": PREFIX,
    "projected-prefix": PREFIX | {"prefix_projection": True, "learning_rate": 1e-4},
}


def by_hand(base, *adapters):
    model = load_plain(base)
    for adapter in adapters:
        model = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return model


def foreign_adapter(folder, seed, **options):
    model = make_model()
    torch.manual_seed(seed)
    get_peft_model(
        model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **options)
    ).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("flags", METHODS.values(), ids=METHODS)
@pytest.mark.slow
def test_a_method_works_in_every_stage_and_reloads(flags, chain, train, export):
    _, sft, _, ppo = chain({}, **flags)
    for result in (sft, ppo):
        assert_same(load_plain(result.output_dir), result.model)
    assert_same(train(model_name_or_path=sft.output_dir, **flags | {"learning_rate": 0}).model, sft.model)
    if "pre_seq_len" in flags:
        with pytest.raises(UsageError, match="a prefix, which cannot be merged"):
            export(ppo)
    else:
        assert_same(load_plain(export(ppo)), ppo.model)


@pytest.mark.parametrize("flags", METHODS.values(), ids=METHODS)
def test_a_method_resumes_and_runs_again_from_its_settings(flags, train, sft_run, tmp_path):
    flags = flags | {"model_name_or_path": sft_run, "num_train_epochs": 2, "save_steps": 1}
    expected = saved_weights(train(**flags).output_dir)
    with pytest.raises(ConnectionAbortedError):
        train([Crash(3)], output_dir=tmp_path / "broken", **flags)
    assert main([str(tmp_path / "broken/llmtune.yaml")]) == 0
    torch.testing.assert_close(saved_weights(tmp_path / "broken"), expected, atol=0, rtol=0)


def test_lora_options_reach_peft(train):
    flags = {"use_rslora": True, "lora_rank": 4, "lora_config": {"layers_to_transform": [1]}}
    layers = train(**flags).model.get_decoder().layers
    assert layers[1].mlp.up_proj.scaling == {"default": 8 / 4**0.5}
    assert type(layers[0].mlp.up_proj) is torch.nn.Linear
    assert any("magnitude" in name for name in saved_weights(train(use_dora=True).output_dir))


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ({"freeze_trainable_layers": 1}, ["layers.1."]),
        ({"freeze_trainable_layers": -1, "freeze_trainable_modules": "mlp"}, ["layers.0.mlp."]),
        ({"freeze_trainable_modules": "q_proj", "freeze_extra_modules": "lm_head"}, ["q_proj", "lm_head"]),
    ],
    ids=str,
)
def test_freezing_changes_only_what_is_named(flags, parts, train, chat_model):
    before, after = (
        saved_weights(chat_model),
        saved_weights(train(finetuning_type="freeze", **flags).output_dir),
    )
    changed = {name for name in before if not before[name].equal(after[name])}
    assert changed == {name for name in before if any(part in name for part in parts)}


@pytest.mark.parametrize("projection", [False, True])
def test_a_prefix_starts_as_real_text(projection, train, chat_model):
    result = train(**PREFIX, prefix_projection=projection, learning_rate=0)
    opening, ids = result.tokenizer.encode("Here is a")[:4], [5, 6, 7]
    expected = load_plain(chat_model)(torch.tensor([opening + ids])).logits[:, 4:]
    torch.testing.assert_close(result.model(torch.tensor([ids])).logits, expected, atol=1e-4, rtol=0)


def test_rollouts_see_the_prefix(train, ppo):
    start = train(**PREFIX, learning_rate=1)
    rows = [chat("Hi"), chat("Where do the owls of the harbour sleep?")]
    flags = {"model_name_or_path": start.output_dir, "dataset": rows, "temperature": 1e-4, "max_steps": 1}
    run = ppo(**PREFIX, **flags, learning_rate=0).output_dir
    expected = []
    for row in rows:
        ids = start.tokenizer.apply_chat_template(
            row["messages"], add_generation_prompt=True, return_tensors="pt"
        )
        output = load_plain(start.output_dir).generate(**ids, max_new_tokens=6)[
            0, ids["input_ids"].shape[1] :
        ]
        expected.append(start.tokenizer.decode(output, skip_special_tokens=True))
    assert sorted(line["answer"] for line in read_records(run / "rollouts.jsonl")) == sorted(expected)


@pytest.mark.parametrize("flags", [FREEZE, PREFIX, {"use_dora": True}], ids=str)
def test_a_separate_critic_follows_the_method(flags, ppo):
    runs = [ppo(critic="separate", max_steps=2, critic_learning_rate=rate, **flags) for rate in (1e-2, 1e-3)]
    one, other = (saved_weights(run.output_dir) for run in runs)
    critic = [name for name in one if name.startswith("critic.lm")]
    assert critic and not all(one[name].equal(other[name]) for name in critic)


@pytest.mark.parametrize("new", [False, True])
@pytest.mark.parametrize("first", [{"r": 2, "target_modules": ["up_proj"]}, {"use_dora": True}], ids=str)
def test_several_adapters_add_up_and_outlive_their_files(first, new, train, export, chat_model, tmp_path):
    adapters = [foreign_adapter(tmp_path / "a", 1, **first), foreign_adapter(tmp_path / "b", 2, r=3)]
    flags = {"adapter_name_or_path": ",".join(map(str, adapters)), "create_new_adapter": new}
    expected = by_hand(chat_model, *adapters)
    assert_same(train(**flags, learning_rate=0).model, expected)
    assert_same(load_plain(export(chat_model, adapter_name_or_path=adapters)), expected)
    result = train(**flags)
    assert result.model.active_peft_config.r == (8 if new else 3)
    assert (result.output_dir / "base").exists() == ("use_dora" in first)
    for adapter in adapters:
        (adapter / "adapter_model.safetensors").unlink()
    assert_same(load_plain(result.output_dir), result.model)


def test_an_adapter_that_a_later_one_holds_is_applied_once(train, sft_run):
    second = train(adapter_name_or_path=sft_run, create_new_adapter=True)
    third = train(adapter_name_or_path=[sft_run, second.output_dir], learning_rate=0)
    assert_same(third.model, second.model)
    assert_same(train(adapter_name_or_path=[sft_run, third.output_dir], learning_rate=0).model, second.model)
    with pytest.raises(UsageError, match="Give the oldest adapter first"):
        train(adapter_name_or_path=[second.output_dir, sft_run])


def test_an_adapter_that_cannot_be_joined_is_trained_on(train):
    first = train(use_dora=True)
    second = train(model_name_or_path=first.output_dir)
    assert curve(second.history)[0] < curve(first.history)[0]
    assert json.loads((second.output_dir / "adapter_config.json").read_text())["use_dora"]
    assert not (second.output_dir / "base").exists()


@pytest.mark.parametrize(
    "flags",
    [{}, {"finetuning_type": "full"}, FREEZE, {"additional_target": "embed_tokens"}, {"quantization_bit": 4}],
    ids=str,
)
@pytest.mark.parametrize(("tied", "rows"), [(True, 384), (False, 384), (True, 400)])
def test_a_new_token_is_learnt_and_exported(tied, rows, flags, train, export, tmp_path):
    model, row = (
        save_model(tmp_path / "model", tie_word_embeddings=tied, vocab_size=rows),
        chat("Hi", "<ahoy>"),
    )
    run = train(
        model_name_or_path=model, dataset=[row], new_special_tokens="<ahoy>", num_train_epochs=40, **flags
    )
    exported = export(run)
    tokenizer, reloaded = AutoTokenizer.from_pretrained(exported), load_plain(exported)
    ids = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True, return_tensors="pt")
    output = reloaded.generate(**ids, max_new_tokens=5)[0, ids["input_ids"].shape[1] :]
    assert tokenizer.convert_ids_to_tokens(output) == ["<ahoy>", "<|im_end|>"]
    assert reloaded.config.tie_word_embeddings == tied


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens", "embed_tokens,lm_head"])
@pytest.mark.parametrize("flag", ["lora_target", "additional_target"])
@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_tied_embeddings_do_not_undo_a_merge(flag, target, train, export, tmp_path):
    model = save_model(tmp_path / "model", tie_word_embeddings=True)
    result = train(model_name_or_path=model, **{flag: target})
    assert not torch.allclose(logits(result.model), logits(load_plain(model)), atol=1e-2)
    assert_same(load_plain(result.output_dir), result.model)
    assert_same(load_plain(export(result)), result.model)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lora_config": {"rank_patern": {}}}, "Did you mean rank_pattern"),
        ({"lora_config": {"r": 4}}, "Use --lora_rank"),
        ({"lora_config": {"init_lora_weights": "eva"}}, "needs steps of its own"),
        ({"lora_config": "{"}, "--lora_config cannot be"),
        ({"additional_target": "lm_haed"}, "Did you mean lm_head"),
        ({"additional_target": "mlp", "quantization_bit": 4}, "a quantized layer"),
        (FREEZE | {"freeze_trainable_layers": 3}, "from 1 to the model's 2"),
        (FREEZE | {"freeze_trainable_modules": "lm_head"}, "Name it in --freeze_extra_modules"),
        (FREEZE | {"use_dora": True}, "--use_dora has no effect"),
        (PREFIX | {"new_special_tokens": "<a>"}, "--new_special_tokens has no effect"),
        (PREFIX | {"activation_checkpointing": True}, "it would drop the prefix"),
        ({"pre_seq_len": 4}, "--pre_seq_len has no effect"),
        ({"quantization_type": "fp4"}, "without --quantization_bit 4"),
    ],
    ids=str,
)
def test_a_mistake_is_named(flags, message, train):
    with pytest.raises(UsageError, match=message):
        train(**flags)


def test_adapters_that_do_not_go_together_are_refused(train, sft_run, chat_model, base_model):
    one, other = (train(model_name_or_path=sft_run, seed=seed).output_dir for seed in (1, 2))
    with pytest.raises(UsageError, match="would count twice"):
        train(adapter_name_or_path=[one, other])
    with pytest.raises(UsageError, match="has tokens that the tokenizer lacks"):
        train(adapter_name_or_path=[train(new_special_tokens="<a>").output_dir, sft_run])
    with pytest.raises(UsageError, match="--use_dora has no effect"):
        train(adapter_name_or_path=sft_run, use_dora=True)
    scaled = train(rope_scaling="linear", rope_factor=2)
    assert_same(train(adapter_name_or_path=scaled.output_dir, learning_rate=0).model, scaled.model)
    with pytest.raises(UsageError, match="has a base of its own"):
        train(model_name_or_path=base_model, adapter_name_or_path=scaled.output_dir)
