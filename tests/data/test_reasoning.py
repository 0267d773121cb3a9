"""Reasoning in records, from its forms to each stage's sequences, and its way out of generated text."""

import functools
import re

import pytest
from transformers import AutoTokenizer
from transformers.utils import get_json_schema
from trl.rewards import accuracy_reward, think_format_reward

import llmtune
from llmtune.core.config.data_options import ChatConfig
from llmtune.data.chat.preprocessing import open_preprocessor
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.kto import KTOEncoder
from llmtune.data.encoders.pairs import LabelledPairEncoder, PairEncoder
from llmtune.data.encoders.prompts import PromptEncoder, QuestionEncoder
from llmtune.data.encoders.teacher import TeacherEncoder
from llmtune.data.formats.layouts import Chat
from llmtune.data.readers.records import make_record
from llmtune.data.report import Report
from llmtune.generation.completion import Completion
from llmtune.rewards.function import RewardFunction
from llmtune.rewards.user_code.host import Host
from llmtune.rewards.user_code.tags import mentions_think_tag
from templated import TEMPLATES, TOOLS, preprocessor_for, tokenizer_for
from tiny import make_model

ASK, PLAIN = {"role": "user", "content": "Bees?"}, {"role": "assistant", "content": "Honey."}
REASONED = PLAIN | {"reasoning_content": "Hives."}
HARMONY = "<|channel|>analysis<|message|>Hives.<|end|><|start|>assistant<|channel|>final<|message|>Honey."
OPEN_THOUGHTS = "<|begin_of_thought|>\nHives.\n<|end_of_thought|>\n<|begin_of_solution|>\nHoney.\n"


def opened(name, **options):
    if name not in TEMPLATES:
        pytest.skip(f"This trl has no template {name}.")
    return preprocessor_for(name, **options)


def encoded(encoder, **fields):
    report = Report(name="data")
    return encoder.encode(0, make_record("data", fields), report), " ".join(report.notes)


def sides(preprocessor, sequence):
    """Returns a sequence's text from the question to the first label, and its labelled text."""
    decode, start = preprocessor.renderer.tokenizer.decode, sequence.loss_mask.index(True)
    labels = [label for label in sequence.labels if label != -100]
    return decode(sequence.ids[:start]).partition("Bees?")[2], decode(labels)


def trained(name, message, **options):
    preprocessor = opened(name, **options)
    example, notes = encoded(ChatEncoder(preprocessor, 9999), messages=[ASK, message])
    return *sides(preprocessor, example.sequences[0]), notes


@pytest.mark.parametrize(
    "keys",
    [
        {"reasoning": "Hives.", "reasoning_content": "Hives.", "thinking": ""},
        {"content": "[THINK]Hives.[/THINK]Honey."},
        {"content": "Hives.\n</think>\n\nHoney."},
        {"content": "<|channel>thought\nHives.\n<channel|>Honey."},
        {"content": HARMONY},
        {"content": OPEN_THOUGHTS + "<|end_of_solution|>"},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hives."}]}, "Honey."]},
    ],
)
def test_each_form_of_reasoning_gives_the_same_turn(keys):
    assert trained("gptoss", PLAIN | keys)[1] == HARMONY + "<|return|>"


@pytest.mark.parametrize("keys", [{"thinking": ""}, {"content": "<think>\n\n</think>\n\nHoney."}])
def test_blank_reasoning_is_none(keys):
    assert trained("gptoss", PLAIN | keys)[1] == "<|channel|>final<|message|>Honey.<|return|>"


def test_an_answer_may_mention_the_tag():
    assert (
        "final<|message|>Use `</think>` last."
        in trained("gptoss", PLAIN | {"content": "Use `</think>` last."})[1]
    )


def test_marks_follow_inline_reasoning_into_its_field():
    parts = [{"type": "text", "text": "<think>Milk?", "train": False}, " No.</think>Honey."]
    assert (
        trained("gptoss", PLAIN | {"content": parts})[1] == HARMONY.replace("Hives.", " No.") + "<|return|>"
    )


def test_a_plain_answer_closes_the_block_that_the_prompt_opens():
    assert trained("glm4_7", PLAIN)[:2] == ("<|assistant|><think>", "</think>Honey.<|user|>")


@pytest.mark.parametrize("name", ["qwen3", "deepseekv3_v5", "mistral_medium_3_5"])
def test_with_thinking_set_off_the_answer_is_trained_alone(name):
    _, text, notes = trained(name, REASONED, chat_template_kwargs={"enable_thinking": False})
    assert re.fullmatch(r"Honey\.<[^<]+>", text) and "thinking is set off" in notes


def test_a_template_without_reasoning_gets_think_tags():
    _, text, notes = trained("llama3_1", REASONED)
    assert text == "<think>\nHives.\n</think>\n\nHoney.<|eot_id|>" and "<think> tags" in notes


