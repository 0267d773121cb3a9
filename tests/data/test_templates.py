"""The built-in templates, against their formats spelt out and against the publishers' that trl ships."""

from pathlib import Path

import pytest
import trl

from llmtune import UsageError
from llmtune.data.chat.templates import built_in_names, install_template
from tiny import EOS, chat, make_tokenizer

ROW = chat("U1", "A1", "U2", "A2", system="S")
PROMPTS = {
    "alpaca": "S\n\n### Instruction:\nU1\n\n### Response:\nA1</s>\n\n### Instruction:\nU2\n\n### Response:\n",
    "baichuan2": "S<reserved_106>U1<reserved_107>A1<reserved_106>U2<reserved_107>",
    "chatglm2": "S\n\n[Round 1]\n\n问：U1\n\n答：A1\n\n[Round 2]\n\n问：U2\n\n答：",
    "chatglm3": "<|system|>\n S<|user|>\n U1<|assistant|>\n A1<|user|>\n U2<|assistant|>",
    "glm4": "<|system|>\nS<|user|>\nU1<|assistant|>\nA1<|user|>\nU2<|assistant|>",
    "llama2": "[INST] <<SYS>>\nS\n<</SYS>>\n\nU1 [/INST] A1 </s><s>[INST] U2 [/INST]",
    "vicuna": "S USER: U1 ASSISTANT: A1</s>USER: U2 ASSISTANT:",
    "zephyr": "<|system|>\nS</s>\n<|user|>\nU1</s>\n<|assistant|>\nA1</s>\n<|user|>\nU2</s>\n<|assistant|>\n",
}
PUBLISHED = {"chatml": "qwen2_5", "qwen": "qwen2", "llama3": "llama3", "mistral": "mistral", "gemma": "gemma"}


def prompt(name, messages):
    install_template(tokenizer := make_tokenizer(eos=EOS), name)
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True).removeprefix(
        "<s>"
    )


@pytest.mark.parametrize("name", PROMPTS)
def test_a_prompt_has_its_format(name):
    assert prompt(name, ROW["messages"][:-1]) == PROMPTS[name]


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_prompt_is_the_publishers(name):
    messages = ROW["messages"][name in ("gemma", "qwen") : -1]
    published = Path(trl.__file__).parent / "chat_templates" / f"{PUBLISHED[name]}.jinja"
    assert prompt(name, messages) == prompt(str(published), messages)


@pytest.mark.parametrize("name", built_in_names())
def test_only_the_answers_are_labelled(name, dump, base_model):
    lines, tokenizer = dump([ROW], model_name_or_path=base_model, template=name), make_tokenizer()
    labels = [label for line in lines for label in line["labels"] if label != -100]
    ends = [label for label in labels if label in (1, 3) or label >= len(tokenizer)]
    assert len(ends) == 2 and labels[-1] == ends[-1]
    assert "".join(tokenizer.decode([label for label in labels if label not in ends]).split()) == "A1A2"


def test_a_role_that_a_template_lacks_is_refused(train):
    row = {"messages": [{"role": "developer", "content": "S"}, *ROW["messages"][1:]]}
    with pytest.raises(UsageError, match="leaves out developer messages"):
        train(dataset=[row], template="llama2")
