"""Runs the CUDA branches on tensors that have a device, a type and a shape, but no values.

That catches a wrong device, type or signature. Reading a value raises, so it also catches a wait for the GPU.
"""

import copy
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from llmtune.distributed.precision import Precision, cast
from llmtune.generation.cuda_graph import ReplayedCache
from llmtune.generation.sampling import PartialCompletion
from llmtune.generation.scheduler import Scheduler
from llmtune.models.kernels import paged_attention
from llmtune.models.kernels.attention import SDPA, TORCH_FLASH
from llmtune.training.loss import LossSums
from llmtune.training.trainer import Trainer
from tiny import PAIRS

pytestmark = pytest.mark.skipif(
    not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch: make test-fake-cuda"
)
CUDA = torch.device("cuda", 0)


@pytest.fixture
def pinned(monkeypatch):
    """The shapes of the tensors that were pinned, which a machine without a GPU cannot really do."""
    shapes = []
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: shapes.append(tensor.shape) or tensor)
    return shapes


@contextmanager
def fake_mode(**options):
    """Autocast would switch itself off if it saw that there is no GPU."""
    with (
        FakeTensorMode(**options),
        patch("torch.cuda.amp.common.amp_definitely_not_available", lambda: False),
        patch("torch.cuda.is_bf16_supported", lambda: True),
    ):
        yield


def on_fake_gpu(model, kernel):
    """Call it under the fake mode, on a copy that was made outside."""
    for module in model.modules():
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            fake = torch.empty(tensor.shape, dtype=tensor.dtype, device=CUDA)
            is_weight = isinstance(tensor, torch.nn.Parameter)
            setattr(module, name, torch.nn.Parameter(fake, tensor.requires_grad) if is_weight else fake)
    model.placement = replace(
        model.placement, device=CUDA, precision=Precision(torch.bfloat16, torch.float32)
    )
    model.paths = replace(
        model.paths, kernels=(kernel,), chunked_head=None
    )  # a Triton kernel needs real memory
    return model


def on_fake_host(example):
    """A trajectory holds tensors, which start on the CPU."""
    tensors = {name: value for name, value in vars(example).items() if torch.is_tensor(value)}
    return replace(
        example, **{name: torch.empty(tensor.shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    )


def in_bf16(model):
    twin = copy.deepcopy(model)
    cast((weight for weight in twin.parameters() if not weight.requires_grad), torch.bfloat16)
    return twin


@pytest.mark.parametrize("kernel", [TORCH_FLASH, SDPA], ids=lambda kernel: kernel.name)
@pytest.mark.parametrize("stage", ["sft", "rm", "dpo", "ppo", "grpo"])
def test_a_stages_loss_stays_on_the_gpu(stage, kernel, train, pinned, monkeypatch):
    seen, train_step = [], Trainer.train_step

    def keep(trainer, batch):
        seen.append(
            (trainer.stage, in_bf16(trainer.model), [part for example in batch for part in example.parts()])
        )
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", keep)
    online = {
        "max_new_tokens": 4,
        "reward_function": lambda completions: list(map(len, map(str, completions))),
    }
    flags = {"rm": {"dataset": PAIRS}, "dpo": {"dataset": PAIRS, "pref_loss": "ipo"}, "sft": {}}
    train(stage=stage, max_steps=1, **flags.get(stage, online))
    ((trained, model, examples),), sums = seen, LossSums()
    with fake_mode(), on_fake_gpu(model, kernel).fast_paths():
        examples = list(map(on_fake_host, examples))
        output = model(model.collate(examples))
        loss = trained.loss(output, examples)
        sums.add(examples, output.detach(), loss, 1, loss.value)
        assert sums.objective.device == CUDA and loss.value.dtype == torch.float32
    assert loss.value.requires_grad and len(pinned) >= 7


@pytest.mark.parametrize("kernel", ["BlockTable", "FlashByPage", "Portable"])
def test_a_replayed_step_reads_nothing_on_the_host(kernel, train, pinned, monkeypatch):
    if kernel == "BlockTable" and torch.__version__ < "2.13":
        pytest.skip("this torch takes no block table")
    monkeypatch.setattr(
        "llmtune.models.kernels.cached_attention.proven_flash_kernel",
        lambda *_: getattr(paged_attention, kernel),
    )
    for name in (
        "get_sync_debug_mode",
        "set_sync_debug_mode",
    ):  # they need a driver, and a fake read raises anyway
        monkeypatch.setattr(torch.cuda, name, lambda *_: 0)

    models = []
    monkeypatch.setattr("llmtune.training.run.assert_finite", lambda trainer: models.append(trainer.model))
    train(max_steps=1)
    model = in_bf16(models[0]).eval()
    with torch.no_grad(), fake_mode(allow_non_fake_inputs=True):
        wrapper = on_fake_gpu(model, TORCH_FLASH)
        with wrapper.fast_paths(), wrapper.autocast():
            completions = [PartialCompletion(ids, 2, (), 0) for ids in ([5, 6, 7], [8, 9])]
            completions[0].limit, seen = 1, []

            def add_tokens(going, prediction):
                seen.append(prediction.logits)
                for sequence in going:
                    sequence.ids.append(4)

            ReplayedCache(wrapper, Scheduler(completions, 2, 256, 8), micro_batch_tokens=64).run(add_tokens)
    assert [(tensor.device, tensor.dtype, len(tensor)) for tensor in seen] == [
        (CUDA, torch.bfloat16, n) for n in (2, 1)
    ]
