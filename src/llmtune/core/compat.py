"""Lists every use of a library's private names, and every difference between the supported versions.

ruff's SLF001 keeps private attributes out of the other modules. Two further uses cannot live here:

- `models/loading/expert_quantizer.py` overrides the underscored hooks of transformers' quantizer class.
- `distributed/engine.py` sets `found_inf` on torch's fused optimizer, as torch's own gradient scaler does.
"""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any
from unittest.mock import patch

import jinja2
import torch
from tokenizers import Tokenizer, decoders, normalizers
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from transformers import (
    GenerationConfig,
    LlamaForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainingArguments,
    modeling_utils,
)
from transformers.convert_slow_tokenizer import SpmConverter, generate_merges
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import cached_file, chat_template_utils, is_triton_available

from llmtune.errors import UsageError

_CACHE = "cache" if "cache" in inspect.signature(LlamaForCausalLM.forward).parameters else "past_key_values"


def enable_activation_checkpointing(model: PreTrainedModel, options: Mapping[str, Any]) -> None:
    """Calls transformers' switch, which older releases name after gradients."""
    keywords = dict(options)
    named = {"every_n_layers": keywords.pop("every_n_layers")} if "every_n_layers" in keywords else {}
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable(keywords or None, **named)
    if not keywords.get("use_reentrant"):  # or the embeddings would get a gradient that nothing reads
        model.disable_input_require_grads()


def wrap_checkpointing(layers: Iterable[Any], wrapper: Callable[..., Any]) -> None:
    """Has each layer call `wrapper(checkpoint, forward, *args)` in the place of its `checkpoint`."""
    for layer in layers:
        if checkpoint := getattr(layer, "_gradient_checkpointing_func", None):
            layer._gradient_checkpointing_func = partial(wrapper, checkpoint)


def fake_tensor_mode() -> Any:
    """Inside it, new tensors have a shape and a type, but no memory."""
    from torch._subclasses import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


@contextmanager
def triton_replaced_by(launch: Callable[..., None]) -> Iterator[None]:
    """Calls `launch` for each of Triton's kernels, and has trl's head treat any device as a CUDA GPU."""
    from trl.kernels import chunked_logprob

    with ExitStack() as stack:
        stack.enter_context(patch.object(chunked_logprob, "_addmm_fp32", torch.Tensor.addmm_))
        if is_triton_available():
            from triton.runtime.jit import KernelInterface

            stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda *_: launch))
            stack.enter_context(patch.object(chunked_logprob, "_use_triton", lambda _: True))
        yield


def flash_attention_over_ranges(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_bounds: torch.Tensor,
    key_starts: torch.Tensor,
    key_counts: torch.Tensor,
    longest: tuple[int, int],
    scale: float,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Attends from each segment of queries to any range of the keys, as torch 2.11's `varlen_attn` cannot.

    Returns the output, and the logarithms of the softmax's sums [heads, queries].
    """
    output, log_sums, *_ = torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        query_bounds,
        key_starts,
        *longest,
        0.0,
        False,
        False,
        scale=scale,
        seqused_k=key_counts,
    )
    return output, log_sums


def onednn_prepacked(weight: torch.Tensor) -> torch.Tensor:
    """Copies a weight [out, in] into the layout in which oneDNN reads it for a few tokens."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 16)


def onednn_linear(inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """Calls the operator that torch's compiler uses on a CPU."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


def supports_sdpa(model: PreTrainedModel) -> bool:
    return model._supports_sdpa


def sanitizes_control_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Older releases of transformers have no such switch."""
    return getattr(tokenizer, "sanitize_control_tokens", False)


def cache_in(keywords: Mapping[str, Any]) -> Any:
    """Returns the cache among a model's keywords, or None."""
    return keywords.get(_CACHE)


def cache_keyword(cache: Any) -> dict[str, Any]:
    """Returns the keyword that gives a model its key-value cache, which older releases name otherwise."""
    return {_CACHE: cache}


def forget_stored_format(model: PreTrainedModel) -> None:
    """Keeps older releases from saving dequantized weights under the names of the quantized ones."""
    vars(model).pop("_weight_conversions", None)


def without_tied_copies(
    model: PreTrainedModel, weights: Mapping[str, torch.Tensor] | None = None
) -> dict[str, torch.Tensor]:
    """Returns the tensors that `save_pretrained` would save, of the model's or of these `weights`."""
    weights, ignored = weights or model.state_dict(keep_vars=True), model._keys_to_ignore_on_save or ()
    # transformers tells tied weights by their storage, which a sharded one lacks.
    stand_ins = {id(weight): torch.empty(1) for weight in weights.values()}
    state = {name: stand_ins[id(weight)] for name, weight in weights.items() if name not in ignored}
    return {name: weights[name] for name in remove_tied_weights_from_state_dict(state, model)}


@contextmanager
def loading_one_weight_at_a_time() -> Iterator[None]:
    """Keeps `from_pretrained` from reading all weights ahead, and from reserving room for all on a GPU."""
    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch.object(modeling_utils, "caching_allocator_warmup", lambda *_: None),
    ):
        yield


def note_stored_names(model: PreTrainedModel, keys: Iterable[str]) -> None:
    """Under ZeRO-3, transformers does not note how it renamed these keys, and saves under other names."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    rules, names = get_model_conversion_mapping(model), dict.fromkeys(model.state_dict(), True)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if not isinstance(rule, WeightRenaming)]
    for key in keys:
        rename_source_key(key, renamings, converters, model.base_model_prefix, names)
    model._weight_conversions = [rule for rule in rules if rule.was_used()]


def tokenizer_from_sentencepiece(
    proto: Any, vocabulary: dict[str, int] | list[tuple[str, float]]
) -> Tokenizer:
    """Older releases leave out BPE's merges and the space that SentencePiece puts before a text."""
    build, spec = SpmConverter.build_tokenizer_from_spm_proto, proto.normalizer_spec
    if takes(build, "legacy"):
        return build(proto, vocabulary)
    if spec.remove_extra_whitespaces or any(piece.type == piece.USER_DEFINED for piece in proto.pieces):
        raise UsageError("This SentencePiece model needs a newer transformers: pip install -U transformers")
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == piece.NORMAL}
    tokenizer = build(
        proto, vocabulary, generate_merges(vocabulary, scores) if isinstance(vocabulary, dict) else None
    )
    if spec.add_dummy_prefix:
        tokenizer.normalizer = normalizers.Sequence([tokenizer.normalizer, normalizers.Prepend("▁")])
        tokenizer.decoder = decoders.Sequence(
            [tokenizer.decoder, decoders.Fuse(), decoders.Strip(" ", left=1)]
        )
    return tokenizer


