"""Linear attention, state spaces and convolutions, packed and decoded, against stock transformers."""

import itertools
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model

from forest import FOREST, SEQUENCES, assert_like_stock, example, gradients, notices, probed, score, tokens
from llmtune.generation.cuda_graph import ReplayedCache
from llmtune.generation.generator import Generator
from llmtune.generation.kv_cache import KVCache
from llmtune.generation.sampling import Decoding
from llmtune.generation.scheduler import Scheduler
from llmtune.models.kernels import recurrent
from llmtune.training.memory.savings import Savings
from reference import mean_loss
from tiny import CANNOT_PACK, HYBRIDS, make_model

KINDS = ["qwen3_5_text", "nemotron_h", "lfm2"]
PACKED = [family for family in (*HYBRIDS, "lfm2", "qwen3_next") if family not in CANNOT_PACK]
# Segments that are shorter than a convolution follow each other, and others span several chunks.
STEM = tokens(70, 0)
DEEP = [
    *(example(ids, 1) for ids in (STEM, [*STEM, 5], [*STEM, 5, 6], [*STEM, 5, 6, *tokens(130, 1)])),
    *(example(ids, 1) for ids in (STEM + tokens(66, 2), STEM + tokens(3, 3), tokens(150, 4), tokens(2, 5))),
]


def with_long_memory(family):
    """A new model forgets within a few tokens, and would hardly show a state that went missing."""
    model = make_model(family)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
        elif name.endswith("dt_bias"):
            weight.data.fill_(0.5)
        elif "conv" in name:
            weight.data.normal_(std=0.4)
    return model


def source_of(model):
    return sys.modules[type(model).__module__]


