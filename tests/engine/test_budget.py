import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig

from llmtune.engine import budget
from llmtune.models.placement import Placement
from llmtune.models.precision import Precision
from llmtune.models.scorer import Scorer
from tiny import chat


@pytest.fixture
def plan(monkeypatch):
    """For a frozen 7B model in bf16, on a GPU with this many GiB."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16).requires_grad_(False)

    def run(gibibytes, longest, asked=None):
        monkeypatch.setattr(budget, "device_memory", lambda device: gibibytes * 2**30)
        precision = Precision(torch.bfloat16, torch.float32)
        return budget.plan_memory(
            Scorer(model, Placement(torch.device("cuda"), precision)), [], longest, asked, budget.Shares()
        )

    return run


def test_more_memory_gives_longer_rows(plan):
    assert 256 < plan(24, 256)[0] < plan(80, 256)[0]


def test_checkpointing_starts_when_one_sequence_would_not_fit(plan):
    assert [plan(24, longest)[1] for longest in (256, 4096)] == [False, True]
    assert plan(24, 4096, asked=False) == (4096, False)


def test_a_long_shared_prefix_is_computed_once_a_step(train):
    rows, sizes = [chat(f"Row {n}?", "Yes.", system="Mind the tide. " * 60) for n in range(8)], []
    with torch.nn.modules.module.register_module_forward_pre_hook(
        lambda module, args: sizes.append(args[0].numel()) if isinstance(module, torch.nn.Embedding) else None
    ):
        train(dataset=rows, per_device_train_batch_size=8)
    assert sum(size > 500 for size in sizes) == 1


def test_checkpointing_starts_when_a_pair_would_not_fit(train, monkeypatch):
    monkeypatch.setattr(
        budget, "bytes_per_token", lambda config, precision, recomputes: 1 if recomputes else 10**9
    )
    monkeypatch.setattr(budget, "device_memory", lambda device: 10**12)  # room for 600 tokens
    long, found = "~" * 400, []
    for prompt, chosen, rejected in ((long, "Yes.", "No."), ("Well?", "a" + long, "b" + long)):
        run = train(
            stage="rm", dataset=[{"prompt": prompt, "chosen": chosen, "rejected": rejected}]
        ).output_dir
        found.append(yaml.safe_load((run / "llmtune.yaml").read_text())["activation_checkpointing"])
    assert found == [False, True]
