"""Each stage's loss in stock transformers and peft, one sequence at a time."""

import statistics
from collections.abc import Iterator

import torch
from peft import PeftModel
from torch import Tensor
from torch.nn.functional import logsigmoid

from harness import synthetic

BETA, TEMPERATURE = 0.1, 0.2


def logprobs(model: PeftModel, prompt: list[int], completion: list[int], temperature: float = 1.0) -> Tensor:
    """Returns the log-probabilities [completion, vocabulary] with which each of its tokens is predicted."""
    ids = torch.tensor([prompt + completion[:-1]], device=model.device)
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=len(completion)).logits[0]
    return (logits.float() / temperature).log_softmax(-1)


def token_logprobs(
    model: PeftModel, prompt: list[int], completion: list[int], temperature: float = 1.0
) -> Tensor:
    return logprobs(model, prompt, completion, temperature)[range(len(completion)), completion]


def next_token(model: PeftModel, sequences: list[tuple[list[int], list[int]]]) -> Iterator[Tensor]:
    """Like the other losses here, it yields parts that add up to the step's loss."""
    count = sum(len(completion) for _, completion in sequences)
    return (-token_logprobs(model, *sequence).sum() / count for sequence in sequences)


def rm(model: PeftModel, records: list[dict], head: Tensor) -> Iterator[Tensor]:
    def score(ids: list[int]) -> Tensor:
        states = model.get_decoder()(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
        return (states.last_hidden_state[0, -1].float() * head).sum()

    for record in records:
        chosen, rejected = (
            score(synthetic.prompt_ids(record) + ids) for ids in synthetic.completion_ids(record)
        )
        yield -logsigmoid(chosen - rejected) / len(records)


def dpo(model: PeftModel, records: list[dict]) -> Iterator[Tensor]:
    """The policy has not moved, so it is its own reference."""
    for record in records:
        prompt = synthetic.prompt_ids(record)
        chosen, rejected = (
            token_logprobs(model, prompt, ids).sum() for ids in synthetic.completion_ids(record)
        )
        margin = chosen - rejected
        yield -logsigmoid(BETA * (margin - margin.detach())) / len(records)


def policy_gradient(model: PeftModel, rollout: list[dict], advantages: list[list[float]]) -> Iterator[Tensor]:
    count = sum(map(len, advantages))
    for sample, token_advantages in zip(rollout, advantages, strict=True):
        logprob = token_logprobs(model, synthetic.prompt_ids(sample), sample["ids"], TEMPERATURE)
        ratio = (logprob - logprob.detach()).exp()
        yield -(ratio * ratio.new_tensor(token_advantages)).sum() / count


def grpo_advantages(rollout: list[dict]) -> list[list[float]]:
    advantages = []
    for sample in rollout:
        group = [other["reward"] for other in rollout if other["prompt"] == sample["prompt"]]
        advantage = (sample["reward"] - statistics.fmean(group)) / (statistics.stdev(group) + 1e-4)
        advantages.append([advantage] * len(sample["ids"]))
    return advantages


def ppo_advantages(rollout: list[dict]) -> list[list[float]]:
    """The values and the KL are zero, and lambda is 1, so a token's advantage is the reward, whitened."""
    returns = [[sample["reward"]] * len(sample["ids"]) for sample in rollout]
    flat = [reward for rewards in returns for reward in rewards]
    mean, deviation = statistics.fmean(flat), statistics.pstdev(flat)
    return [[(reward - mean) / deviation for reward in rewards] for rewards in returns]


@torch.no_grad()
def sampling_error(model: PeftModel, rollout: list[dict]) -> float:
    """Returns how far the tokens' summed log-probability is from its mean under the model, in deviations."""
    total = variance = 0.0
    for sample in rollout:
        distribution = logprobs(model, synthetic.prompt_ids(sample), sample["ids"], TEMPERATURE)
        centred = distribution - (distribution.exp() * distribution).sum(1, keepdim=True)
        total += centred[range(len(centred)), sample["ids"]].sum().item()
        variance += (distribution.exp() * centred.square()).sum().item()
    return abs(total) / variance**0.5
