"""The choice of kernel, and shifted sparse attention against stock transformers under a dense mask."""

import math

import pytest
import torch

from llmtune import UsageError
from reference import curve, load_plain
from tiny import PAIRS, save_model


@pytest.mark.parametrize(
    ("implementation", "kernel", "stock"),
    [
        ("auto", "SDPA", "sdpa"),
        ("sdpa", "SDPA", "sdpa"),
        ("disabled", "plain", "eager"),
        (False, "plain", "eager"),
    ],
)
def test_the_kernel_that_is_asked_for_runs_and_is_named(implementation, kernel, stock, train, capsys):
    result = train(flash_attn=implementation)
    assert f"packed, with {kernel}" in capsys.readouterr().out
    assert result.model.config._attn_implementation == stock
    assert curve(result.history) == pytest.approx(curve(train(packing=False).history), abs=1e-4)


@pytest.mark.parametrize("implementation", ["fa2", True, "true"])
def test_a_kernel_that_is_absent_gives_the_remedy(implementation, train):
    with pytest.raises(UsageError, match=r"needs a CUDA GPU.*pip install flash-attn"):
        train(flash_attn=implementation, model_name_or_path="never/looked-for")


@pytest.mark.cuda
@pytest.mark.parametrize("shift", [False, True])
def test_flash_attention_keeps_the_curve(shift, train):
    pytest.importorskip("flash_attn")
    flash = train(flash_attn="fa2", use_cpu=False, bf16=True, shift_attn=shift)
    assert curve(flash.history) == pytest.approx(curve(train(shift_attn=shift).history), rel=2e-2)


def shifted_mask(length, heads):
    size, places = math.ceil(length / 4), torch.arange(length)
    groups = [places // size if head < heads / 2 else (places - size // 2) // size for head in range(heads)]
    seen = torch.stack([(group[:, None] == group).tril() for group in groups])
    return torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)[None]


@pytest.mark.parametrize(("heads", "key_heads"), [(4, 2), (4, 1), (1, 1)])
def test_shifted_attention_trains_within_groups_and_evaluates_in_full(
    heads, key_heads, train, dump, chats, tmp_path
):
    model = save_model(tmp_path / "model", num_attention_heads=heads, num_key_value_heads=key_heads)
    flags = {"model_name_or_path": model, "per_device_train_batch_size": 8, "finetuning_type": "full"}
    flags |= {
        "eval_dataset": chats,
        "eval_on_start": True,
        "max_grad_norm": 0,
        "optim": "sgd",
        "learning_rate": 1,
    }
    result, stock = train(shift_attn=True, **flags), load_plain(model, attn_implementation="eager")
    lines = [{name: torch.tensor([line[name]]) for name in ("input_ids", "labels")} for line in dump(chats)]
    count = sum((line["labels"] != -100).sum() for line in lines)
    masks = [shifted_mask(line["labels"].shape[1], heads) for line in lines]
    loss = sum(
        stock(**line, attention_mask=mask, num_items_in_batch=count).loss
        for line, mask in zip(lines, masks, strict=True)
    )
    full = sum(stock(**line, num_items_in_batch=count).loss for line in lines)
    assert curve(result.history) == pytest.approx([loss.item()], abs=1e-4)
    assert curve(result.history, "eval_loss")[0] == pytest.approx(full.item(), abs=1e-4) != loss.item()
    loss.backward()
    for before, after in zip(stock.parameters(), result.model.parameters(), strict=True):
        torch.testing.assert_close(before - after, before.grad, atol=1e-5, rtol=0)


def test_shifted_attention_in_the_other_stages(train, ppo, tmp_path):
    for flags in ({"stage": "pt", "dataset": [{"text": str(PAIRS)}]}, {"stage": "rm", "dataset": PAIRS}):
        shifted, full = (
            curve(train(**flags, shift_attn=shift).history, "grad_norm") for shift in (True, False)
        )
        assert shifted != pytest.approx(full, rel=1e-3)
    with pytest.raises(UsageError, match="scored as they were sampled"):
        ppo(shift_attn=True)
    with pytest.raises(UsageError, match="--shift_attn needs packing"):
        train(model_name_or_path=save_model(tmp_path / "alibi", "bloom"), shift_attn=True)
