import pytest
import torch
from peft import PeftModel
from transformers import BitsAndBytesConfig

import llmtune
from llmtune import UsageError
from reference import assert_same, curve, load_plain, logits, mean_loss
from tiny import make_tokenizer, save_model

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
KINDS = [
    ({"quantization_bit": 4}, NF4),
    (
        {"quantization_bit": 4, "quantization_type": "fp4", "double_quantization": False},
        {"load_in_4bit": True},
    ),
    ({"quantization_bit": 8}, {"load_in_8bit": True}),
]


def stock(folder, settings=NF4):
    model = load_plain(folder, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu")
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # that kernel needs larger layers
    return model


class Counts(llmtune.Callback):
    def on_parameters(self, counts):
        self.counts = counts


@pytest.mark.parametrize(("flags", "keywords"), KINDS, ids=["nf4", "fp4", "int8"])
def test_the_loss_is_that_of_the_stock_quantized_model(flags, keywords, train, dump, chats, chat_model):
    seen, plain = Counts(), Counts()
    result = train([seen], per_device_train_batch_size=8, num_train_epochs=3, **flags)
    sequences = [(line["input_ids"], line["labels"]) for line in dump(chats)]
    first, _, last = curve(result.history)
    tolerance = 1e-2 if flags["quantization_bit"] == 8 else 1e-4
    assert (
        last < first == pytest.approx(mean_loss(stock(chat_model, keywords), sequences).item(), abs=tolerance)
    )
    assert_same(stock(result.output_dir, keywords), result.model)
    train([plain])
    assert seen.counts == plain.counts


@pytest.mark.cuda
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_run_trains_and_exports_on_a_gpu(bits, train, export):
    result = train(quantization_bit=bits, use_cpu=False, bf16=None, num_train_epochs=3)
    assert {weight.device.type for weight in result.model.parameters()} == {"cuda"}
    assert curve(result.history)[-1] < curve(result.history)[0]
    assert_same(load_plain(export(result, export_device="cuda")), result.model, atol=0.3)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_merge_keeps_the_tuning(family, train, export, tmp_path):
    model = save_model(tmp_path / family, family)
    result = train(model_name_or_path=model, quantization_bit=4, learning_rate=1e-3)
    assert not torch.allclose(logits(result.model), logits(stock(model)), atol=1e-2)
    merged = load_plain(export(result))
    assert not hasattr(merged.config, "quantization_config")
    assert_same(merged, result.model)
    on_original = PeftModel.from_pretrained(load_plain(model), result.output_dir)
    assert_same(load_plain(export(result, merge_into="original")), on_original)


@pytest.mark.parametrize(
    "flags",
    [
        {"quantization_bit": 8},
        {"quantization_bit": 4, "bf16": True},
        {"quantization_bit": 4, "use_dora": True},
    ],
    ids=str,
)
def test_other_quantized_runs_export(flags, train, export):
    result = train(**flags)
    assert_same(load_plain(export(result)), result.model, atol=0.15)


@pytest.mark.parametrize("first", [{}, {"use_dora": True}], ids=str)
def test_quantization_travels_through_every_stage_on_one_copy(first, chain):
    *_, ppo = results = chain({"quantization_bit": 4, **first})
    assert all(result.model.is_loaded_in_4bit for result in results)
    assert "on the policy's weights" in (ppo.output_dir / "README.md").read_text()
    assert_same(stock(ppo.output_dir), ppo.model)


def test_ppo_runs_in_eight_bits_with_a_separate_critic(ppo):
    result = ppo(quantization_bit=8, reward_model_quantization_bit=8, critic="separate", max_steps=2)
    assert (
        result.history[0]["kl"] == 0
        and "on the policy's weights" in (result.output_dir / "README.md").read_text()
    )


def test_a_checkpoint_that_is_quantized_takes_lora(train, export, chat_model, tmp_path):
    stock(chat_model).save_pretrained(tmp_path / "stored")
    make_tokenizer().save_pretrained(tmp_path / "stored")
    expected = curve(train(quantization_bit=4).history)
    result = train(model_name_or_path=tmp_path / "stored")
    assert curve(result.history) == pytest.approx(expected)
    assert curve(train(model_name_or_path=stock(chat_model)).history) == pytest.approx(expected)
    assert_same(load_plain(export(result)), result.model)
    with pytest.raises(UsageError, match="is stored quantized"):
        train(model_name_or_path=tmp_path / "stored", quantization_bit=8)
    with pytest.raises(UsageError, match="cannot train quantized weights"):
        train(model_name_or_path=tmp_path / "stored", finetuning_type="full")


def test_whole_weights_are_trained_only_unquantized(train):
    run = train(quantization_bit=4).output_dir
    for flags in (
        {"quantization_bit": 4, "finetuning_type": "freeze"},
        {"model_name_or_path": run, "finetuning_type": "full"},
    ):
        with pytest.raises(UsageError, match="cannot train quantized weights"):
            train(**flags)
    with pytest.raises(UsageError, match="merging it into quantized weights would erase it"):
        train(model_name_or_path=run, use_dora=True)
    unquantized = train(model_name_or_path=run, finetuning_type="full", quantization_bit=0, learning_rate=0)
    assert_same(unquantized.model, load_plain(run))


@pytest.mark.parametrize("upcast", [False, True])
def test_norms_can_stay_in_fp32(upcast, train):
    model = train(quantization_bit=4, bf16=True, upcast_layernorm=upcast).model
    assert {weight.dtype for name, weight in model.named_parameters() if "norm" in name} == {
        torch.float32 if upcast else torch.bfloat16
    }
    assert {layer.compute_dtype for layer in model.modules() if "compute_dtype" in vars(layer)} == {
        torch.bfloat16
    }


def test_repeating_the_bits_keeps_a_runs_kind(train):
    first = train(quantization_bit=4, quantization_type="fp4")
    assert_same(
        train(model_name_or_path=first.output_dir, quantization_bit=4, learning_rate=0).model, first.model
    )
