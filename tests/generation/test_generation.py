import itertools

import pytest
import torch
from scipy.stats import chi2_contingency, chisquare

from llmtune.distributed.precision import Precision
from llmtune.generation.generator import Generator
from llmtune.generation.kv_cache import KVCache
from llmtune.generation.sampling import Decoding, PartialCompletion, sample_tokens
from llmtune.generation.scheduler import Scheduler
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.wrapper import ModelWrapper
from tiny import CANNOT_PACK, FAMILIES, make_model

SHARED = [0, *range(20, 32)]
PROMPTS = [[*SHARED, 5, 6], [0], [0, 40, 41], [*SHARED, 7], [*SHARED, 5, 6]]
STOPS = list(range(200, 240))


def generator(model, decoding, batch_size=8, dtype=torch.float32, pack=True):
    placement = Placement(model.device, Precision(dtype, dtype), packing=pack)
    wrapper = ModelWrapper(model, placement, choose_paths(model, placement, SHARED))
    return Generator(wrapper, STOPS, decoding, batch_size)


def stock(model, prompt, **options):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=STOPS, **options)[
        0, len(prompt) :
    ].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_those_of_generate_on_each_prompt_alone(family, caplog):
    model = make_model(family)
    made = generator(model, Decoding(10, repetition_penalty=1.3))
    answers = made.generate(PROMPTS, [0] * len(PROMPTS), micro_batch_tokens=16)
    assert answers == [stock(model, prompt, max_new_tokens=10, repetition_penalty=1.3) for prompt in PROMPTS]
    assert (
        bool(made.model.paths.kernels) == (family not in CANNOT_PACK)
        and "generates from padded" not in caplog.text
    )


def test_what_prompts_share_is_read_once_and_finished_answers_leave_the_batch():
    made, shapes = generator(model := make_model(), Decoding(30, temperature=1.0)), []
    made.generate(PROMPTS[:1], [0], 64)  # its first call also probes
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        answers = made.generate(PROMPTS, range(5), 64)
    assert shapes[0] == (1, len(SHARED) + 2 + 1 + 3 + 1)
    assert len(set(map(len, answers))) > 1
    assert sum(shape.numel() for shape in shapes[1:]) == sum(len(answer) - 1 for answer in answers)
    assert answers == generator(model, made.decoding, batch_size=2, pack=False).generate(
        PROMPTS, range(5), 64
    )


@pytest.mark.parametrize("option", [{"top_k": 5}, {"top_p": 0.2}, {"min_p": 0.4}], ids=str)
def test_sampling_draws_on_just_the_tokens_that_transformers_allows(option):
    model, prompt = make_model(), PROMPTS[2]
    drawn = generator(model, Decoding(1, 0.7, **option), 500).generate([prompt] * 500, range(500), 512)
    options = {"do_sample": True, "temperature": 0.7, "top_k": 0, "output_scores": True, **option}
    scores = model.generate(
        torch.tensor([prompt]), max_new_tokens=1, return_dict_in_generate=True, **options
    ).scores
    assert {answer[0] for answer in drawn} == set(scores[0][0].isfinite().nonzero().flatten().tolist())


@pytest.mark.parametrize("pack", [True, False])
def test_an_answer_ends_where_the_positions_do(pack):
    made = generator(make_model("gpt2", n_positions=20), Decoding(12), pack=pack)
    made.stops = ()
    assert list(map(len, made.generate(PROMPTS, [0] * 5, 64))) == [5, 12, 12, 6, 5]


def test_a_cache_that_decodes_wrongly_is_left_aloud(caplog):
    made = generator(model := make_model(), Decoding(6))

    def ignore_positions(_, args, keywords):
        return (args, keywords | {"position_ids": None}) if keywords["input_ids"].shape == (1, 3) else None

    with model.model.register_forward_pre_hook(ignore_positions, with_kwargs=True):
        answers = made.generate(PROMPTS, [0] * 5, 64)
    assert "generates from padded batches" in caplog.text
    assert answers == [stock(model, prompt, max_new_tokens=6) for prompt in PROMPTS]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rounding_in_bf16_does_not_fail_the_probe(device, caplog):
    model = make_model().to(device, torch.bfloat16)
    assert all(generator(model, Decoding(3), dtype=torch.bfloat16).generate(PROMPTS, [0] * 5, 64))
    assert not caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
