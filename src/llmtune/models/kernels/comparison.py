"""Compares one GPU kernel with its plain version on random inputs: the outputs and the gradients."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor, nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

from llmtune.data.batches import MIN_SHARED, pack
from llmtune.data.examples import TokenSequence
from llmtune.errors import first_line
from llmtune.models.kernels import liger
from llmtune.models.kernels.attention import PLAIN, PORTABLE, Kernel, LayerKind, Variant

logger = logging.getLogger(__name__)

# This is the difference that rounding explains, as a share of the size of what is compared.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_SEQUENCES = ([0] * MIN_SHARED + [1] * 9, [0] * MIN_SHARED + [2] * 3, [3] * 5)  # two share a prefix


def problem_of(check: Callable[[], object]) -> str | None:
    """Runs a check, and returns in words why it failed, or None."""
    try:
        check()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a kernel or a model's own code can fail in any way
        return first_line(error).rstrip(".")
    return None


def logprobs_agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    """Tells whether log-probabilities differ only by rounding."""
    if found.shape != expected.shape:
        return False
    return bool((found - expected).abs().mean() <= TOLERANCE[dtype] * expected.abs().mean().clamp(min=1))


def proven_kernels(
    kernels: Sequence[Kernel], kinds: Collection[LayerKind], device: torch.device, dtype: torch.dtype
) -> tuple[Kernel, ...]:
    """Returns the same attention kernels, each barred from the kinds of layer on which it is wrong."""
    proven, waiting = [], set(kinds)
    for kernel in kernels:
        for kind in [] if kernel in PORTABLE else list(filter(kernel.takes, waiting)):
            if problem := problem_of(partial(_check_attention, kernel, kind, device, dtype)):
                logger.warning("Not using %s for layers with %s: %s.", kernel.name, kind, problem)
                kernel = replace(kernel, barred=kernel.barred | {kind})
            else:
                waiting.remove(kind)
        proven.append(kernel)
    return tuple(proven)


def _check_attention(kernel: Kernel, kind: LayerKind, device: torch.device, dtype: torch.dtype) -> None:
    plan = pack([TokenSequence.unlabelled(ids) for ids in _SEQUENCES]).to(device).plan
    assert plan is not None
    queries, keys = sum(plan.query_lengths), sum(plan.key_lengths)
    variant = Variant(
        scale=kind.dim**-0.5,
        window=4 if "window" in kind.features else None,
        softcap=1.5 if "softcap" in kind.features else None,
        sinks=torch.linspace(0, 2, kind.heads, device=device) if "sinks" in kind.features else None,
    )
    shapes = [(queries, kind.heads, kind.dim)]
    shapes += [(keys, kind.key_heads, dim) for dim in (kind.dim, kind.value_dim)]
    fast, plain = (partial(version.run, plan=plan, variant=variant) for version in (kernel, PLAIN))
    _check(fast, plain, shapes, device, dtype)


def check_liger(name: str, width: int, device: torch.device, dtype: torch.dtype) -> None:
    """Raises if this operator of Liger's fails, or differs from transformers' code."""
    check = partial(_check, device=device, dtype=dtype)
    if name == liger.NORM:
        for fast, kind in ((liger.llama_norm, LlamaRMSNorm), (liger.gemma_norm, GemmaRMSNorm)):
            norm = kind(width)
            norm.weight = nn.Parameter(torch.linspace(0.5, 1.5, width, device=device, dtype=dtype))
            check(partial(fast, norm), norm, [(1, 32, width)])
    elif name == liger.ROPE:
        angles = torch.arange(32 * 32, device=device).view(1, 32, 32).repeat(1, 1, 2)
        tables = {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}
        stock = apply_rotary_pos_emb
        check(
            partial(liger.rope, stock, **tables), partial(stock, **tables), [(1, 4, 32, 64), (1, 2, 32, 64)]
        )
    else:
        parts = {"gate_proj": torch.clone, "up_proj": torch.cos, "down_proj": torch.clone}
        mlp = SimpleNamespace(**parts, act_fn=nn.SiLU())
        check(partial(liger.gated_mlp, mlp), partial(LlamaMLP.forward, mlp), [(1, 32, width)])


@torch.enable_grad()
def _check(
    fast: Callable[..., Tensor | Sequence[Tensor]],
    plain: Callable[..., Tensor | Sequence[Tensor]],
    shapes: Sequence[tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    results = []
    for run in (fast, plain):
        noise = torch.Generator().manual_seed(0)  # the same for both, and no draw on the run's own
        inputs = [torch.randn(shape, generator=noise).to(device, dtype).requires_grad_() for shape in shapes]
        returned = run(*inputs)
        outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        weights = [torch.randn(output.shape, generator=noise).to(output) for output in outputs]
        results.append(
            [tensor.float() for tensor in (*outputs, *torch.autograd.grad(outputs, inputs, weights))]
        )
    for found, expected in zip(*results, strict=True):
        if not (found - expected).norm() <= TOLERANCE[dtype] * expected.norm():
            raise ArithmeticError("its results differ from the plain version's")
