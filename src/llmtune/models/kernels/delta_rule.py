"""Computes the gated delta rule where fla does not run, in less time and memory than transformers' code."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

_LONGEST_CHUNK, _ALIGNMENT = 64, 16
_L2_EPSILON = 1e-6  # fla's


def normalized(states: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32).square()
    return (states * (squares + _L2_EPSILON).rsqrt()).to(states.dtype)


def chunked_delta_rule(
    query: Tensor,  # [sequences, tokens, key heads, key dim]
    key: Tensor,
    value: Tensor,  # [sequences, tokens, heads, value dim]
    g: Tensor,  # [sequences, tokens, heads]
    beta: Tensor,
    state: Tensor | None,  # [sequences, heads, key dim, value dim], in fp32
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last state. A chunk takes a few matrix products.

    Let S be the state before a chunk, c the running product of exp(g) in it, and D[i, j] = c[i] / c[j] for
    j ≤ i. The chunk's updates are U = (I + β (K Kᵀ ⊙ D) below the diagonal)⁻¹ β (V - c K S). Its outputs are
    (c Q S + (Q Kᵀ ⊙ D) U) / √(key dim), and it leaves the state c[-1] S + Kᵀ D[-1] U.
    """
    (tokens, heads), dim, dtype = value.shape[1:3], key.shape[-1], value.dtype
    count = math.ceil(tokens / _LONGEST_CHUNK)
    size = math.ceil(tokens / count / _ALIGNMENT) * _ALIGNMENT

    def in_chunks(states: Tensor) -> Tensor:
        """Returns [chunks, sequences, heads, size, dim]."""
        if states.shape[2] < heads:
            states = states.repeat_interleave(heads // states.shape[2], dim=2)
        padded = pad(states, (0, 0, 0, 0, 0, count * size - tokens))
        return padded.unflatten(1, (count, size)).permute(1, 0, 3, 2, 4).contiguous()

    with torch.autocast(value.device.type, enabled=False):
        query, key, value = (in_chunks(states.to(dtype)) for states in (query, key, value))
        beta, log_decay = in_chunks(beta.float()[..., None]), in_chunks(g.float()[..., None]).cumsum(-2)
        is_later = torch.ones(size, size, dtype=torch.bool, device=g.device).triu(1)
        decays = (log_decay - log_decay.mT).masked_fill(is_later, -math.inf).exp()
        solver = (_Inverse.apply((key @ key.mT) * decays * beta) * beta.mT).to(dtype)
        weights = ((query @ key.mT) * decays * dim**-0.5).to(dtype)
        from_start, to_end = log_decay.exp(), (log_decay[..., -1:, :] - log_decay).exp().to(dtype)

        outputs = []
        for q, k, v, solve, attend, decay, rest in zip(
            query, key, value, solver, weights, from_start, to_end, strict=True
        ):
            if state is None:
                updates = solve @ v
                outputs.append(attend @ updates)
                state = (k.mT @ (updates * rest)).float()
                continue
            rounded = state.to(dtype)
            updates = solve @ v.addcmul(k @ rounded, decay.to(dtype), value=-1)
            outputs.append((attend @ updates).addcmul(q @ rounded, (decay * dim**-0.5).to(dtype)))
            state = (k.mT @ (updates * rest)).addcmul(state, decay[..., -1:, :])
    assert state is not None
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)[:, :tokens], state


class _Inverse(torch.autograd.Function):
    """Inverts I plus what a matrix has below its diagonal. The backward pass then needs no solver."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor) -> Tensor:
        identity = torch.eye(matrix.shape[-1], device=matrix.device)
        inverse = torch.linalg.solve_triangular(matrix, identity, upper=False, unitriangular=True)
        ctx.save_for_backward(inverse)
        return inverse

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (inverse,) = ctx.saved_tensors
        return (inverse.mT @ gradient @ inverse.mT).tril_(-1).neg_()
