"""Tiny real vision-language models with their own processors, a few chats with images, and stock results."""

import copy
import random
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
import transformers
from peft import PeftModel
from PIL import Image
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast
from transformers.utils import is_torchvision_available

from tiny import BOS, END, _trained_tokenizer

FAMILIES = ("idefics3", "qwen2_5_vl", "qwen3_vl", "gemma3", "llava")  # SmolVLM-256M is an idefics3
_QWEN = ("<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>")
_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_TOKENS = {
    "idefics3": ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_TILES),
    "gemma3": ("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    "llava": ("<image>",),
}
# As LLaVA's own, its template takes only typed parts, and leaves the BOS token to the processor.
_PARTS = "{% for part in message.content %}{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}"
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\nCONTENT<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@contextmanager
def without_video():
    """Qwen's processors come with one for video, which alone needs torchvision."""
    with ExitStack() as stack:
        for name in () if is_torchvision_available() else ("Qwen2_5_VLProcessor", "Qwen3VLProcessor"):
            parts = classmethod(lambda _: ["image_processor", "tokenizer"])
            stack.enter_context(patch.object(getattr(transformers, name), "get_attributes", parts))
        yield


def _tokenizer(family):
    tokens, named = _TOKENS.get(family, _QWEN), {}
    if family == "gemma3":
        named = dict(zip(("boi_token", "image_token", "eoi_token"), tokens, strict=True))
    backend = Tokenizer.from_str(_trained_tokenizer())
    backend.add_special_tokens(list(tokens))
    image, content = "".join(_QWEN[:3]) if family.startswith("qwen") else tokens[0], _PARTS
    if family != "llava":
        content = "{% if message.content is string %}{{ message.content }}{% else %}" + _PARTS + "{% endif %}"
    template = "{{ bos_token }}" * (family != "llava") + _TEMPLATE.replace("CONTENT", content)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        eos_token=END,
        pad_token=END,
        chat_template=template.replace("IMAGE", image),
        extra_special_tokens=named,
    )


