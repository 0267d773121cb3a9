"""Promise 1 for reasoning, calls and channels: generated chats, against stock `apply_chat_template`."""

import itertools
import json
import re
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from llmtune import UsageError
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from templated import FORMS, TEMPLATES, TOOLS, in_form, make_chat, preprocessor_for, tokenizer_for

# Each has a way of its own with reasoning.
IN_CI = [
    *(
        "qwen3",
        "qwen3_5_nothink",
        "qwen3_thinking_2507",
        "gptoss",
        "gemma4",
        "gemma4_v10",
        "glm4moe",
        "glm4_7",
    ),
    *("mistral_medium_3_5", "deepseek_r1_distill", "deepseekv3_v5", "nemotron_3_nano", "lfm2_2_5"),
    *("olmo3_think", "qwen2_5"),
]
SWITCHES = [
    ({"enable_thinking": True}, {"enable_thinking": False}),
    ({"thinking": True}, {"thinking": False}),
    ({"thinking_mode": "enabled"}, {"thinking_mode": "disabled"}),
    ({"reasoning_effort": "high"}, {"reasoning_effort": "none"}),
    ({"reasoning_effort": "high"}, {"reasoning_effort": "no_think"}),
]
BLOCKS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<mm:think>", "</mm:think>"),
    ("<|inner_prefix|>", "<|inner_suffix|>"),
    ("<think:opensource>", "</think:opensource>"),
]
OPEN = "|".join(re.escape(opening) for opening, _ in BLOCKS)
CLOSE = "|".join(re.escape(closing) for _, closing in BLOCKS)
# Their prompts differ from their history outside the block too, so only the end of the turn can be compared.
INCONSISTENT = {"Apriel-1.6-15b-Thinker-fixed", "Bielik-11B-v3.0-Instruct"}
WITHOUT_REMARKS = {"NVIDIA-Nemotron-Nano-v2"}  # which makes a second turn of text beside a call
NOT_COMPARED = {
    "deepseekv3": "it writes no header before a chat's second call",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "it writes no header before a chat's second call",
    "diffusion_gemma": "its prompt and its history open a turn differently after a tool's result",
    "Apertus-8B-Instruct": "it takes reasoning only as its own kind of content",
    "meetkai-functionary-medium-v3.2": "inline reasoning follows the recipient's name, and is not read back",
    "MiniMax-M1": "several calls in one turn are not read back",
}
CALL = {"id": "call00001", "type": "function", "function": {"name": "tide", "arguments": {"port": "Dover"}}}
HELLO = {"role": "user", "content": "Hello"}


class Stock:
    """What the publisher's template does, found without llmtune."""

    def __init__(self, name):
        self.tokenizer, _ = tokenizer_for(name)
        self.name, self.in_parts = name, bool(re.search("llava|smolvlm|idefics", name))
        self.on, self.off = next(filter(self._is_switch, SWITCHES), ({}, {}))
        self.is_off_by_default = bool(self.off) and self.text([HELLO]) == self.text([HELLO], **self.off)
        self.form = next(filter(self._writes, FORMS), None)

    def text(self, messages, **options):
        if self.in_parts:
            messages = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        if "+ tool['function']['arguments'] +" in self.tokenizer.chat_template:
            as_texts = re.sub(r'{"port": "\w+"}', lambda found: json.dumps(found[0]), json.dumps(messages))
            messages = json.loads(as_texts)
        is_prompt = messages[-1]["role"] != "assistant"
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=is_prompt, tokenize=False, **options
        )

    def _is_switch(self, options):
        [value] = options[1].values()
        with suppress(Exception):
            is_known = value is False or re.search(f"['\"]{value}['\"]", self.tokenizer.chat_template)
            return is_known and self.text([HELLO], **options[0]) != self.text([HELLO], **options[1])

    def _writes(self, form):
        """Inline tags count only if they come through, and are the only block."""
        for keys in ({"content": "Yes"}, {"content": "", "tool_calls": [CALL]})[
            : 1 if form == "inline" else 2
        ]:
            with suppress(Exception):
                messages = in_form([HELLO, {"role": "assistant", "thought": "Hm.", **keys}], form)
                text = self.text(messages, tools=TOOLS if "tool_calls" in keys else None, **self.on)
                turn = text.rpartition("Hello")[2]
                if "Hm." in turn and not re.search("[\"']thinking[\"']", turn) and turn.count("<think>") < 2:
                    return form != "inline" or not re.search(
                        r"<channel\|>|inner_prefix", self.tokenizer.chat_template
                    )
        return False


def trained_turns(example):
    for sequence in example.sequences:
        for has_loss, run in itertools.groupby(range(len(sequence.ids)), key=sequence.loss_mask.__getitem__):
            if has_loss:
                start, *_, last = run
                yield sequence.ids[:start], sequence.ids[start : last + 1]


