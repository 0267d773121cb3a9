import pytest
import torch

from llmtune.models.kernels.logprobs import FrozenHeadLogProbs


@pytest.mark.parametrize("width", [1, 7, 64])
@pytest.mark.parametrize(("scale", "has_bias"), [(1.0, False), (0.3, True), (40.0, True)])
def test_it_equals_log_softmax(width, scale, has_bias):
    torch.manual_seed(0)
    hidden, weight = torch.randn(30, 8, requires_grad=True), torch.randn(50, 8)
    bias = torch.randn(50) if has_bias else None
    logits = scale * torch.nn.functional.linear(hidden, weight, bias)
    targets = torch.cat([logits[:10].argmax(1), torch.tensor([0, 49]), torch.randint(50, (18,))])
    expected = logits.log_softmax(1)[range(30), targets]
    logprobs, is_top = FrozenHeadLogProbs.apply(hidden, weight, bias, targets, scale, width)
    weights = torch.randn(30)
    ours, plain = ([output, *torch.autograd.grad(output, hidden, weights)] for output in (logprobs, expected))
    torch.testing.assert_close(ours, plain, atol=1e-5 * max(scale, 1), rtol=1e-4)
    assert is_top.equal(logits.argmax(1) == targets)


def test_a_sure_tokens_small_gradient_survives_bf16():
    torch.manual_seed(0)
    weight = torch.randn(50, 64).bfloat16()
    hidden, target = (weight[:1].float() / 4).requires_grad_(), torch.tensor([0])
    expected = (hidden.double() @ weight.double().T).log_softmax(1)[0, 0]
    with torch.autocast("cpu", torch.bfloat16):
        logprobs, _ = FrozenHeadLogProbs.apply(hidden, weight, None, target, 1.0, 16)
    ours, exact = (torch.autograd.grad(output, hidden)[0] for output in (logprobs, expected))
    assert expected > -1e-3
    assert (ours - exact).norm() < 0.1 * exact.norm()