def test_reasoning_on_one_side_turns_thinking_on_for_both():
    preprocessor, pair = (
        opened("qwen3_5_nothink"),
        {"prompt": [ASK], "chosen": [REASONED], "rejected": [PLAIN]},
    )
    prompt = "<|im_end|>\n<|im_start|>assistant\n<think>\n"
    expected = [(prompt, f"{thought}\n</think>\n\nHoney.<|im_end|>") for thought in ("Hives.", "")]
    for encoder in (LabelledPairEncoder(preprocessor, 9999, False), KTOEncoder(preprocessor, 9999)):
        assert [sides(preprocessor, side) for side in encoded(encoder, **pair)[0].sequences] == expected
    scored = encoded(PairEncoder(preprocessor, 9999), **pair)[0].sequences
    texts = [preprocessor.renderer.tokenizer.decode(side.ids).partition("Bees?")[2] for side in scored]
    assert texts == ["".join(side) + "\n" for side in expected]


def test_a_reference_is_the_answer_and_its_reasoning_turns_thinking_on():
    preprocessor = opened("qwen3_5_nothink")
    question, _ = encoded(
        QuestionEncoder(preprocessor, 9999), prompt="Bees?", completion="<think>Hm</think>Honey."
    )
    assert question.reference == "Honey."
    assert preprocessor.renderer.tokenizer.decode(question.ids).endswith("assistant\n<think>\n")


@pytest.mark.parametrize(
    ("student", "teacher"),
    [
        ("qwen3", "qwen3_5_think"),
        ("qwen3_5_think", "qwen3"),
        ("qwen2_5", "qwen3"),
        ("qwen3", "qwen3_5_nothink"),
    ],
)
def test_a_teacher_reads_one_block_whoever_opens_it(student, teacher):
    (tokenizer, stops), template = tokenizer_for(student), opened(teacher).renderer.template
    tokenizer.chat_template = template
    encoder = TeacherEncoder(
        ChatEncoder(opened(student), 9999), open_preprocessor(tokenizer, stops, ChatConfig()), None
    )
    [sequence] = encoded(encoder, messages=[ASK, REASONED])[0].for_teacher()
    assert tokenizer.decode(sequence.ids).endswith("assistant\n<think>\nHives.\n</think>\n\nHoney.<|im_end|>")


