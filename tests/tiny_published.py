"""Tiny models of today's families, under their publishers' templates, in a form that llama.cpp converts."""

import re
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from tiny import FAMILIES, WITH_SHARED_EXPERTS, make_model

_SIZES = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "initializer_range": 0.05}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 4096}
_EXPERTS = {"moe_intermediate_size": 32, "norm_topk_prob": True}
_DELTA = {
    name: value for name, value in FAMILIES["qwen3_next"].items() if name.startswith(("linear", "layer"))
}
_DELTA |= {"full_attention_interval": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "ssm_state_size": 32, "n_groups": 1, "chunk_size": 32}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64, "global_head_dim": 64}
_LATENT = {
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_IM_END = ["<|im_end|>"]

# The model's type, its template, the tokens that it stops at, and its config.
MODELS = {
    "qwen3": ("qwen3", "qwen3", _IM_END, {}),
    "qwen3.5": (
        "qwen3_5_text",
        "qwen3_5_think",
        _IM_END,
        _DELTA | {"rope_parameters": _SECTIONS, "mtp_num_hidden_layers": 1},
    ),
    "qwen3-moe": ("qwen3_moe", "qwen3_coder", _IM_END, _EXPERTS),
    "qwen3-next": (
        "qwen3_next",
        "qwen3_instruct_2507",
        _IM_END,
        _DELTA | _EXPERTS | {"shared_expert_intermediate_size": 32},
    ),
    "lfm2": ("lfm2", "lfm2_v2", _IM_END, {"block_multiple_of": 32}),
    "nemotron-h": (
        "nemotron_h",
        "nemotron_3_nano",
        _IM_END,
        _MAMBA
        | _EXPERTS
        | {
            "layer_types": ["linear_attention", "full_attention", "moe"],
            "num_hidden_layers": 3,
            "moe_shared_expert_intermediate_size": 32,
        },
    ),
    "nemotron-h dense": ("nemotron_h", "nemotron_3_nano", _IM_END, _MAMBA),
    "gpt-oss": ("gpt_oss", "gptoss", ["<|return|>", "<|call|>"], {"sliding_window": 64}),
    "gemma4": (
        "gemma4_text",
        "gemma4",
        ["<turn|>", "<|tool_response>"],
        _GEMMA | {"hidden_size_per_layer_input": 32},
    ),
    "glm-4.7": (
        "glm4_moe_lite",
        "glm4_7",
        ["<|endoftext|>", "<|user|>", "<|observation|>"],
        WITH_SHARED_EXPERTS["glm4_moe"] | _EXPERTS | _LATENT | {"num_key_value_heads": 2},
    ),
    "ministral": ("ministral3", "mistral_medium_3_5", ["</s>"], {}),
    "llama3.1": ("llama", "llama3_1", ["<|eot_id|>"], {}),
}
_CONTROL = re.compile(r'<\|[a-z_"]+\|?>|<[a-z_]+\|>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<sop>')
_TAGS = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")


def template_of(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def _byte_level(template):
    """It merges only small letters or punctuation, where all engines' own ways of splitting a text agree."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
    backend.train_from_iterator([*re.findall(" ?[a-z]{3,}", template), '{"', '":', ' "', '",', '"}'], trainer)
    return backend


def _like_gemmas():
    pieces = ["<pad>", "<eos>", "<bos>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", "\n", *map(chr, range(33, 127)), "in"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("i", "n")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Replace(" ", "▁")
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return backend


def make_tokenizer(template, stops, like_gemmas=False):
    backend = _like_gemmas() if like_gemmas else _byte_level(template)
    backend.add_special_tokens(["<bos>", *stops, *_CONTROL.findall(template)])
    backend.add_tokens(_TAGS.findall(template))
    if "bos_token" in template:
        bos = [("<bos>", backend.token_to_id("<bos>"))]
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=bos)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token=stops[0], chat_template=template
    )


def save_published(folder, family):
    kind, template, stops, changes = MODELS[family]
    tokenizer = make_tokenizer(template_of(template), stops, family == "gemma4")
    size = len(tokenizer) if family == "gemma4" else len(tokenizer) + -len(tokenizer) % 64
    sizes = {"vocab_size": size} | ({"vocab_size_per_layer_input": size} if family == "gemma4" else {})
    ends = tokenizer.convert_tokens_to_ids(stops)
    model = make_model(kind, ends, **_SIZES | sizes | changes, bos_token_id=tokenizer.bos_token_id)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    if family == "qwen3.5":
        add_draft_layer(folder)
    return folder


def add_draft_layer(folder):
    """Adds Qwen's multi-token prediction, which is like the model's second layer, and returns its weights."""
    weights = load_file(file := folder / "model.safetensors")
    draft = {
        f"mtp.layers.0.{name.partition('layers.1.')[2]}": torch.randn_like(weight)
        for name, weight in weights.items()
        if "layers.1." in name
    }
    norm = draft["mtp.layers.0.input_layernorm.weight"]
    draft |= {
        f"mtp.{name}.weight": norm + 1 for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    draft["mtp.fc.weight"] = torch.randn(len(norm), 2 * len(norm), dtype=norm.dtype)
    save_file(weights | draft, file, {"format": "pt"})
    return draft
