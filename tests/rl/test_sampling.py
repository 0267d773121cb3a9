import pytest
import torch

from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.precision import Precision
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.value_head import ValueHead
from llmtune.models.wrapper import FastPaths, ModelWrapper
from tiny import VOCABULARY, make_model

PROMPTS = [[0, 9, 8, 7, 6, 5, 30, 31, 32], [0], [0, 40, 41], [0, 50, 51, 52, 53]]


def sampler(model, max_new_tokens, batch_size, temperature=1.0, stops=(3,)):
    policy = ModelWrapper(
        model, Placement(model.device, Precision(torch.float32, torch.float32)), FastPaths()
    )
    return Generator(policy, stops, Decoding(max_new_tokens, temperature), batch_size)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_samples_follow_the_models_distribution_whatever_its_generation_config_says(temperature, device):
    model, prompt, count = make_model().to(device), PROMPTS[0], 20_000
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0, suppress_tokens=[20])
    answers = sampler(model, 1, 2000, temperature).generate([prompt] * count, range(count), 512)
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
    alone, together = (
        sampler(model, 10, size, stops=stops).generate(PROMPTS, [1, 2, 3, 4], 512) for size in (1, 4)
    )
    assert alone == together
    assert any(len(answer) < 10 for answer in together)
    for *words, last in together:
        assert not set(words) & set(stops) and (last in stops or len(words) == 9)


def probed(family, dtype=torch.float32):
    model = make_model(family).to(dtype)
    placement, head = Placement(model.device, Precision(dtype, dtype)), ValueHead(model)
    head.weight.data.normal_()
    return ModelWrapper(
        model, placement, choose_paths(model, placement, range(4, 40)), value_head=head, temperature=0.7
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_scores_found_while_sampling_are_those_of_a_pass_over_the_answers(family):
    policy, seeds = probed(family), [1, 2, 3, 4]
    sampling = Generator(policy, range(200, 240), Decoding(10, 0.7), 3)
    answers, _, scores = map(list, zip(*sampling.sample(PROMPTS, seeds, 64, wants_output=True), strict=True))
    assert answers == sampling.generate(PROMPTS, seeds, 512) and len(set(map(len, answers))) > 1
    examples = [
        Example(0, [TokenSequence.labelled(prompt + answer, len(prompt))])
        for prompt, answer in zip(PROMPTS, answers, strict=True)
    ]
    expected = policy.infer(examples, 64, entropy=True)
    torch.testing.assert_close(
        [output[:4] for output in scores], [output[:4] for output in expected], atol=2e-5, rtol=1e-5
    )


@pytest.mark.parametrize(("family", "dtype"), [("llama", torch.bfloat16), ("bloom", torch.float32)])
def test_sixteen_bits_and_padded_batches_leave_the_scores_to_a_pass(family, dtype):
    draws = Generator(probed(family, dtype), (), Decoding(2, 0.7), 4).sample(
        PROMPTS, range(4), 64, wants_output=True
    )
    assert [(len(draw.ids), draw.output) for draw in draws] == [(2, None)] * 4