@pytest.mark.parametrize("copies", [1, 3, 18])
def test_new_prompts_take_the_places_of_finished_ones(family, copies, caplog):
    model, decoding = make_model(family), Decoding(25, temperature=1.0)
    distinct = [[first, *range(4, 12 + first % 3)] for first in range(36 // copies)]
    prompts, seeds, steps = distinct * copies, range(36), []
    made = generator(model, decoding, batch_size=6)
    made.generate(prompts[:1], [0], 64)  # its first call also probes

    def note(_, args, keywords):
        if 0 not in keywords["position_ids"]:
            steps.append(keywords["input_ids"].shape[1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        answers = made.generate(prompts, seeds, 512)
    assert answers == generator(model, decoding, batch_size=1, pack=False).generate(prompts, seeds, 64)
    # The batch is full for as long as any completion waits.
    assert steps[0] == 6 and steps == sorted(steps, reverse=True) and not caplog.text


def caches_of(made, prompts, monkeypatch):
    caches = []

    class Kept(KVCache):
        def run(self, extend):
            caches.append(self)
            super().run(extend)

    monkeypatch.setattr("llmtune.generation.generator.KVCache", Kept)
    return made.generate(prompts, range(len(prompts)), 512), caches[-1]


def test_a_prompt_is_stored_once_for_all_its_samples(monkeypatch):
    prompts = [[*range(5, 37), middle, *range(5, 72)] for middle in (0, 1, 2) for _ in range(8)]
    _, cache = caches_of(generator(make_model(), Decoding(4, 1.0), None), prompts, monkeypatch)
    # All share a page of 32 tokens, a prompt's samples two more, and each has its last one to itself.
    assert cache.scheduler.pool.highest == 1 + 3 * 2 + 24


def test_the_cache_follows_the_free_memory(monkeypatch):
    prompts, found = [[first, *range(5, 104)] for first in range(64)], {}
    for size, free in [(None, 1e9), (None, 1e6), (None, 0), (64, 0)]:
        monkeypatch.setattr("llmtune.generation.generator.free_memory", lambda device, free=free: free)
        answers, cache = caches_of(generator(make_model(), Decoding(4, 1.0), size), prompts, monkeypatch)
        found[size, free] = cache.scheduler.pool.count, sum(buffer.nbytes for buffer in cache.store.buffers())
        assert answers == found.setdefault("answers", answers)
    assert [found[case][0] for case in [(None, 1e9), (None, 0), (64, 0)]] == [64 * 4, 4, 4]
    assert 3e5 <= found[None, 1e6][1] < 6e5


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "deepseek_v3"])
def test_a_completion_that_loses_its_pages_goes_on_as_if_it_had_not(family, monkeypatch, caplog):
    monkeypatch.setattr("llmtune.models.kernels.cached_attention.PORTABLE_PAGE", 4)
    monkeypatch.setattr(
        "llmtune.generation.generator.Scheduler", lambda *arguments: Scheduler(*arguments[:3], max_pages=20)
    )
    made, starts, streamed, ends = generator(model := make_model(family), Decoding(24, 1.0)), [], [], []
    made.stops = range(200, 208)
    made.generate(PROMPTS[:1], [0], 64)  # its first call also probes
    prefill = KVCache._prefill
    monkeypatch.setattr(
        KVCache, "_prefill", lambda *arguments: starts.extend(arguments[2]) or prefill(*arguments)
    )
    answers = made.generate(PROMPTS * 2, range(10), 32, streamed.append, lambda: ends.append(1))
    alone = generator(model, made.decoding, batch_size=1, pack=False)
    alone.stops = made.stops
    assert answers == alone.generate(PROMPTS * 2, range(10), 64) and not caplog.text
    assert len(starts) > len(ends) == 10 and sorted(streamed) == sorted(itertools.chain(*answers))


def test_each_seed_and_each_token_has_noise_of_its_own():
    """The vocabulary has three blocks, of which one is ruled out and one is partial."""
    scores = torch.randn(600, generator=torch.Generator().manual_seed(0)) / 2
    scores[256:512] = -torch.inf

    def two_tokens(seeds):
        completions = [PartialCompletion([0], 2, (), seed) for seed in seeds]
        for _ in range(2):
            for step_logits, token in zip(
                completions, sample_tokens(completions, scores.expand(len(seeds), -1)), strict=True
            ):
                step_logits.ids.append(token.item())
        return torch.tensor([completion.ids for completion in completions])

    tokens, allowed = two_tokens(range(20_000)), scores.isfinite()
    seen = tokens.flatten().bincount(minlength=600)
    assert chisquare(seen[allowed], tokens.numel() * scores.double().softmax(0)[allowed]).pvalue > 1e-3
    first, second = (tokens % 7).T
    for other in (second, first.roll(1), second.roll(1)):
        assert chi2_contingency((7 * first + other).bincount().view(7, 7)).pvalue > 1e-3
    assert two_tokens([77, 5]).equal(tokens[[77, 5]])
