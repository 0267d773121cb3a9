"""Lets linear attention, state-space layers and short convolutions take packed micro-batches.

transformers computes them with a few functions of each model's source file, which run the kernels of fla,
mamba_ssm and causal_conv1d where those are installed. For a pass, llmtune puts its own in front of these.
They hand the work to the `Recurrence` that the model was called with, which knows where sequences start.
"""

import inspect
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.nn.functional import conv2d, softplus
from transformers import PreTrainedModel
from transformers.activations import ACT2FN
from transformers.utils.import_utils import is_flash_linear_attention_available

from llmtune.models.families import quirks_of
from llmtune.models.kernels.delta_rule import chunked_delta_rule, normalized

Convolution = Callable[
    [Tensor], Tensor
]  # [sequences, reach + tokens, channels] to [sequences, tokens, channels]


class Scan(Protocol):
    """A recurrence with a state [heads, ...] for each sequence. Inputs of zeros leave the state as it is."""

    @property
    def takes_bounds(self) -> bool:
        """Tells whether `run` takes sequences that lie end to end."""

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, **bounds: Tensor) -> tuple[Tensor, Tensor]:
        """Takes inputs [sequences, tokens, ...], and returns their outputs and the last states."""

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """Takes one token [sequences, ...] of each sequence, and changes the states in place."""


class Recurrence(Protocol):
    """Travels to every recurrent layer as a keyword. Its methods take and return states [tokens, ...]."""

    def convolve(self, convolution: Convolution, inputs: Tensor, reach: int) -> Tensor:
        """An output depends on its token and on the `reach` tokens before it."""

    def scan(self, scan: Scan, inputs: Sequence[Tensor]) -> Tensor: ...


