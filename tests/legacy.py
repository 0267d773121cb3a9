"""Tiny ChatGLM and first-generation Qwen checkpoints in their original layout, and what they compute."""

import base64
import io
import json
import re

import sentencepiece
import torch
from safetensors.torch import save_file
from torch.nn.functional import gelu, layer_norm, linear, rms_norm, silu
from transformers import LlamaTokenizer

from tiny import CHATS, make_model

WIDTH, INNER, HEADS, SIZE, LAYERS, VOCABULARY = 32, 48, 4, 8, 2, 512
CHATGLM = {
    "model_type": "chatglm",
    "auto_map": {"AutoConfig": "configuration_chatglm.ChatGLMConfig"},
    "padded_vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "ffn_hidden_size": INNER,
    "num_layers": LAYERS,
    "num_attention_heads": HEADS,
    "multi_query_attention": True,
    "multi_query_group_num": 2,
    "kv_channels": SIZE,
    "add_qkv_bias": True,
    "layernorm_epsilon": 1e-2,
    "seq_length": 512,
    "torch_dtype": "float32",
}
QWEN = {
    "model_type": "qwen",
    "auto_map": {"AutoConfig": "configuration_qwen.QWenConfig"},
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "kv_channels": SIZE,
    "layer_norm_epsilon": 1e-2,
    "rotary_emb_base": 500,
    "seq_length": 512,
}
SOP = 6  # of the first ChatGLM
RANKS = {
    piece: rank
    for rank, piece in enumerate([*(bytes([n]) for n in range(256)), b"th", b"the", b" the", b"er"])
}


def write_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(message["content"] for row in CHATS for message in row["messages"]),
        model_writer=model,
        byte_fallback=True,
        minloglevel=2,
        **{
            "model_type": "bpe",
            "vocab_size": 380,
            "normalization_rule_name": "identity",
            "remove_extra_whitespaces": False,
        }
        | options,
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def save_with_sentencepiece(folder, family):
    """Saves a model whose tokenizer is laid out as Gemma's and Phi-3's are published, with added tokens."""
    folder.mkdir()
    pieces = write_sentencepiece(folder / "tokenizer.model", add_dummy_prefix=False).vocab_size()
    tokenizer = LlamaTokenizer.from_pretrained(folder, add_prefix_space=False, add_bos_token=True)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<start_of_turn>", "<end_of_turn>"]})
    tokenizer.save_pretrained(folder)
    sizes = {"vocab_size": pieces + 4, "hidden_size": 128, "intermediate_size": 64, "head_dim": 32}
    family_config = {
        "gemma2": {
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window": 4096,
        }
    }
    make_model(
        family,
        tokenizer.eos_token_id,
        bos_token_id=tokenizer.bos_token_id,
        **sizes,
        **family_config.get(family, {}),
    ).save_pretrained(folder)
    return folder


