import pytest
import torch

from llmtune.distributed.precision import Precision
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer
from tiny import CANNOT_PACK, FAMILIES, make_model

SHARED = [0, *range(20, 32)]
PROMPTS = [[*SHARED, 5, 6], [0], [0, 40, 41], [*SHARED, 7], [*SHARED, 5, 6]]
STOPS = list(range(200, 240))


def generator(model, decoding, batch_size=8, dtype=torch.float32, pack=True):
    placement = Placement(model.device, Precision(dtype, dtype), packing=pack)
    scorer = Scorer(model, placement, choose_paths(model, placement, SHARED))
    return Generator(scorer, STOPS, decoding, batch_size)


def stock(model, prompt, **options):
    ids = torch.tensor([prompt], device=model.device)
    return model.generate(ids, attention_mask=torch.ones_like(ids), eos_token_id=STOPS, **options)[
        0, len(prompt) :
    ].tolist()


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_answers_are_those_of_generate_on_each_prompt_alone(family, caplog):
    model = make_model(family)
    made = generator(model, Decoding(10, repetition_penalty=1.3))
    answers = made.generate(PROMPTS, [0] * len(PROMPTS), budget=16)
    assert answers == [stock(model, each, max_new_tokens=10, repetition_penalty=1.3) for each in PROMPTS]
    assert (
        bool(made.scorer.paths.kernels) == (family not in CANNOT_PACK)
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
    assert answers == [stock(model, each, max_new_tokens=6) for each in PROMPTS]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_rounding_in_bf16_does_not_fail_the_probe(device, caplog):
    model = make_model().to(device, torch.bfloat16)
    assert all(generator(model, Decoding(3), dtype=torch.bfloat16).generate(PROMPTS, [0] * 5, 64))
    assert not caplog.text