@dataclass
class DeltaRule:
    """The gated delta rule (Yang et al., 2024, arXiv:2412.06464), with a state S [heads, key dim, value dim].

    S ← exp(g) S,  S ← S + β k (v - Sᵀk)ᵀ,  output = Sᵀq / √(key dim)

    The inputs are q, k, v, g and β. g has a number for each head, or in Kimi's layers for each row of S.
    """

    kernel: Callable[..., tuple[Tensor, Tensor]]
    normalizes: bool  # q and k, to length 1
    takes_bounds: bool  # it does if the kernel is fla's

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, **bounds: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, g, beta = inputs
        if not self.takes_bounds and g.shape == beta.shape:
            query, key = (normalized(query), normalized(key)) if self.normalizes else (query, key)
            return chunked_delta_rule(query, key, value, g, beta, state)
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": self.normalizes}
        return self.kernel(query, key, value, g=g, beta=beta, initial_state=state, **options, **bounds)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        """fla's step cannot work in place, and a decoding step's time goes into moving the states."""
        query, key, value, g, beta = (states.float() for states in inputs)
        pair = torch.stack([query, key], dim=2)  # so that one product reads the state for both
        pair = normalized(pair) if self.normalizes else pair
        pair = pair.repeat_interleave(value.shape[1] // key.shape[1], dim=1)
        query, key = pair.unbind(2)
        state.mul_(g.exp().view(*g.shape[:2], -1, 1))
        with torch.autocast(state.device.type, enabled=False):
            by_query, by_key = (pair @ state).unbind(2)
        update = beta[..., None] * (value - by_key)
        state.addcmul_(key[..., None], update[:, :, None])
        output = by_query.addcmul((query * key).sum(-1, keepdim=True), update)
        return (output * key.shape[-1] ** -0.5).to(inputs[0].dtype)


@dataclass
class StateSpace:
    """Mamba-2 (Dao and Gu, 2024, arXiv:2405.21060), with a state S [heads, head dim, state size].

    S ← exp(Δ A) S + Δ x Bᵀ,  output = S C + D x

    The inputs are x, Δ, B and C. A and D have a number for each head.
    """

    kernel: Callable[..., tuple[Tensor, Tensor]]
    step_kernel: Callable[..., Tensor]
    A: Tensor
    D: Tensor
    chunk_size: int
    takes_bounds = False  # mamba_ssm's `seq_idx` gives no sequence a first state of its own

    def run(self, inputs: Sequence[Tensor], state: Tensor | None, **_: Tensor) -> tuple[Tensor, Tensor]:
        x, delta, b, c = inputs
        options = {"chunk_size": self.chunk_size, "D": self.D, "return_final_states": True}
        return self.kernel(x, delta, self.A, b, c, initial_states=state, **options)

    def step(self, inputs: Sequence[Tensor], state: Tensor) -> Tensor:
        x, delta, b, c = inputs
        # The kernel wants a number for each channel, and a bias, and sees by the strides that they repeat.
        decay = self.A[:, None, None].expand(state.shape[1:])
        skip, bias = (weight[:, None].expand(x.shape[1:]) for weight in (self.D, torch.zeros_like(self.A)))
        return self.step_kernel(state, x, delta[..., None].expand_as(x), decay, b, c, skip, dt_bias=bias)


@dataclass
class _Replacement:
    """Stands in for one of a source file's functions. Its methods take that function's arguments."""

    stock: Callable[..., Any]
    method: str
    source: ModuleType
    has_fla: bool

    def __call__(self, *arguments: Any, recurrence: Recurrence | None = None, **keywords: Any) -> Any:
        if recurrence is None:
            return self.stock(*arguments, **keywords)
        return getattr(self, self.method)(recurrence, *arguments, **keywords)

    def convolve(
        self,
        recurrence: Recurrence,
        inputs: Tensor,  # [1, channels, tokens]
        weight: Tensor,  # [channels, width]
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> Tensor:
        reach = (weight.shape[-1] - 1) * dilation

        def convolution(states: Tensor) -> Tensor:
            if not states.is_cpu:
                return self.stock(states.mT, weight, bias, activation=activation, dilation=dilation).mT[
                    :, reach:
                ]
            # conv1d would move the channels to the front, which takes longer than the convolution.
            image = states.to(weight.dtype).mT[:, :, None]
            output = conv2d(image, weight[:, None, None], bias, dilation=dilation, groups=len(weight))[
                :, :, 0
            ].mT
            return (ACT2FN[activation](output) if activation else output).to(states.dtype)

        return recurrence.convolve(convolution, inputs[0].T, reach).T[None]

    def delta_rule(
        self,
        recurrence: Recurrence,
        *query_key_value: Tensor,
        g: Tensor,
        beta: Tensor,
        use_qk_l2norm_in_kernel: bool = False,
        **_: Any,
    ) -> tuple[Tensor, None]:
        rule = DeltaRule(self.stock, use_qk_l2norm_in_kernel, takes_bounds=self.has_fla)
        return recurrence.scan(rule, [states[0] for states in (*query_key_value, g, beta)])[None], None

    def state_space(
        self,
        recurrence: Recurrence,
        *arguments: Tensor,
        chunk_size: int,
        D: Tensor,
        dt_bias: Tensor,
        dt_limit: Sequence[float] = (0.0, math.inf),
        **_: Any,
    ) -> Tensor:
        x, dt, decay, b, c = arguments
        delta = softplus(dt.float() + dt_bias).clamp(*dt_limit)  # outside the kernel, so padding gets none
        scan = StateSpace(self.stock, self.source.mamba2_selective_state_update, decay, D, chunk_size)
        return recurrence.scan(scan, [states[0] for states in (x, delta, b, c)])[None]

    def decline(self, *_: object, **__: object) -> None:
        """Makes a layer call its convolution and its scan apart, as it does without mamba_ssm."""


_CONVOLUTION, _FIRST_MAMBA = "causal_conv1d_fn", "mamba_selective_scan"
_METHODS = {
    _CONVOLUTION: "convolve",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_chunk_scan": "state_space",
    "mamba2_split_conv1d_scan_combined": "decline",
}


class RecurrentLayers:
    """Finds a model's recurrent layers, each of which has a short convolution."""

    def __init__(self, model: PreTrainedModel | PeftModel) -> None:
        modules = model.modules() if quirks_of(model.config).has_recurrent_layers else ()
        kinds = {type(module) for module in modules if _has_convolution(module)}
        self.sources = {sys.modules[kind.__module__] for kind in kinds}
        is_installed = is_flash_linear_attention_available() or getattr(model, "use_kernels", False)
        self.has_fla = is_installed and model.device.type == "cuda"
        # The first Mamba's scan takes no state to start from, and older code drops our keyword.
        self.can_pack = (
            bool(kinds)
            and not any(hasattr(source, _FIRST_MAMBA) for source in self.sources)
            and all(inspect.getfullargspec(inspect.unwrap(kind.forward)).varkw for kind in kinds)
        )

    @contextmanager
    def packed(self) -> Iterator[None]:
        stock = {
            (source, name): function
            for source in self.sources
            for name in _METHODS
            # A critic runs inside the policy's pass, which may have replaced the same functions.
            if (function := getattr(source, name, None)) and not isinstance(function, _Replacement)
        }
        for (source, name), function in stock.items():
            setattr(source, name, _Replacement(function, _METHODS[name], source, self.has_fla))
        try:
            yield
        finally:
            for (source, name), function in stock.items():
                setattr(source, name, function)


def _has_convolution(module: nn.Module) -> bool:
    source = sys.modules.get(type(module).__module__)
    return hasattr(source, _CONVOLUTION) and any(isinstance(child, nn.Conv1d) for child in module.children())