def save_chatglm(folder, version, **changes):
    layer = {
        "input_layernorm.weight": [WIDTH],
        "self_attention.query_key_value.weight": [(HEADS + 4) * SIZE, WIDTH],
        "self_attention.query_key_value.bias": [(HEADS + 4) * SIZE],
        "self_attention.dense.weight": [WIDTH, WIDTH],
        "post_attention_layernorm.weight": [WIDTH],
        "mlp.dense_h_to_4h.weight": [2 * INNER, WIDTH],
        "mlp.dense_4h_to_h.weight": [WIDTH, INNER],
    }
    shapes = {
        "transformer.embedding.word_embeddings.weight": [VOCABULARY, WIDTH],
        "transformer.rotary_pos_emb.inv_freq": [2],
        **{f"transformer.encoder.layers.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer},
        "transformer.encoder.final_layernorm.weight": [WIDTH],
        "transformer.output_layer.weight": [VOCABULARY, WIDTH],
    }
    weights = _save(folder, CHATGLM | changes, shapes, "pytorch_model", ".bin", torch.save)
    write_sentencepiece(folder / "tokenizer.model")
    roles = ["<|user|>"] * (version == 3)
    (folder / "tokenization_chatglm.py").write_text(
        f"roles = {roles}\nraise SystemExit('This must not run.')"
    )
    return weights


def save_qwen(folder, **changes):
    layer = {
        "ln_1.weight": [WIDTH],
        "attn.c_attn.weight": [3 * WIDTH, WIDTH],
        "attn.c_attn.bias": [3 * WIDTH],
        "attn.c_proj.weight": [WIDTH, WIDTH],
        "ln_2.weight": [WIDTH],
        "mlp.w1.weight": [INNER, WIDTH],
        "mlp.w2.weight": [INNER, WIDTH],
        "mlp.c_proj.weight": [WIDTH, INNER],
    }
    shapes = {
        "transformer.wte.weight": [VOCABULARY, WIDTH],
        **{f"transformer.h.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer},
        "transformer.ln_f.weight": [WIDTH],
        "lm_head.weight": [VOCABULARY, WIDTH],
    }
    weights = _save(folder, QWEN | changes, shapes, "model", ".safetensors", save_file)
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in RANKS.items())
    (folder / "qwen.tiktoken").write_text("".join(lines))
    return weights


def save_baichuan(folder, **changes):
    layer = {
        "input_layernorm.weight": [WIDTH],
        "self_attn.W_pack.weight": [3 * WIDTH, WIDTH],
        "self_attn.o_proj.weight": [WIDTH, WIDTH],
        "post_attention_layernorm.weight": [WIDTH],
        "mlp.gate_proj.weight": [INNER, WIDTH],
        "mlp.up_proj.weight": [INNER, WIDTH],
        "mlp.down_proj.weight": [WIDTH, INNER],
    }
    shapes = {
        "model.embed_tokens.weight": [VOCABULARY, WIDTH],
        **{f"model.layers.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer},
        "model.norm.weight": [WIDTH],
        "lm_head.weight": [VOCABULARY, WIDTH],
    }
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": INNER,
        "max_position_embeddings": 512,
    }
    config = {
        "model_type": "baichuan",
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "rms_norm_eps": 1e-2,
    }
    weights = _save(folder, config | sizes | changes, shapes, "pytorch_model", ".bin", torch.save)
    write_sentencepiece(
        folder / "tokenizer.model",
        add_dummy_prefix=False,
        control_symbols=["<reserved_106>", "<reserved_107>"],
    )
    (folder / "generation_config.json").write_text(json.dumps({"user_token_id": 3, "assistant_token_id": 4}))
    (folder / "modeling_baichuan.py").write_text("class NormHead: raise SystemExit('This must not run.')")
    return weights


def save_first_chatglm(folder, **changes):
    layer = {
        "input_layernorm": [WIDTH],
        "attention.query_key_value": [3 * WIDTH, WIDTH],
        "attention.dense": [WIDTH, WIDTH],
        "post_attention_layernorm": [WIDTH],
        "mlp.dense_h_to_4h": [INNER, WIDTH],
        "mlp.dense_4h_to_h": [WIDTH, INNER],
    }
    modules = {f"layers.{n}.{name}": layer[name] for n in range(LAYERS) for name in layer} | {
        "final_layernorm": [WIDTH]
    }
    shapes = {"transformer.word_embeddings.weight": [VOCABULARY, WIDTH]}
    for name, shape in modules.items():
        shapes |= {f"transformer.{name}.weight": shape, f"transformer.{name}.bias": shape[:1]}
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "inner_hidden_size": INNER,
        "max_sequence_length": 512,
    }
    tokens = {
        "mask_token_id": 4,
        "gmask_token_id": 5,
        "bos_token_id": SOP,
        "eos_token_id": 7,
        "pad_token_id": 3,
    }
    config = {
        "model_type": "chatglm",
        "num_layers": LAYERS,
        "num_attention_heads": HEADS,
        "layernorm_epsilon": 1e-2,
    }
    weights = _save(folder, config | sizes | tokens | changes, shapes, "pytorch_model", ".bin", torch.save)
    pieces = ["[MASK]", "[gMASK]", "<sop>", "<eop>", "<n>", "<|tab|>", "<|blank_2|>", "<|blank_3|>"]
    options = {
        "normalization_rule_name": "nmt_nfkc",
        "remove_extra_whitespaces": True,
        "hard_vocab_limit": False,
    }
    write_sentencepiece(
        folder / "ice_text.model", model_type="unigram", pad_id=3, user_defined_symbols=pieces, **options
    )
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "ChatGLMTokenizer"}))
    (folder / "modeling_chatglm.py").write_text("raise SystemExit('This must not run.')")
    return weights