def takes(method: Any, parameter: str) -> bool:
    """Tells whether a model's method has a parameter, which depends on its family and on the release."""
    return parameter in inspect.signature(method).parameters


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """Sets it for this config alone. The model's public method walks all its modules at every call."""
    config._attn_implementation_internal = name


def experts_implementation(config: PreTrainedConfig) -> str | None:
    return config._experts_implementation


def experts_gate(experts: Any) -> Any:
    """Returns the function from the gate and up states to the input of the down projection."""
    return experts._apply_gate


def post_expert_norm(experts: Any) -> Any:
    return experts._apply_post_expert_norm


def flash_implementations(kind: type[PreTrainedModel] | None) -> list[str] | None:
    """Returns the flash kernels that a class of model is limited to, if it is."""
    return getattr(kind, "_compatible_flash_implementations", None)


def can_replace_attention(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def detach_from_model_config(generation: GenerationConfig) -> None:
    """Keeps transformers from taking the stop tokens from config.json again."""
    generation._from_model_config = False


def mend_tokenizer(tokenizer: PreTrainedTokenizerBase) -> None:
    """Replaces the old `_pad` of a model's own code, which rejects `padding_side` on every call."""
    if not takes(tokenizer._pad, "padding_side"):
        tokenizer._pad = MethodType(PreTrainedTokenizerBase._pad, tokenizer)


def compile_template(text: str) -> jinja2.Template:
    """Compiles a chat template in the sandbox that transformers renders it in."""
    return chat_template_utils._compile_jinja_template(text)


def cached_file_or_none(repository: str, name: str, **options: Any) -> str | None:
    return cached_file(repository, name, _raise_exceptions_for_missing_entries=False, **options)


def use_one_gpu(args: TrainingArguments) -> None:
    """Keeps the batch sizes that callbacks and trackers read from being multiplied for DataParallel."""
    args._n_gpu = min(args.n_gpu, 1)


def fingerprint_or_self(data: Any) -> Any:
    """Returns the hash that a `datasets.Dataset` keeps of its content, and any other data as it is."""
    return getattr(data, "_fingerprint", data)


def base_of_view(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def rendezvous_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def response_templates_of_trl() -> list[dict[str, Any]]:
    """Lists trl's response templates. Its public function knows only unchanged chat templates."""
    from trl import chat_template_utils

    return [
        value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value
    ]


def set_cuda_device_lazily(index: int) -> None:
    """Chooses the default GPU, but takes none of its memory unless CUDA is used."""
    torch.cuda._lazy_call(lambda: torch.cuda.set_device(index % torch.cuda.device_count()))
