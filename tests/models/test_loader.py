import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, AutoTokenizer, BertConfig, GenerationConfig, T5Config

from llmtune import UsageError
from llmtune.distributed import precision
from llmtune.stages.settings import parse_settings
from reference import adapted, assert_same, curve, load_plain, logits
from sweeps import sweep
from tiny import END, EOS, FAMILIES, chat, save_model, save_multimodal

SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.parametrize("family", sweep(FAMILIES, quick=["llama", "gpt2", "lfm2"]))
def test_lora_trains_and_reloads_on_every_family(family, train, tmp_path):
    model = save_model(tmp_path / family, family)
    result = train(model_name_or_path=model, per_device_train_batch_size=8, num_train_epochs=3)
    first, _, last = curve(result.history)
    assert last < first
    assert all(weight.any() for name, weight in result.model.named_parameters() if "lora_B" in name)
    torch.testing.assert_close(logits(load_plain(result.output_dir)), logits(result.model))


@pytest.mark.parametrize(
    ("family", "layers"),
    [
        ("llama", {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("bloom", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
    ],
)
def test_the_default_targets_are_all_linear_layers_but_the_head(family, layers, train, tmp_path):
    assert adapted(train(model_name_or_path=save_model(tmp_path / family, family)).model) == layers


def test_named_targets_are_checked(train):
    assert adapted(train(lora_target="q_proj,lm_head").model) == {"q_proj", "lm_head"}
    with pytest.raises(UsageError, match=r"v_porj names no module.*Did you mean v_proj"):
        train(lora_target="q_proj,v_porj")


@pytest.mark.parametrize(
    ("on_cpu", "fast_bf16", "flags", "expected"),
    [
        (True, False, {}, "fp32"),
        (True, True, {}, "bf16 with fp32 master weights"),
        (False, True, {}, "bf16 with fp32 master weights"),
        (False, False, {}, "fp16 with fp32 master weights"),
        (False, True, {"fp16": True}, "fp16 with fp32 master weights"),
        (False, True, {"bf16": False}, "fp32"),
        (False, True, {"pure_bf16": True}, "bf16"),
    ],
)
def test_precision_follows_the_hardware(on_cpu, fast_bf16, flags, expected, monkeypatch):
    monkeypatch.setattr(precision, "runs_on_cpu", lambda config: on_cpu)
    monkeypatch.setattr(precision, "has_fast_bf16", lambda on_cpu: fast_bf16)
    assert (
        str(
            precision.choose_precision(
                parse_settings({"model": "m", "dataset": "d", **flags})[1].for_hardware()
            )
        )
        == expected
    )


@pytest.mark.parametrize(
    ("flags", "trained", "frozen"),
    [
        ({"bf16": True}, torch.float32, {torch.bfloat16}),
        ({"bf16": True, "finetuning_type": "full"}, torch.float32, set()),
        ({"bf16": True, "finetuning_type": "full", "pure_bf16": True}, torch.bfloat16, set()),
        pytest.param(
            {"bf16": True, "use_cpu": False}, torch.float32, {torch.bfloat16}, marks=pytest.mark.cuda
        ),
        pytest.param(
            {"fp16": True, "use_cpu": False}, torch.float32, {torch.float16}, marks=pytest.mark.cuda
        ),
    ],
)
def test_mixed_precision_keeps_master_weights(flags, trained, frozen, train):
    result = train(**flags)
    weights = list(result.model.parameters())
    assert {weight.dtype for weight in weights if weight.requires_grad} == {trained}
    assert {weight.dtype for weight in weights if not weight.requires_grad} == frozen
    assert curve(result.history)[0] == pytest.approx(curve(train().history)[0], rel=1e-2)


def test_the_saved_stops_hold_the_trained_end_token(train, base_model):
    result = train(model_name_or_path=base_model, template="chatml")
    stops = GenerationConfig.from_pretrained(result.output_dir).eos_token_id
    assert result.tokenizer.convert_ids_to_tokens(stops) == [END, EOS]


@pytest.mark.parametrize("tied", [True, False])
def test_an_end_marker_outside_the_vocabulary_becomes_a_trained_token(tied, train, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text("{% for m in messages %}{{ m.content }}{{ '<|over|>' * loop.index0 }}{% endfor %}")
    model = save_model(tmp_path / "model", tie_word_embeddings=tied)
    rows = [chat("Say hello.", "Hello")]
    run = train(model_name_or_path=model, dataset=rows, template=template, num_train_epochs=60).output_dir
    tokenizer, reloaded = AutoTokenizer.from_pretrained(run), load_plain(run)
    prompt = tokenizer.apply_chat_template(rows[0]["messages"][:1], return_tensors="pt")
    answer = reloaded.generate(
        **prompt, generation_config=GenerationConfig.from_pretrained(run), max_length=30
    )
    assert tokenizer.decode(answer[0]) == "Say hello.Hello<|over|>"


@pytest.mark.hub(SMOL)
@pytest.mark.slow
def test_lora_teaches_a_real_base_model_to_stop_in_chatml(train):
    capitals = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Kenya": "Nairobi"}
    rows = [chat(f"Capital of {country}?", f"{city}.") for country, city in capitals.items()]
    flags = {"num_train_epochs": 12, "learning_rate": 1e-3}
    run = train(model_name_or_path=SMOL, dataset=rows, template="chatml", **flags).output_dir
    tokenizer, model = AutoTokenizer.from_pretrained(run), load_plain(run).float()
    question = chat("Capital of Italy?")["messages"]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(
        **prompt, generation_config=GenerationConfig.from_pretrained(run), max_new_tokens=20
    )
    assert tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]) == "Rome.<|im_end|>"
    assert len(json.loads((run / "adapter_config.json").read_text())["revision"]) == 40


def test_missing_weights_are_not_made_up(train, chat_model, tmp_path):
    file = shutil.copytree(chat_model, tmp_path / "model") / "model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if "lm_head" not in name}, file)
    with pytest.raises(UsageError, match=r"lacks 1 of the model's weights, such as lm_head\.weight"):
        train(model_name_or_path=file.parent)


def test_a_model_of_another_kind_is_refused(train, tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(UsageError, match="an encoder-decoder t5 model, not a causal language model"):
        train(model_name_or_path=tmp_path / "t5")


def test_a_limit_beyond_learned_positions_is_refused(train, tmp_path):
    with pytest.raises(UsageError, match="more than the model's 1024 positions"):
        train(model_name_or_path=save_model(tmp_path / "gpt2", "gpt2"), cutoff_len=2000)


def test_an_encoder_is_refused(train, tmp_path):
    BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path / "bert")
    with pytest.raises(UsageError, match="an encoder-only bert model"):
        train(model_name_or_path=tmp_path / "bert")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 1}, r"has no place for, such as model\.layers\.1"),
        ({"intermediate_size": 40}, r"has the shape \[32, 48\], and its config.json needs \[32, 40\]"),
        ({"hidden_size": 32.0}, "Cannot load the config.*hidden_size"),
    ],
)
@pytest.mark.parametrize("bits", [None, 4])
def test_weights_that_do_not_fit_the_config_are_an_error(bits, change, message, train, chat_model, tmp_path):
    file = shutil.copytree(chat_model, tmp_path / "model") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(UsageError, match=message):
        train(model_name_or_path=file.parent, quantization_bit=bits)