@pytest.mark.parametrize("name", ["gptoss", "qwen3", "qwen3_5_think", "gemma4", "mistral_medium_3_5"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["no tools", "tools"])
def test_no_start_of_a_completion_shows_a_tag_or_reasoning_as_its_answer(name, tools):
    preprocessor = opened(name)
    reader = ResponseReader(preprocessor.renderer)
    turn = preprocessor.renderer.turn(preprocessor.formatted(Chat([ASK, REASONED], tools)), 1)
    starts = [
        reader.text_so_far(turn.prompt, turn.completion[:end], tools) for end in range(len(turn.completion))
    ]
    assert all("Honey.".startswith(start) and "Hives.".startswith(start.reasoning or "") for start in starts)
    assert (starts[-1], starts[-1].reasoning) == ("Honey.", "Hives.")


def completion_of(name, text):
    preprocessor = opened(name)
    prompt, _ = encoded(PromptEncoder(preprocessor, 9999), prompt=[ASK])
    return Completion.of(prompt, preprocessor.renderer.tokenizer.encode(text), preprocessor.renderer)


@pytest.mark.parametrize(
    ("name", "text", "answer", "reasoning"),
    [
        ("qwen3_5_think", "It is 7, or", "", "It is 7, or"),
        ("qwen3", "<think>It is 7.<|im_end|>", "", "It is 7."),
        ("qwen3", "<think>Hm</think>Use </think>.<|im_end|>", "Use </think>.", "Hm"),
        ("qwen2_5", " Use </think>.<|im_end|>", " Use </think>.", None),
        ("gptoss", "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "{}", None),
    ],
)
def test_the_answer_is_what_follows_a_finished_block(name, text, answer, reasoning):
    completion = completion_of(name, text)
    assert (completion.text, completion.reasoning) == (answer, reasoning)
    assert completion.chat.messages[-1] == {"role": "assistant", "content": answer}


FORMAT = re.compile(r"<think>.*<\/think>")


TAG_LIST, TAG_DICT = ["<think>", "</think>"], {"opening": "<think>"}


class Tagged:
    opening = "<think>"

    def __call__(self, text):
        return self.opening in text


@pytest.mark.parametrize(
    "function",
    [
        lambda text: all(tag in text for tag in TAG_LIST),
        lambda text: TAG_DICT["opening"] in text,
        lambda text: Tagged.opening in text,
        Tagged(),
        Tagged().__call__,
        lambda text: all(f"<{tag}>" in text for tag in ("think", "answer")),
        lambda text: re.findall(r"<(think|answer)>", text),
        lambda text: re.findall(r"</?(?:answer|think)>", text),
        functools.cache(lambda text: think_format_reward(text)),
    ],
)
def test_the_tags_are_found_wherever_a_function_keeps_them(function):
    assert mentions_think_tag(function)


def test_neither_prose_nor_a_tokenizer_makes_a_format_reward():
    tokenizer, _ = tokenizer_for("qwen3")
    assert not mentions_think_tag(lambda text: re.match("I think so", text) and tokenizer.encode(text))
    assert not mentions_think_tag(accuracy_reward)


def test_a_format_reward_still_sees_the_tags(caplog):
    caplog.set_level("INFO", "llmtune")

    def by_pattern(completions):
        return [bool(FORMAT.match(completion[0]["content"])) for completion in completions]

    def is_honey(completions, completion_reasoning):
        return [completions[0][0]["content"] == "Honey." and completion_reasoning == ["Hives."]]

    completion = completion_of("qwen3", "<think>Hives.</think>Honey.<|im_end|>")
    for function in (think_format_reward, by_pattern, is_honey):
        assert RewardFunction(function, Host([function]), None)([completion], None, 0) == [1]
    assert "by_pattern gets whole completions" in caplog.text
    assert "is_honey gets the answers without any reasoning" in caplog.text
    assert mentions_think_tag(functools.partial(lambda completions: by_pattern(completions)))


def saved_model(folder, name):
    tokenizer, stops = tokenizer_for(name)
    make_model(eos_id=stops, vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def test_a_run_on_reasoning_is_served_with_thinking_on(train, tmp_path):
    model = saved_model(tmp_path / "model", "gemma4")
    run = train(model_name_or_path=model, dataset=[{"messages": [ASK, REASONED]}], max_steps=1).output_dir
    options = {"conversation": [ASK], "add_generation_prompt": True}
    stock, saved = map(AutoTokenizer.from_pretrained, (model, run))
    thinking = stock.apply_chat_template(**options, enable_thinking=True)
    assert saved.apply_chat_template(**options) == thinking != stock.apply_chat_template(**options)


def tide(port: str):
    """Tides.

    Args:
        port: Where.
    """
    return "9"


@pytest.mark.slow
def test_every_command_gets_the_answer_of_a_model_with_channels(train, tmp_path):
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "D"}}}
    episode = [
        {"role": "user", "content": "Tide?"},
        {"role": "assistant", "content": "", "thinking": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "9"},
        {"role": "assistant", "content": "[9]", "thinking": "So."},
    ]
    # Without its long system message, the template gives sequences that a tiny model learns quickly.
    template = TEMPLATES["gptoss"].read_text(encoding="utf-8").replace("{{- build_system_message() }}", "")
    (short := tmp_path / "short.jinja").write_text(template, encoding="utf-8")
    records = [
        {"messages": [ASK, REASONED | {"content": "[4]"}]},
        {"messages": episode, "tools": [get_json_schema(tide)]},
    ]
    flags = {"finetuning_type": "full", "learning_rate": 1e-2, "max_steps": 120, "cutoff_len": 1024}
    model = saved_model(tmp_path / "model", "gptoss")
    run = train(model_name_or_path=model, template=short, dataset=records, **flags).output_dir

    cpu = {"use_cpu": True, "bf16": False, "max_new_tokens": 80}
    [line] = llmtune.predict(run, dataset=records[:1], **cpu)
    assert (line.prediction, line.reasoning) == ("[4]", "Hives.")
    assert llmtune.evaluate(run, dataset=records[:1], metric="json", **cpu).metrics["json_exact"] == 1
    loaded = llmtune.load(run, temperature=0, **cpu)
    assert "".join(loaded.stream("Bees?")) == "[4]" and loaded.chat("Bees?").reasoning == "Hives."

    def play(record, **tools):
        seen = []
        rewards = ["json", lambda completions: [seen.append(completion) or 0 for completion in completions]]
        flags = {
            "num_generations": 2,
            "temperature": 0.05,
            "max_new_tokens": 250,
            "logging_steps": 1,
            **tools,
        }
        result = train(
            stage="grpo",
            model_name_or_path=run,
            dataset=[record],
            reward_function=rewards,
            max_steps=1,
            **flags,
        )
        return [(turn["content"], turn.get("reasoning_content")) for turn in seen[-1]], result.history[0]

    turns, log = play(records[0])
    assert turns == [("[4]", "Hives.")] and log["rewards/json/mean"] == 1
    turns, log = play({"messages": [episode[0], episode[-1]]}, tools=[tide])
    assert turns == [("", "Look."), ("9", None), ("[9]", "So.")] and log["rewards/json/mean"] == 1
