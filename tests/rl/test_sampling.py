import pytest
import torch

from llmtune.models.placement import Placement
from llmtune.models.precision import Precision
from llmtune.models.scorer import Scorer
from llmtune.rl.sampling import TransformersSampler
from tiny import VOCABULARY, make_model

PROMPTS = [[0, 9, 8, 7, 6, 5, 30, 31, 32], [0], [0, 40, 41], [0, 50, 51, 52, 53]]


def sampler(model, max_new_tokens, batch_size, temperature=1.0, stops=(3,)):
    policy = Scorer(model, Placement(model.device, Precision(torch.float32, torch.float32)))
    policy.temperature = temperature
    return TransformersSampler(policy, stops, max_new_tokens, batch_size)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_samples_follow_the_models_distribution_whatever_its_generation_config_says(temperature, device):
    model, prompt, count = make_model().to(device), PROMPTS[0], 20_000
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=[20])
    answers = sampler(model, 1, 2000, temperature).sample([prompt] * count, range(count))
    seen = torch.tensor(answers).flatten().bincount(minlength=VOCABULARY)
    expected = (
        count * (model(torch.tensor([prompt], device=device)).logits[0, -1] / temperature).softmax(0).cpu()
    )
    enough = expected > 5
    chi_square = ((seen - expected) ** 2 / expected)[enough].sum()
    assert chi_square < enough.sum() + 4 * (2 * enough.sum()).sqrt()
    assert model.generation_config.top_k == 1


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2", "lfm2", "qwen3_next", "bloom"])
def test_an_answer_does_not_depend_on_its_batch_and_ends_at_a_stop(family):
    model, stops = make_model(family), range(200, 240)
    alone, together = (sampler(model, 10, size, stops=stops).sample(PROMPTS, [1, 2, 3, 4]) for size in (1, 4))
    assert alone == together
    assert any(len(answer) < 10 for answer in together)
    for *words, last in together:
        assert not set(words) & set(stops) and (last in stops or len(words) == 9)
