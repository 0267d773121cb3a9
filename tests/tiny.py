"""Tiny real models, a real tokenizer and a few chats, all made on the spot."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

ROOT = Path(__file__).parents[1]
VOCABULARY = 384
BOS, EOS, START, END = "<s>", "</s>", "<|im_start|>", "<|im_end|>"
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gpt2": {},
    "glm": {},
    "glm4": {},
    "granite": {"logits_scaling": 4.0},
    "qwen3_moe": _EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_next": _EXPERTS | _LINEAR_ATTENTION | {"shared_expert_intermediate_size": 16},
    "bloom": {},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
}
# These have dense layers and shared experts, whose names are those that the fused experts once had.
_SHARED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
}
_LATENT = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
WITH_SHARED_EXPERTS = {"glm4_moe": _SHARED, "deepseek_v3": _SHARED | _LATENT | {"num_key_value_heads": 4}}
_MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 8,
    "mamba_d_state": 4,
    "mamba_n_groups": 2,
    "mamba_chunk_size": 8,
}
_STATE_SPACE = {"n_groups": 2, "chunk_size": 8}
# These have recurrent layers, as lfm2 and qwen3_next do.
HYBRIDS = {
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_5_moe_text": FAMILIES["qwen3_next"],
    "olmo_hybrid": _LINEAR_ATTENTION,
    "kimi_linear": _LATENT
    | _EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4}
    | {"linear_head_dim": 8, "linear_num_heads": 4},
    "nemotron_h": _STATE_SPACE
    | {"layer_types": ["linear_attention", "mlp", "full_attention"], "num_hidden_layers": 3}
    | {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4},
    "granitemoehybrid": _MAMBA
    | {
        "layer_types": ["linear_attention", "full_attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 48,
    },
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 64},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "mamba2": _STATE_SPACE | {"num_heads": 8, "state_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
}
CANNOT_PACK = ("bloom", "llama4_text", "jamba")


def chat(*texts, system=None):
    """The user and the assistant speak in turn."""
    messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + messages}


RULES = "You answer in few words, and you never guess."
CHATS = [
    chat("Name a colour.", "Blue."),
    chat("Count to nine.", "One, two, three, four, five, six, seven, eight, nine."),
    chat("What do bees make?", "Honey.", "And cows?", "Cows give milk.", system=RULES),
    chat("Is the sea salty?", "Yes, it is.", system=RULES),
    chat("Say hello.", "Hello there, and welcome to the harbour."),
    chat("Where do owls sleep?", "In hollow trees, mostly by day.", system=RULES),
    chat("Add two and two.", "4"),
    chat("What melts in spring?", "Snow melts, and the rivers rise.", "Why?", "The sun is higher."),
]
PAIRS = [
    {
        "prompt": row["messages"][:-1],
        "chosen": row["messages"][-1]["content"],
        "rejected": f"Go away{'!' * index}",
    }
    for index, row in enumerate(CHATS)
]
THUMBS = [
    {"prompt": row["messages"][:-1], "completion": row["messages"][-1:], "label": index % 4 != 1}
    for index, row in enumerate(CHATS)
]

# Two records share a context, two others their prompt, and the last context is long.
DOCUMENTED = [
    {"context": context, "prompt": prompt, "response": response}
    for context, prompt, response in (
        ("Bees make honey.", "What do they make?", "Honey."),
        ("Bees make honey.", "Who makes it?", "Bees."),
        ("Cows give milk.", "What do they make?", "Milk."),
        (
            "Owls sleep in hollow trees, mostly by day. Snow melts in spring, and the rivers rise.",
            "Where?",
            "In trees.",
        ),
    )
]


@functools.cache
def _trained_tokenizer():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    texts = [f"{message['role']}\n{message['content']}" for row in CHATS for message in row["messages"]]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=[BOS, EOS, START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=[(BOS, 0)])
    return backend.to_str()


def make_tokenizer(template=TEMPLATE, eos=END):
    """It adds a BOS token, and pads with its end token, as many real ones do."""
    backend = Tokenizer.from_str(_trained_tokenizer())
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=BOS, eos_token=eos, pad_token=eos, chat_template=template
    )


def make_model(family="llama", eos_id=3, **changes):
    """Weights are larger than usual, so that a wrong mask or position moves the logits."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family not in ("gpt2", "bloom"):
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    tokens = {"bos_token_id": 0, "eos_token_id": eos_id, "pad_token_id": None}
    config = AutoConfig.for_model(
        family,
        **sizes
        | tokens
        | {"initializer_range": 0.15}
        | (FAMILIES | WITH_SHARED_EXPERTS | HYBRIDS).get(family, {})
        | changes,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


def save_model(folder, family="llama", template=TEMPLATE, eos=END, **changes):
    tokenizer = make_tokenizer(template, eos)
    make_model(family, tokenizer.eos_token_id, **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_mxfp4(folder, plain_folder):
    """A gpt-oss in the published layout, and the same model with its experts decoded by hand."""
    model = make_model("gpt_oss", intermediate_size=64).bfloat16()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, stored = torch.cat([values, -values]), {}
    for name, weight in model.state_dict().items():
        if weight.ndim < 3:
            stored[name] = weight
            continue
        experts, inputs, outputs = weight.shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
        exponents = torch.randint(-5, -3, codes.shape[:-1])
        weight.copy_((values[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
        stored[f"{name}_blocks"] = (codes[..., 0::2] + 16 * codes[..., 1::2]).byte()
        stored[f"{name}_scales"] = (exponents + 127).byte()
    model.save_pretrained(plain_folder)
    unquantized = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    model.config.quantization_config = {"quant_method": "mxfp4", "modules_to_not_convert": unquantized}
    model.config.dtype = None
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    for destination in (folder, plain_folder):
        make_tokenizer().save_pretrained(destination)
    return folder, plain_folder


def save_multimodal(folder, family):
    text = make_model().config.to_diff_dict()
    text = {
        name: text[name] for name in text if name.endswith(("size", "heads", "layers", "dim", "range", "_id"))
    }
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
    if family == "gemma3":
        vision |= {"num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 8}
        text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    else:
        vision |= {"depth": 3, "num_heads": 2, "out_hidden_size": 32}
        hybrid = FAMILIES["qwen3_next"]
        text |= {name: hybrid[name] for name in hybrid if name.startswith(("linear", "layer"))}
    options = {"mm_tokens_per_image": 4} if family == "gemma3" else {}
    config = AutoConfig.for_model(family, text_config=text, vision_config=vision, **options)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def save_classifier(folder):
    tokenizer, config = make_tokenizer(), make_model(pad_token_id=3).config
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_records(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def read_records(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]
