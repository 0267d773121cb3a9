"""Makes the system prompt and the source prefix a template's defaults, so that they travel with the model.

The defaults are a preamble to the template, in the plain Jinja that servers' own engines also run.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping

from transformers import PreTrainedTokenizerBase

from llmtune.core.config.data_options import ChatConfig
from llmtune.core.redaction import redact_all
from llmtune.data.formats.layouts import Chat

logger = logging.getLogger(__name__)

_RULES = {
    "system_prompt": """\
{%- if messages and messages[0]['role'] != 'system' and messages[0]['role'] != 'developer' -%}
    {%- set messages = [{'role': 'system', 'content': llmtune_system_prompt}] + messages -%}
{%- endif -%}
""",
    "source_prefix": """\
{%- set llmtune_chat = namespace(turns=[], is_asked=false) -%}
{%- for turn in messages -%}
    {%- set is_first = turn['role'] == 'user' and not llmtune_chat.is_asked -%}
    {%- set llmtune_chat.is_asked = llmtune_chat.is_asked or is_first -%}
    {%- if is_first and turn['content'] is string and not turn['content'].startswith(llmtune_source_prefix) -%}
        {%- set question = {'role': 'user', 'content': llmtune_source_prefix + turn['content']} -%}
    {%- elif is_first and turn['content'] is not string and not (turn['content'][0]['text'] or '').startswith(llmtune_source_prefix) -%}
        {%- set question = {'role': 'user', 'content': [{'type': 'text', 'text': llmtune_source_prefix}] + turn['content']} -%}
    {%- else -%}
        {%- set question = turn -%}
    {%- endif -%}
    {%- set llmtune_chat.turns = llmtune_chat.turns + [question] -%}
{%- endfor -%}
{%- set messages = llmtune_chat.turns -%}
""",
}
INSTRUCTIONS = tuple(_RULES)
_START, _END = "{#- llmtune: defaults from training -#}\n", "{#- llmtune: end of defaults #}\n"
_PREAMBLE = re.compile(rf"{re.escape(_START)}.*?\n{re.escape(_END)}", re.DOTALL)
_VALUE = re.compile(rf'^{{%- set llmtune_({"|".join(INSTRUCTIONS)}) = (".*") -%}}$', re.MULTILINE)


def instructed(chat: Chat, system_prompt: str | None, source_prefix: str | None) -> Chat:
    """Does to a chat what the preamble does."""
    messages = list(chat.messages)
    if system_prompt and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": system_prompt})
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if (
        source_prefix
        and first is not None
        and not (text := messages[first]["content"]).startswith(source_prefix)
    ):
        messages[first] = messages[first] | {"content": source_prefix + text}
    return chat.of(messages)


def uninstructed(chat: Chat, original: Chat, system_prompt: str | None, source_prefix: str | None) -> Chat:
    """Takes out what `instructed` added to the `original`, which leaves what another model should read."""
    messages = list(chat.messages)
    if system_prompt and original.messages[0]["role"] not in ("system", "developer"):
        del messages[0]
    question = next((message["content"] for message in original.messages if message["role"] == "user"), "")
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if source_prefix and first is not None and not question.startswith(source_prefix):
        messages[first] = messages[first] | {
            "content": messages[first]["content"].removeprefix(source_prefix)
        }
    return chat.of(messages)


def instructions_of(tokenizer: PreTrainedTokenizerBase) -> dict[str, str]:
    templates = tokenizer.chat_template or ""
    template = next(iter(templates.values())) if isinstance(templates, dict) else templates
    preamble = _PREAMBLE.search(template)
    return {name: json.loads(text) for name, text in _VALUE.findall(preamble[0])} if preamble else {}


def set_instructions(tokenizer: PreTrainedTokenizerBase, values: Mapping[str, str | None]) -> None:
    """Replaces the template's preamble. JSON's strings are also Jinja's, so the text cannot act as code."""
    rules = "".join(
        f"{{%- set llmtune_{name} = {json.dumps(text, ensure_ascii=False)} -%}}\n{rule}"
        for name, rule in _RULES.items()
        if (text := values.get(name))
    )
    preamble = _START + rules + _END if rules else ""
    tokenizer.chat_template = _each(tokenizer, lambda template: preamble + _PREAMBLE.sub("", template))


def bare_template(tokenizer: PreTrainedTokenizerBase) -> object:
    return _each(tokenizer, lambda template: _PREAMBLE.sub("", template))


def warn_of_secrets(config: ChatConfig) -> None:
    for name in (*INSTRUCTIONS, "chat_template_kwargs"):
        if redact_all(getattr(config, name)) != getattr(config, name):
            logger.warning(
                "--%s holds what looks like a token, a login or a secret variable's value. It is used as it "
                "is, and is saved with the model.",
                name,
            )


def _each(tokenizer: PreTrainedTokenizerBase, change: Callable[[str], str]) -> object:
    templates = tokenizer.chat_template
    if isinstance(templates, dict):
        return {name: change(template) for name, template in templates.items()}
    return templates and change(templates)
