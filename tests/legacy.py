"""Tiny ChatGLM and first-generation Qwen checkpoints in their original layout, and what they compute."""

import base64
import io
import json

import sentencepiece
import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, silu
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
RANKS = {
    piece: rank
    for rank, piece in enumerate([*(bytes([n]) for n in range(256)), b"th", b"the", b" the", b"er"])
}


def write_sentencepiece(path, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(message["content"] for row in CHATS for message in row["messages"]),
        model_writer=model,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **options,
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
    own = {
        "gemma2": {
            "query_pre_attn_scalar": 32,
            "attn_logit_softcapping": 50.0,
            "final_logit_softcapping": 30.0,
            "sliding_window": 4096,
        }
    }
    make_model(
        family, tokenizer.eos_token_id, bos_token_id=tokenizer.bos_token_id, **sizes, **own.get(family, {})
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


def chatglm_logits(weights, ids, theta=10_000, stretch=1):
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
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        x = x + linear(_attend(rotate(q), rotate(k), v), w["self_attention.dense.weight"])
        gate, up = linear(
            _norm(x, w["post_attention_layernorm.weight"]), w["mlp.dense_h_to_4h.weight"]
        ).chunk(2, 1)
        x = x + linear(silu(gate) * up, w["mlp.dense_4h_to_h.weight"])
    x = _norm(x, weights["transformer.encoder.final_layernorm.weight"])
    return linear(x, weights["transformer.output_layer.weight"])


def qwen_logits(weights, ids):
    """RoPE pairs each number of a head's first half with one of its second."""
    turn = _turns(len(ids), SIZE // 2, QWEN["rotary_emb_base"])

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


def _under(weights, prefix):
    return {name.removeprefix(prefix): weight for name, weight in weights.items()}


def _norm(x, weight):
    return rms_norm(x, [WIDTH], weight, eps=1e-2)


def _turns(length, pairs, theta, stretch=1):
    angles = torch.outer(torch.arange(length) / stretch, theta ** -(torch.arange(pairs) / pairs))
    return torch.polar(torch.ones_like(angles), angles)[:, None]


def _attend(q, k, v):
    scores = torch.einsum("qhd,khd->hqk", q, k) / SIZE**0.5 + torch.full((len(q), len(q)), -torch.inf).triu(1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v).flatten(1)
