"""Under RoPE that follows the length, a sequence gets what stock transformers gives it alone."""

import pytest
import torch
from peft import PrefixTuningConfig, get_peft_model

from forest import FOREST, SEQUENCES, SYSTEM, gradients, probed, score, tokens
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from reference import saved_weights
from tiny import make_model, save_model

FACTORS = {"short_factor": [1.0] * 4, "long_factor": [1.0, 3.0, 5.0, 9.0]}
KINDS = {
    "longrope": {"original_max_position_embeddings": 21, **FACTORS},
    "dynamic": {},
}


def scaled(kind):
    """Its original length is that of one of the forest's sequences, and shared prefixes reach both sides."""
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **KINDS[kind]}
    return make_model(rope_parameters=rope, max_position_embeddings=21 if kind == "dynamic" else 84)


def alone(model, ids):
    with torch.no_grad():  # dynamic scaling remembers the longest sequence, until a short one comes
        model(input_ids=torch.tensor([ids[:1]]))
    return model(input_ids=torch.tensor([ids])).logits[0]


def stock_logprobs(model):
    by_sequence = []
    for ids, labels in SEQUENCES:
        losses = torch.nn.functional.cross_entropy(
            alone(model, ids)[:-1], torch.tensor(labels[1:]), reduction="none"
        )
        by_sequence.append(-losses[torch.tensor(labels[1:]) >= 0])
    return torch.cat(by_sequence)


@pytest.mark.parametrize("layout", ["packed", "padded", "prefix"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_sequence_does_not_change_its_neighbours(kind, layout):
    model = scaled(kind)
    if layout == "prefix":
        model = get_peft_model(model, PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    expected = stock_logprobs(model)
    expected_gradients = gradients(model, expected.mean())
    wrapper, path = probed(model, pack=layout == "packed")
    assert path.startswith("packed") == (layout == "packed")
    found = score(wrapper, FOREST).logprobs
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(gradients(model, found.mean()), expected_gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_the_budget_allows_for_prefixes_that_cannot_be_shared(kind):
    wrapper, _ = probed(scaled(kind))
    for budget in range(32, 100):
        assert all(
            wrapper.collate(group).input_ids.numel() <= budget for group in wrapper.group(FOREST, budget)
        )


@pytest.mark.parametrize("kind", KINDS)
def test_completions_on_both_sides_of_the_original_length_are_those_of_each_prompt_alone(kind, monkeypatch):
    monkeypatch.setattr("llmtune.generation.generator.page_size_for", lambda _: 4)
    model = scaled(kind)
    prompts = [SYSTEM[:3], *(SYSTEM + tokens(count, count) for count in (0, 5, 5, 9, 10, 16))]

    def greedy(prompt):
        ids = list(prompt)
        if kind == "dynamic":  # whose cached keys stay as they were rotated
            alone(model, ids[:1])
            return model.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=None)[
                0, len(ids) :
            ].tolist()
        for _ in range(8):
            ids.append(alone(model, ids)[-1].argmax().item())
        return ids[len(prompt) :]

    generator = Generator(probed(model)[0], [], Decoding(8))
    assert generator.generate(prompts, [0] * len(prompts), 64) == list(map(greedy, prompts))
    assert generator._can_pack


def test_a_padded_batch_gives_each_prompt_the_completion_that_it_gets_alone():
    model = scaled("longrope")
    prompts = [SYSTEM[:3], *(SYSTEM + tokens(count, count) for count in (0, 5, 16))]
    expected = [
        model.generate(torch.tensor([ids]), max_new_tokens=8, eos_token_id=None)[0, len(ids) :].tolist()
        for ids in prompts
    ]
    generator = Generator(probed(model, pack=False)[0], [], Decoding(8))
    assert generator.generate(prompts, [0] * len(prompts), 64) == expected


def test_a_longrope_model_is_traced_and_trains_alike_on_any_token_budget(train, tmp_path, caplog):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "factor": 4.0, **KINDS["longrope"]}
    flags = {"model_name_or_path": save_model(tmp_path / "model", rope_parameters=rope), "stage": "dpo"}
    pairs = [{"prompt": "?" * count, "chosen": "So", "rejected": "Who knows"} for count in range(1, 5)]
    runs = [train(**flags, dataset=pairs, max_steps=3, micro_batch_tokens=size) for size in (None, 1)]
    torch.testing.assert_close(*(saved_weights(run.output_dir) for run in runs), atol=1e-4, rtol=0)
    assert "cannot be traced" not in caplog.text