def _parts(family, tokenizer):
    """Returns the processor, and the model's config."""
    t, ids, template_flags = (
        transformers,
        tokenizer.convert_tokens_to_ids,
        {"chat_template": tokenizer.chat_template},
    )
    text = {"vocab_size": 448, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.15}
    text |= {"bos_token_id": 0, "eos_token_id": 3, "pad_token_id": None}
    vision = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4, "initializer_range": 0.15}
    square = vision | {"num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    if family == "idefics3":
        images = t.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = t.Idefics3Processor(images, tokenizer, image_seq_len=4, **template_flags)
        options = {"vision_config": square, "image_token_id": ids("<image>"), "pad_token_id": 3}
        text["model_type"] = "llama"
    elif family == "gemma3":
        images = t.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        processor = t.Gemma3Processor(images, tokenizer, image_seq_length=4, **template_flags)
        names = ("boi_token_index", "image_token_index", "eoi_token_index")
        options = {
            "vision_config": square,
            "mm_tokens_per_image": 4,
            **dict(zip(names, ids(_TOKENS[family]), strict=True)),
        }
        text |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
    elif family == "llava":
        images = t.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size={"height": 16, "width": 16})
        template_flags |= {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = t.LlavaProcessor(images, tokenizer, patch_size=4, **template_flags)
        options = {"vision_config": square, "image_token_index": ids("<image>")}
    else:
        images = t.Qwen2VLImageProcessorPil(patch_size=4, min_pixels=64, max_pixels=1024)
        is_old = family == "qwen2_5_vl"
        video = (
            (t.Qwen2VLVideoProcessor if is_old else t.Qwen3VLVideoProcessor)()
            if is_torchvision_available()
            else None
        )
        processor = (t.Qwen2_5_VLProcessor if is_old else t.Qwen3VLProcessor)(
            images, tokenizer, video, **template_flags
        )
        vision |= {"depth": 2, "num_heads": 2, "out_hidden_size": 32}
        vision |= (
            {"window_size": 16, "fullatt_block_indexes": [1]} if is_old else {"num_position_embeddings": 16}
        )
        vision |= {"deepstack_visual_indexes": [0]} if family == "qwen3_vl" else {}
        names = ("vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id")
        options = {"vision_config": vision, **dict(zip(names, ids(_QWEN), strict=True))}
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        if family == "qwen3_5":
            text["rope_parameters"]["partial_rotary_factor"] = 1.0
            text |= {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
            text |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return processor, AutoConfig.for_model(family, text_config=text, initializer_range=0.15, **options)


def save_vision_model(folder, family):
    with without_video():
        processor, config = _parts(family, _tokenizer(family))
        processor.save_pretrained(folder)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1 and not weight.any():  # Gemma's projector starts at zero, and would hide the image
            torch.nn.init.normal_(weight, std=0.15)
    model.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def _message(role, *parts):
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": "image", "image": part}
        for part in parts
    ]
    return {"role": role, "content": content}


def _chat(*turns):
    return [_message(("user", "assistant")[index % 2], *turn) for index, turn in enumerate(turns)]


# The first two differ only in their image's content, and the third has the first one's image.
CHATS = [
    _chat([picture(0), "What is in this picture?"], ["The sea."]),
    _chat([picture(1), "What is in this picture?"], ["Snow, and a river."]),
    _chat([picture(0), "What colour is it?"], ["Blue."]),
    _chat(["Count to three."], ["One, two, three."]),
    _chat(["Compare ", picture(2, (16, 32)), picture(2, (16, 32)), " with ", picture(3)], ["They differ."]),
    _chat(["Say hello."], ["Hello."], [picture(4, (40, 24))], ["An owl."]),
    _chat(["Is the sea salty?"], ["Yes, it is."]),
]
RECORDS = [{"messages": chat} for chat in CHATS]
PAIRS = [
    {"prompt": chat[:-1], "chosen": chat[-1:], "rejected": f"No{'!' * index}"}
    for index, chat in enumerate(CHATS)
]


def with_files(records, folder):
    """Returns the records with each image saved in the folder, and named by its relative path."""

    def saved(value):
        if isinstance(value, Image.Image):
            value.save(folder / (name := f"{hash(value.tobytes()):x}.png"))
            return name
        if isinstance(value, dict):
            return {key: saved(item) for key, item in value.items()}
        return list(map(saved, value)) if isinstance(value, list) else value

    return saved(records)


def load_stock(folder, base=None):
    """Returns the model and the processor of a folder, which is an adapter if it has a base."""
    model = AutoModelForImageTextToText.from_pretrained(base or folder)
    return PeftModel.from_pretrained(
        model, folder, is_trainable=True
    ).eval() if base else model, AutoProcessor.from_pretrained(folder)


def stock_inputs(processor, chat, **options):
    return processor.apply_chat_template(
        copy.deepcopy(chat), tokenize=True, return_dict=True, return_tensors="pt", **options
    )


def stock_logprobs(model, processor, chat):
    """Returns the log-probability of each token of each completion, up to its end token."""
    inputs = stock_inputs(processor, chat)
    ids = inputs["input_ids"][0]
    logprobs = model(**inputs, use_cache=False).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    spans = (
        [
            stock_inputs(processor, chat[:end], add_generation_prompt=end == index)["input_ids"].shape[1]
            for end in (index, index + 1)
        ]
        for index in range(1, len(chat), 2)
    )
    return torch.cat([logprobs[start - 1 : end - 2] for start, end in spans])


def stock_reply(model, processor, prompt, tokens=6):
    inputs = stock_inputs(processor, prompt, add_generation_prompt=True)
    banned = [model.config.image_token_id]
    output = model.generate(**inputs, max_new_tokens=tokens, do_sample=False, suppress_tokens=banned)
    return processor.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