def _save(folder, config, shapes, stem, suffix, save):
    folder.mkdir()
    torch.manual_seed(0)
    weights = {name: torch.randn(shape) * 0.2 + (len(shape) == 1) for name, shape in shapes.items()}
    places = {name: f"{stem}-0000{index % 2 + 1}-of-00002{suffix}" for index, name in enumerate(weights)}
    for file in set(places.values()):
        save({name: weights[name] for name in weights if places[name] == file}, folder / file)
    (folder / f"{stem}{suffix}.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def chatglm_logits(weights, ids, theta=10_000, stretch=1, prefix=None):
    """RoPE turns neighbouring pairs, in the first half of each head."""
    turn = _turns(len(ids), SIZE // 4, theta, stretch)

    def rotate(states):
        pairs = torch.view_as_complex(states[..., : SIZE // 2].unflatten(-1, (-1, 2)).contiguous())
        return torch.cat([torch.view_as_real(pairs * turn).flatten(-2), states[..., SIZE // 2 :]], -1)

    x = weights["transformer.embedding.word_embeddings.weight"][ids]
    for n in range(LAYERS):
        w = _under(weights, f"transformer.encoder.layers.{n}.")
        fused = w["self_attention.query_key_value.weight"], w["self_attention.query_key_value.bias"]
        heads = linear(_norm(x, w["input_layernorm.weight"]), *fused).unflatten(1, (-1, SIZE))
        q, k, v = heads.split([HEADS, 2, 2], 1)
        k, v = (states.repeat_interleave(2, 1) for states in _after(prefix, n, rotate(k), v))
        x = x + linear(_attend(rotate(q), k, v), w["self_attention.dense.weight"])
        gate, up = linear(
            _norm(x, w["post_attention_layernorm.weight"]), w["mlp.dense_h_to_4h.weight"]
        ).chunk(2, 1)
        x = x + linear(silu(gate) * up, w["mlp.dense_4h_to_h.weight"])
    x = _norm(x, weights["transformer.encoder.final_layernorm.weight"])
    return linear(x, weights["transformer.output_layer.weight"])


def qwen_logits(weights, ids, theta=QWEN["rotary_emb_base"]):
    """RoPE pairs each number of a head's first half with one of its second."""
    turn = _turns(len(ids), SIZE // 2, theta)

    def rotate(states):
        turned = torch.complex(*states.chunk(2, -1)) * turn
        return torch.cat([turned.real, turned.imag], -1)

    x = weights["transformer.wte.weight"][ids]
    for n in range(LAYERS):
        w = _under(weights, f"transformer.h.{n}.")
        fused = linear(_norm(x, w["ln_1.weight"]), w["attn.c_attn.weight"], w["attn.c_attn.bias"])
        q, k, v = fused.unflatten(1, (3, HEADS, SIZE)).unbind(1)
        x = x + linear(_attend(rotate(q), rotate(k), v), w["attn.c_proj.weight"])
        normed = _norm(x, w["ln_2.weight"])
        inner = linear(normed, w["mlp.w1.weight"]) * silu(linear(normed, w["mlp.w2.weight"]))
        x = x + linear(inner, w["mlp.c_proj.weight"])
    return linear(_norm(x, weights["transformer.ln_f.weight"]), weights["lm_head.weight"])


def baichuan_logits(weights, ids):
    """It is Qwen by other names, without biases, and with rows of length 1 in its head."""
    names = {"input_layernorm": "ln_1", "post_attention_layernorm": "ln_2", "self_attn.W_pack": "attn.c_attn"}
    names |= {"self_attn.o_proj": "attn.c_proj", "up_proj": "w1", "gate_proj": "w2", "down_proj": "c_proj"}
    names |= {
        "model.layers": "transformer.h",
        "model.embed_tokens": "transformer.wte",
        "model.norm": "transformer.ln_f",
    }
    renamed = {
        re.sub("|".join(names), lambda old: names[old[0]], name): weight for name, weight in weights.items()
    }
    renamed["lm_head.weight"] = renamed["lm_head.weight"] / renamed["lm_head.weight"].norm(
        dim=1, keepdim=True
    )
    return qwen_logits(
        renamed | {f"transformer.h.{n}.attn.c_attn.bias": None for n in range(LAYERS)}, ids, 10_000
    )


def first_chatglm_logits(weights, ids, prefix=None):
    """Half of a head turns by the position in the prompt, and half by that in the completion."""
    start = ids.index(SOP)
    positions = [(index, 0) if index < start else (start - 1, index - start + 1) for index in range(len(ids))]
    angles = (
        torch.tensor(positions)[..., None]
        * (10_000 ** -(torch.arange(SIZE // 4) / (SIZE // 4))).half().float()
    )

    def rotate(states):
        halves = zip(states.chunk(2, -1), torch.polar(torch.ones_like(angles), angles).unbind(1), strict=True)
        turned = [torch.complex(*half.chunk(2, -1)) * turn[:, None] for half, turn in halves]
        return torch.cat([part for pair in turned for part in (pair.real, pair.imag)], -1)

    def apply(name, x):
        weight, bias = (weights[f"transformer.{name}.{part}"] for part in ("weight", "bias"))
        return layer_norm(x, [WIDTH], weight, bias, 1e-2) if "norm" in name else linear(x, weight, bias)

    x = weights["transformer.word_embeddings.weight"][ids]
    for n in range(LAYERS):
        x = apply(f"layers.{n}.input_layernorm", x)
        q, k, v = apply(f"layers.{n}.attention.query_key_value", x).view(len(ids), HEADS, -1).chunk(3, -1)
        attended = _attend(rotate(q), *_after(prefix, n, rotate(k), v), both_ways=start)
        x = apply(
            f"layers.{n}.post_attention_layernorm",
            56**0.5 * x + apply(f"layers.{n}.attention.dense", attended),
        )
        inner = gelu(apply(f"layers.{n}.mlp.dense_h_to_4h", x), approximate="tanh")
        x = 56**0.5 * x + apply(f"layers.{n}.mlp.dense_4h_to_h", inner)
    return linear(apply("final_layernorm", x), weights["transformer.word_embeddings.weight"])


def _under(weights, prefix):
    return {name.removeprefix(prefix): weight for name, weight in weights.items()}


def _norm(x, weight):
    return rms_norm(x, [WIDTH], weight, eps=1e-2)


def _turns(length, pairs, theta, stretch=1):
    angles = torch.outer(torch.arange(length) / stretch, theta ** -(torch.arange(pairs) / pairs))
    return torch.polar(torch.ones_like(angles), angles)[:, None]


def _attend(q, k, v, both_ways=0):
    """Any surplus of keys is a prefix. All queries see the `both_ways` keys that follow it."""
    mask = torch.full((len(q), len(k)), -torch.inf).triu(1 + len(k) - len(q))
    mask[:, : len(k) - len(q) + both_ways] = 0
    scores = torch.einsum("qhd,khd->hqk", q, k) / SIZE**0.5 + mask
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)


def _after(prefix, layer, k, v):
    if prefix is None:
        return k, v
    layer_prefix = prefix.view(len(prefix), LAYERS, 2, -1, SIZE)[:, layer]
    return torch.cat([layer_prefix[:, 0], k]), torch.cat([layer_prefix[:, 1], v])
