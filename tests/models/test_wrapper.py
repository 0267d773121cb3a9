"""The packed path and its padded fallback, held against stock transformers."""

from dataclasses import replace

import pytest
import torch

from forest import FOREST, SEQUENCES, example, gradients, notices, probed, score, tokens
from llmtune import UsageError
from llmtune.distributed.precision import Precision, cast
from llmtune.models.router import router_weight
from reference import curve, mean_loss
from tiny import CANNOT_PACK, FAMILIES, make_model, save_model


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_equal_stock(family, pack, caplog):
    model = make_model(family)
    expected = mean_loss(model, SEQUENCES)
    expected_gradients = gradients(model, expected)

    wrapper, path = probed(model, pack=pack)
    loss = -score(wrapper, FOREST).logprobs.mean()

    assert path.startswith("packed" if pack and family not in CANNOT_PACK else "padded")
    assert ("Padding instead of packing" in caplog.text) == (pack and family in CANNOT_PACK)
    assert wrapper.paths.chunked_head
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(gradients(model, loss), expected_gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", ["llama", "lfm2", "qwen3_next"])
def test_a_sample_ignores_its_neighbour(family):
    model, _ = probed(make_model(family))
    unshared = example(tokens(15, 1), 1)
    alone = score(model, [unshared]).logprobs
    for seed in range(3):
        beside = score(model, [example(tokens(20, seed + 10), 1), unshared]).logprobs[-unshared.targets :]
        torch.testing.assert_close(beside, alone, atol=1e-5, rtol=0)


def test_the_probe_finds_a_leak_that_the_config_does_not_declare(caplog):
    model = make_model()

    def mix_in_the_previous_token(module, args, output):
        return output + 1e-6 * torch.nn.functional.pad(output, (0, 0, 1, -1))

    model.model.layers[0].mlp.register_forward_hook(mix_in_the_previous_token)
    assert probed(model)[1] == "padded, with the model's eager attention"
    assert "influence each other" in caplog.text


def test_logits_that_the_chunked_head_cannot_give_come_from_the_model(caplog):
    model = make_model()
    model.lm_head.register_forward_hook(lambda module, args, output: output * 3)
    wrapper, _ = probed(model)
    assert "cannot run in chunks" in caplog.text
    torch.testing.assert_close(-score(wrapper, FOREST).logprobs.mean(), mean_loss(model, SEQUENCES))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in CANNOT_PACK])
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.float16, marks=pytest.mark.cuda),
    ],
)
def test_sixteen_bits_stay_packed_and_near_fp32(family, device, dtype, caplog):
    model = make_model(family)
    expected = mean_loss(model, SEQUENCES)
    expected_gradient = gradients(model, expected)
    cast(model.to(device).parameters(), dtype)
    precision = Precision(dtype, dtype)
    wrapper, path = probed(model, precision)
    with precision.autocast(model.device):
        logprobs = score(wrapper, FOREST).logprobs
    gradient = gradients(model, -logprobs.mean())

    assert path.startswith("packed") and not notices(caplog)
    assert logprobs.dtype == torch.float32
    assert -logprobs.mean().item() == pytest.approx(expected.item(), rel=1e-2)
    ours, stock = (
        torch.cat([gradients[name].flatten().float().cpu() for name in gradient])
        for gradients in (gradient, expected_gradient)
    )
    assert torch.cosine_similarity(ours, stock, dim=0) > 0.97


def test_the_head_sees_no_unlabelled_position_and_shared_tokens_run_once():
    model, _ = probed(make_model())
    seen = {}
    for name in ("model.embed_tokens", "lm_head"):
        model.lm.get_submodule(name).register_forward_hook(
            lambda module, args, output, name=name: seen.update({name: output.shape[1]})
        )
    score(model, FOREST)
    assert seen == {"model.embed_tokens": 12 + 9 + 7 + 11 + 4 + 19 + 2, "lm_head": 0}


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_the_router_loss_is_the_one_that_transformers_adds_to_each_sequence_alone(family, pack):
    model = make_model(family, router_aux_loss_coef=0.5).train()
    counts = [tree.targets for tree in FOREST]
    expected = sum(
        count * model(torch.tensor([ids]), labels=torch.tensor([labels]), output_router_logits=True).loss
        for count, (ids, labels) in zip(counts, SEQUENCES, strict=True)
    ) / sum(counts)
    expected_gradients = gradients(model, expected)
    wrapper = probed(model, pack=pack)[0].variant(router_weight=router_weight(model, "auto", True))
    output = score(wrapper, FOREST)
    loss = -output.logprobs.mean() + output.router_loss(FOREST, counts) / sum(counts)
    assert output.router_losses.min() > 0.1
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(gradients(model, loss), expected_gradients, atol=2e-5, rtol=1e-3)


def test_a_pooled_router_loss_is_the_one_that_transformers_adds_to_a_padded_batch():
    model = make_model("qwen3_moe").train()
    wrapper = probed(model, pack=False)[0].variant(router_weight=1.0, pools_router_loss=True)
    batch = wrapper.collate(FOREST)
    stock = model(batch.input_ids, attention_mask=batch.attention_mask, output_router_logits=True)
    torch.testing.assert_close(score(wrapper, FOREST).router_losses, stock.aux_loss.expand(len(FOREST)))


def test_a_router_loss_with_another_formula_is_refused():
    model = make_model("qwen3_moe")
    model.register_forward_hook(lambda _, __, output: replace(output, aux_loss=output.aux_loss * 2))
    with pytest.raises(UsageError, match=r"another formula\. Add --moe_aux_loss_coef 0"):
        router_weight(model, "auto", True)
    assert router_weight(model, 0, True) == 0


def test_the_model_is_stock_again_after_a_pass():
    model = make_model()
    batch = {"input_ids": torch.tensor([[9, 9, 5, 6]]), "attention_mask": torch.tensor([[0, 0, 1, 1]])}
    before = model(**batch).logits
    score(probed(model)[0], FOREST)
    torch.testing.assert_close(model(**batch).logits, before)


def test_a_prefix_on_a_mixture_of_experts_trains_without_the_router_loss(train, tmp_path, caplog):
    flags = {"model_name_or_path": save_model(tmp_path / "experts", "qwen3_moe"), "finetuning_type": "prefix"}
    assert curve(train(moe_aux_loss_coef="config", **flags).history, "grad_norm")[0] > 0
    assert "without the model's router loss" in caplog.text
    with pytest.raises(UsageError, match="--moe_aux_loss_coef cannot go with"):
        train(moe_aux_loss_coef=0.1, **flags)
