"""The flash kernel on the KV cache's pages, against the model on whole sequences. A CPU has stand-ins."""

import pytest
import torch

from forest import notices, probed
from llmtune.distributed.precision import Precision, cast
from llmtune.generation.generator import Generator
from llmtune.generation.kv_cache import KVCache
from llmtune.generation.sampling import Decoding
from llmtune.models.kernels import paged_attention
from llmtune.models.kernels.paged_attention import BlockTable, FlashByPage, Portable
from tiny import make_model

STEM = [0, *(5 + index * 7 % 190 for index in range(299))]
PROMPTS = [STEM, [*STEM, 7], STEM[:250], [0, 40]]  # two share a page, and one grows into its second


@pytest.fixture
def kernels_that_generate(device, request, monkeypatch):
    if device.type == "cpu":
        request.getfixturevalue("flash_on_cpu")
    dtype, caches, run = torch.float32 if device.type == "cpu" else torch.float16, [], KVCache.run
    monkeypatch.setattr(KVCache, "run", lambda cache, extend: caches.append(cache) or run(cache, extend))

    def generate(family, **changes):
        model = make_model(family, max_position_embeddings=512, **changes).to(device)
        cast(model.parameters(), dtype)
        generator = Generator(probed(model, Precision(dtype, dtype))[0], (), Decoding(18))
        for prompt, answer in zip(PROMPTS, generator.generate(PROMPTS, [0] * 4, 512), strict=True):
            logits = model(torch.tensor([prompt + answer], device=device)).logits[0, len(prompt) - 1 : -1]
            shortfall = logits.amax(1) - logits[range(len(answer)), answer]
            assert shortfall.max() < (1e-5 if device.type == "cpu" else 0.02)
        return {layer.kernel for layer in caches[-1].store.layers}

    paged_attention.proven_flash_kernel.cache_clear()
    yield generate
    paged_attention.proven_flash_kernel.cache_clear()


@pytest.mark.parametrize("has_table", [True, False], ids=["torch 2.13", "torch 2.11"])
@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3", "gpt_oss", "gemma2"])
def test_each_layer_reads_its_pages_with_the_best_kernel(
    family, has_table, device, kernels_that_generate, monkeypatch, caplog
):
    if not has_table:
        monkeypatch.setattr(paged_attention, "varlen_attn", lambda query: None)
        monkeypatch.setattr(paged_attention, "_MOST_SEGMENTS", 5)  # so that a step takes several launches
    elif device.type == "cuda" and torch.__version__ < "2.13":
        pytest.skip("this torch takes no block table")
    expected = {"gpt_oss": FlashByPage, "gemma2": Portable}.get(
        family, BlockTable if has_table else FlashByPage
    )
    assert kernels_that_generate(family) == {expected} and not notices(caplog)


@pytest.mark.parametrize("device", [torch.device("cpu")])
def test_a_kernel_that_misreads_later_pages_is_left_aloud(kernels_that_generate, monkeypatch, caplog):
    right = paged_attention.varlen_attn

    def first_page_only(*arguments, block_table, **options):
        return right(
            *arguments, block_table=block_table[:, :1].expand_as(block_table).contiguous(), **options
        )

    monkeypatch.setattr(paged_attention, "varlen_attn", first_page_only)
    assert kernels_that_generate("llama") == {FlashByPage}
    assert "Not using the flash kernel's block table" in caplog.text