@pytest.mark.parametrize("layers", [1, 3])
@pytest.mark.parametrize("new", [False, True])
def test_an_adapter_of_another_model_is_an_error(layers, new, train, sft_run, tmp_path):
    model = save_model(tmp_path / "model", num_hidden_layers=layers)
    with pytest.raises(UsageError, match="does not fit this model"):
        train(model_name_or_path=model, adapter_name_or_path=sft_run, create_new_adapter=new)


@pytest.mark.parametrize(
    "flags",
    [{}, {"lora_target": "q_proj"}, {"finetuning_type": "full"}, {"finetuning_type": "freeze"}],
    ids=str,
)
@pytest.mark.parametrize("family", sweep(["gemma3", "qwen3_5"], quick=["gemma3"]))
def test_a_multimodal_checkpoint_is_tuned_on_text(family, flags, train, export, tmp_path):
    result = train(model_name_or_path=save_multimodal(tmp_path / family, family), **flags)
    trained = [name for name, weight in result.model.named_parameters() if weight.requires_grad]
    assert trained and not [
        name for name in trained if "vision" in name or "visual" in name or "multi_modal" in name
    ]
    if family == "qwen3_5" and isinstance(result.model, PeftModel):  # it has the published class's key names
        base = AutoModelForImageTextToText.from_pretrained(tmp_path / family)
        base.resize_token_embeddings(result.model.get_input_embeddings().weight.shape[0], mean_resizing=False)
        assert_same(PeftModel.from_pretrained(base, result.output_dir), result.model)
    else:
        assert_same(load_plain(result.output_dir), result.model)
    assert_same(load_plain(export(result)), result.model)


def test_fused_experts_stay_frozen_at_rank_0_and_may_be_named_alone(train, export, tmp_path):
    model = save_model(tmp_path / "model", "qwen3_moe")
    frozen = train(model_name_or_path=model, lora_expert_rank=0)
    assert adapted(frozen.model) == {"q_proj", "k_proj", "v_proj", "o_proj"}
    result = train(model_name_or_path=model, lora_config={"target_parameters": ["experts.down_proj"]})
    assert "experts" in adapted(result.model)
    assert_same(load_plain(export(result)), result.model)
