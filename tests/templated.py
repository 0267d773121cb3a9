"""Publishers' templates on a byte tokenizer, and generated chats to put through them."""

import os
import random
import re
from importlib.resources import files
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llmtune.core.config.data_options import ChatConfig
from llmtune.data.chat.preprocessing import open_preprocessor

FOLDERS = [files("trl") / "chat_templates", *filter(None, os.environ.get("MORE_TEMPLATES", "").split(":"))]
TEMPLATES = {
    path.stem: path
    for folder in FOLDERS
    for path in sorted(Path(folder).glob("*.jinja"))
    if "_training" not in path.name
}
# The tokens that these publishers' generation configs stop on.
STOPS = {
    "<|return|>": ["<|return|>", "<|call|>"],
    "<|observation|>": ["<|user|>", "<|observation|>"],
    "<turn|>": ["<turn|>", "<|tool_response>"],
    "<|content_model_end_sampling|>": ["<|content_model_end_sampling|>"],
    "<|end_of_msg|>": ["<|end_of_msg|>"],
    "<|END_OF_TURN_TOKEN|>": ["<|END_OF_TURN_TOKEN|>"],
    "<|eom_id|>": ["<|eot_id|>", "<|eom_id|>"],
    "[e~[": ["[e~["],
}
SPECIAL = r"<\|[\w▁]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z_]{4,}\]"  # noqa: RUF001
PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides.", "parameters": PORT}}]
FORMS = {
    "reasoning_content": lambda thought, text: {"reasoning_content": thought, "content": text},
    "thinking": lambda thought, text: {"thinking": thought, "content": text},
    "reasoning": lambda thought, text: {"reasoning": thought, "content": text},
    "part": lambda thought, text: {
        "content": [{"type": "thinking", "thinking": thought}, *[{"type": "text", "text": text}] * bool(text)]
    },
    "inline": lambda thought, text: {"content": f"<think>\n{thought}\n</think>\n\n{text}"},
}


def tokenizer_for(name):
    """Returns a tokenizer with the template and its special tokens, and the ids that its model stops on."""
    template, level = TEMPLATES[name].read_text(encoding="utf-8"), pre_tokenizers.ByteLevel
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(sorted(level.alphabet()))}, []))
    backend.pre_tokenizer, backend.decoder = level(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", eos_token="<eos>", chat_template=template
    )
    stops = ["<eos>", *next((tokens for sign, tokens in STOPS.items() if sign in template), [])]
    tokenizer.add_tokens(sorted({*stops, *re.findall(SPECIAL, template)}), special_tokens=True)
    return tokenizer, tokenizer.convert_tokens_to_ids(stops)


def preprocessor_for(name, **options):
    return open_preprocessor(*tokenizer_for(name), ChatConfig(**options))


def make_chat(seed, has_remarks=True):
    """Returns messages, in which reasoning is under the key `thought`, and tools. Every text is unique."""
    generator, numbers = random.Random(seed), iter(range(100, 1000))
    has_tools, share_reasoned = seed % 2, (0, 0.6, 1)[seed % 3]

    def assistant(**keys):
        reasoned = (
            {"thought": f"Thought{next(numbers)}, so.\n\nYes."} if generator.random() < share_reasoned else {}
        )
        return {"role": "assistant", "content": "", **keys, **reasoned}

    role = generator.choice([None, None, "system", "system", "developer"])
    messages = [{"role": role, "content": "Be brief."}] if role else []
    for exchange in range(generator.randint(1, 3)):
        messages.append({"role": "user", "content": f"Question{next(numbers)}?"})
        for _ in range(generator.randint(not exchange, 2) if has_tools else 0):
            calls = [
                {
                    "id": f"call00{number}",
                    "type": "function",
                    "function": {"name": "tide", "arguments": {"port": f"Port{number}"}},
                }
                for number in (next(numbers) for _ in range(generator.choice([1, 1, 1, 1, 2])))
            ]
            remark = f"Remark{next(numbers)}." if generator.random() < 0.15 * has_remarks else ""
            messages.append(assistant(content=remark, tool_calls=calls))
            messages += [
                {
                    "role": "tool",
                    "name": "tide",
                    "tool_call_id": call["id"],
                    "content": f"Result{next(numbers)}",
                }
                for call in calls
            ]
        messages.append(assistant(content=f"Answer{next(numbers)}."))
    return messages, TOOLS if has_tools else None


def in_form(messages, form):
    """Writes each thought in a form. With None, it is left out."""
    return [
        {key: value for key, value in message.items() if key != "thought"}
        | (FORMS[form](message["thought"], message["content"]) if form and "thought" in message else {})
        for message in messages
    ]