def assert_equals_stock(model, wrapper, examples):
    expected = mean_loss(model, [(tree.sequences[0].ids, tree.sequences[0].labels) for tree in examples])
    expected_gradients = gradients(model, expected)
    with wrapper.fast_paths():
        loss = -wrapper(wrapper.collate(examples)).logprobs.mean()
        found = gradients(model, loss)
    torch.testing.assert_close(loss, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(found, expected_gradients, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("family", [*PACKED, "jamba"])
def test_loss_and_gradients_equal_those_of_separate_sequences(family, caplog):
    model = with_long_memory(family)
    wrapper, path = probed(model)
    assert path.startswith("padded" if family in CANNOT_PACK else "packed")
    assert bool(notices(caplog)) == (family in CANNOT_PACK)
    assert_equals_stock(model, wrapper, FOREST if family in CANNOT_PACK else FOREST + DEEP)


@pytest.mark.parametrize("family", KINDS)
def test_lora_and_checkpointing_keep_the_gradients(family):
    targets = {"qwen3_5_text": "all-linear"}.get(family, ["in_proj", "q_proj"])
    model = get_peft_model(
        with_long_memory(family), LoraConfig(target_modules=targets, init_lora_weights=False)
    )
    wrapper = probed(model)[0].train()
    Savings(model.config.num_hidden_layers).apply(wrapper, (), model.device, {})
    assert_equals_stock(model, wrapper, FOREST)


@pytest.mark.parametrize("family", KINDS)
def test_shifted_attention_leaves_the_states_unbroken(family):
    model = with_long_memory(family)
    for name, weight in model.named_parameters():
        if name.endswith("v_proj.weight"):  # attention then adds nothing, whatever it sees
            weight.data.zero_()
    wrapper = probed(model)[0].variant(shifts_attention=True).train()
    torch.testing.assert_close(-score(wrapper, FOREST).logprobs.mean(), mean_loss(model, SEQUENCES))


def test_a_kernel_that_takes_bounds_is_called_once_for_each_depth(monkeypatch):
    model, calls = with_long_memory("qwen3_5_text"), []
    stock = source_of(model).torch_chunk_gated_delta_rule

    def like_fla(*states, g, beta, initial_state, cu_seqlens=None, cu_seqlens_cpu=None, **options):
        if cu_seqlens is None:
            return stock(*states, g, beta, **options)
        assert len(g) == 1 and cu_seqlens[-1] == g.shape[1]
        calls.append(len(cu_seqlens) - 1)
        results = [
            stock(
                *(tensor[:, start:end] for tensor in (*states, g, beta)),
                initial_state=None if initial_state is None else initial_state[index, None],
                **options,
            )
            for index, (start, end) in enumerate(itertools.pairwise(cu_seqlens_cpu))
        ]
        outputs, last_states = zip(*results, strict=True)
        return torch.cat(outputs, dim=1), torch.cat(last_states)

    wrapper, _ = probed(model)
    monkeypatch.setattr(source_of(model), "torch_chunk_gated_delta_rule", like_fla)
    wrapper._recurrent_layers.has_fla = True
    assert_equals_stock(model, wrapper, FOREST)
    assert calls == [3, 2, 2] and source_of(model).torch_chunk_gated_delta_rule is like_fla


def test_training_stays_out_of_mambas_fused_kernel_which_the_probe_never_meets(monkeypatch):
    model = with_long_memory("nemotron_h")
    expected, wrapper = mean_loss(model, SEQUENCES), probed(model)[0].train()
    monkeypatch.setattr(source_of(model), "mamba2_split_conv1d_scan_combined", lambda *_, **__: 0)
    torch.testing.assert_close(-score(wrapper, FOREST).logprobs.mean(), expected)


def test_a_scan_that_llmtune_does_not_know_gets_padded_batches(monkeypatch, caplog):
    monkeypatch.delitem(recurrent._METHODS, "torch_chunk_gated_delta_rule")
    wrapper, path = probed(model := with_long_memory("qwen3_5_text"))
    assert path.startswith("padded") and "Padding instead of packing" in caplog.text
    assert_equals_stock(model, wrapper, FOREST)


@pytest.mark.cuda
@pytest.mark.parametrize("family", KINDS)
def test_a_gpu_packs_with_the_kernels_that_are_installed(family, caplog):
    assert assert_like_stock(with_long_memory(family), torch.device("cuda")).paths.kernels
    assert not notices(caplog)


@pytest.mark.parametrize(
    ("family", "cache_type"),
    [*itertools.product(PACKED, [KVCache]), *itertools.product(KINDS, [ReplayedCache])],
)
def test_sampled_tokens_have_the_probabilities_that_stock_gives_them(family, cache_type, monkeypatch, caplog):
    """Twelve completions pass through a batch of six and few pages, so states are moved and read again."""
    monkeypatch.setattr("llmtune.models.kernels.cached_attention.PORTABLE_PAGE", 4)
    monkeypatch.setattr(
        "llmtune.generation.generator.Scheduler", lambda *arguments: Scheduler(*arguments[:3], max_pages=24)
    )
    monkeypatch.setattr("llmtune.generation.generator.KVCache", cache_type)
    model = with_long_memory(family)
    prompts = [[0], STEM[:9], STEM[:10], STEM, tokens(20, 1), STEM[:9] + tokens(2, 2)] * 2
    generator = Generator(probed(model)[0], range(200, 240), Decoding(12, 1.0), batch_size=6)
    samples = generator.sample(prompts, range(12), 64, wants_output=True)
    assert len({len(sample.ids) for sample in samples}) > 2 and not notices(caplog)
    for prompt, (ids, _, output) in zip(prompts, samples, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + ids]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(1)[range(len(ids)), ids]
        torch.testing.assert_close(output.logprobs, expected, atol=5e-5, rtol=0)


def test_a_prompt_is_read_once_and_the_states_count_against_the_free_memory(monkeypatch):
    model = make_model("qwen3_5_text", linear_key_head_dim=128, linear_value_head_dim=128)
    generator, widths = Generator(probed(model)[0], (), Decoding(2, 1.0)), []
    generator.generate([STEM], [0], 512)  # its first call also probes
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    generator.generate([STEM] * 8, range(8), 512)
    state_bytes = 4 * 128 * 128 * 4
    monkeypatch.setattr("llmtune.generation.generator.free_memory", lambda device: 30 * state_bytes)
    generator.generate([STEM] * 8, range(8), 512)
    assert widths == [70, 8, 70, 4, 70, 4]