def compare_turn(stock, messages, form, context, completion, options):
    """Returns how the turn was compared. `messages` end in the trained one."""
    before, [message] = in_form(messages[:-1], form), in_form(messages[-1:], stock.form)
    thought, answer = messages[-1].get("thought", ""), messages[-1]["content"]
    prompt, through = stock.text(before, **options), stock.text([*before, message], **options)
    assert stock.tokenizer.decode(context) == prompt
    text, body = stock.tokenizer.decode(completion), stock.tokenizer.decode(completion[:-1])

    assert text.count(thought or "Thought") == bool(thought) and answer in text
    assert not re.search("Question|Result", text)
    assert stock.tokenizer.decode(completion[-1:]) not in body.rstrip()[-20:]  # no second end token
    turn = re.split(r"Question\d+|Result\d+", prompt)[-1] + text
    tags = "".join("(" if tag[1] else ")" for tag in re.finditer(f"({OPEN})|{CLOSE}", turn))
    assert tags in ("", "()") or (tags == ")" and not thought), turn
    if thought and tags:
        assert re.search(rf"({OPEN})\s*{thought}\s*({CLOSE})", turn), turn

    is_sound = thought in through and not re.search(
        rf"({OPEN})\s*(Ans|Rem|{OPEN})|({CLOSE})({OPEN})", through
    )
    if through.startswith(prompt) and is_sound:
        written = through.removeprefix(prompt)
        assert written.startswith(text) or written.rstrip() == body.rstrip(), written
        return "as written"
    # The template rewrites history, or lacks its prompt's block. All but the block must be its text.
    ending = re.split(r"Question\d+|Result\d+", through)[-1]
    if stock.name in INCONSISTENT or "Remark" in turn.removesuffix(
        text
    ):  # Gemma 4 is, after text beside a call
        turn = re.split(rf"{CLOSE}|\[BEGIN FINAL RESPONSE]", text)[-1]
        ending = ending[ending.index(turn.strip()[:9]) :]
    blocks = re.compile(rf"{OPEN}|{CLOSE}|{thought or CLOSE}|\s")
    turn, ending = blocks.sub("", turn), blocks.sub("", ending)
    assert ending.startswith(turn) or ending == turn.removesuffix(stock.tokenizer.decode(completion[-1:]))
    return "around the block"


def compare_reply(reader, message, context, completion, tools):
    calls = [call["function"] for call in message.get("tool_calls", ())]
    reply = reader.read(context, completion, tools, parses=bool(tools or calls))
    assert reply.reasoning == message.get("thought") or (calls and reply.reasoning == message["content"])
    if not calls:
        assert reply.strip() == message["content"]
    elif reader.template:
        assert list(map(vars, reply.tool_calls)) == calls and reply in ("", message["content"])
    return reply


def sweep(name, seeds):
    stock, counts, preprocessor = Stock(name), Counter(), preprocessor_for(name)
    encoder, reader = ChatEncoder(preprocessor, 10**6), ResponseReader(preprocessor.renderer)
    stock.tokenizer.add_tokens(list(preprocessor.renderer.tokenizer.added_tokens_decoder.values()))
    for seed, thinking in itertools.product(seeds, (None, True, False) if stock.off else (None,)):
        messages, tools = make_chat(seed, has_remarks=name not in WITHOUT_REMARKS)
        tools = tools if "tools" in stock.tokenizer.chat_template else None
        form = list(FORMS)[seed % len(FORMS)]
        fields = {"messages": in_form(messages, form), "tools": tools or []}
        fields |= {} if thinking is None else {"chat_template_kwargs": {"enable_thinking": thinking}}
        has_thought, report = any("thought" in message for message in messages), Report(name=name)
        try:
            example = encoder.encode(0, make_record(name, fields), report)
        except UsageError as error:
            assert "the chat template" in str(error)
            counts["refused: " + re.sub(", which this.*", "", str(error))[:90]] += 1
            continue
        options = {True: stock.on, False: stock.off, None: {}}[thinking]
        if thinking is False:
            assert any("thinking is set off" in note for note in report.notes) == has_thought
            messages = in_form(messages, None)
        elif has_thought and stock.is_off_by_default:
            options = stock.on
        # A template that takes reasoning in no form gets the record as it is, for its history.
        form = stock.form or (
            form if form == "inline" and "</think>" in stock.tokenizer.chat_template else None
        )
        options = options | {"tools": tools}
        ends = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"]
        for end, (context, completion) in zip(ends, trained_turns(example), strict=True):
            counts[compare_turn(stock, messages[:end], form, context, completion, options)] += 1
            compare_reply(reader, messages[end - 1], context, completion, tools)
        counts["chats"] += 1
    return counts


@pytest.mark.parametrize("name", [name for name in IN_CI if name in TEMPLATES])
def test_each_turn_is_the_templates_and_is_read_back(name):
    assert sweep(name, range(12))["chats"] >= 4


@pytest.mark.matrix
def test_every_publishers_template():
    """Run with -s, this prints the counts that the docs give. MORE_TEMPLATES names further folders."""
    totals, refusals = Counter(), defaultdict(list)
    for name in sorted(TEMPLATES.keys() - NOT_COMPARED):
        try:
            counts = sweep(name, range(30)) + Counter(templates=1)
        except UsageError as error:  # it cannot write a plain question and answer
            counts = Counter([f"unusable: {error}"])
        totals += counts
        for outcome in (outcome for outcome in counts if ":" in outcome):
            refusals[outcome].append(name)
    for outcome, count in totals.most_common():
        print(count, outcome, *refusals[outcome])
    assert totals["templates"] > 0.95 * len(TEMPLATES) - len(NOT_COMPARED)
    assert totals["chats"] > sum(count for outcome, count in totals.items() if "refused" in outcome)
