import json
import random

import pytest

from llmtune import UsageError
from llmtune.data.formats.layouts import read_chat
from llmtune.data.formats.preferences import read_ranking
from tiny import chat

ONE_TURN = chat("Sum:\n2 and 2", "4")
TWO_TURNS = chat("Hi", "Hello", "Sum:\n2 and 2", "4", system="Be brief.")
SHAREGPT = [
    {"from": speaker, "value": message["content"]}
    for speaker, message in zip(["human", "gpt"] * 2, TWO_TURNS["messages"][1:], strict=True)
]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (TWO_TURNS, TWO_TURNS),
        ({"conversations": SHAREGPT, "system": "Be brief."}, TWO_TURNS),
        ({"instruction": "Sum:", "input": "2 and 2", "output": 4}, ONE_TURN),
        ({"instruction": "Sum:\n2 and 2", "input": "", "output": "4", "system": ""}, ONE_TURN),
        ({"prompt": "Sum:\n2 and 2", "completion": "4"}, ONE_TURN),
        ({"input": "Sum:", "context": "2 and 2", "output": "4"}, ONE_TURN),
        ({"prompt": "Q", "input": "a", "context": "b", "output": "A"}, chat("Q\na\nb", "A")),
        ({"prompt": json.dumps(TWO_TURNS["messages"][:-1]), "completion": "4"}, TWO_TURNS),
        (
            {"prompt": "Human: a\n\nAssistant: b\n\nKind?", "output": "No"},
            chat("Human: a\n\nAssistant: b\n\nKind?", "No"),
        ),
        ({"prompt": TWO_TURNS["messages"][:-1], "completion": TWO_TURNS["messages"][-1:]}, TWO_TURNS),
        (
            {
                "instruction": "Sum:\n2 and 2",
                "output": "4",
                "system": "Be brief.",
                "history": [["Hi", "Hello"]],
            },
            TWO_TURNS,
        ),
    ],
)
def test_layouts_are_recognised(row, expected):
    assert read_chat(row)[0].messages == expected["messages"]


def test_sharegpt_tool_use_reads_as_openai_does():
    call = '{"name": "look", "arguments": {"at": "sea"}}'
    turns = [("human", "Look."), ("function_call", call), ("observation", "Calm"), ("gpt", "It is calm.")]
    row = {
        "conversations": [{"from": who, "value": text} for who, text in turns],
        "tools": '[{"name": "look"}]',
    }
    read, _ = read_chat(row)
    assert [message["role"] for message in read.messages] == ["user", "assistant", "tool", "assistant"]
    assert read.messages[1]["tool_calls"][0]["function"] == {"name": "look", "arguments": {"at": "sea"}}
    assert read.tools == [{"type": "function", "function": {"name": "look"}}]


def test_a_tool_result_is_data_unless_it_has_typed_parts():
    def read(result):
        messages = [{"role": "tool", "content": result}, {"role": "assistant", "content": "So."}]
        return read_chat({"messages": messages})[0].messages[0]["content"]

    assert read([{"type": "trawler", "crew": "four"}]) == '[{"type": "trawler", "crew": "four"}]'
    assert read([{"type": "text", "text": "A trawler."}]) == "A trawler."
    with pytest.raises(UsageError, match="only text and images"):
        read([{"type": "trawler"}, {"type": "image_url"}])


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"title": "a", "body": "b"}, "no known layout"),
        ({"instruction": "a"}, "no completion"),
        ({"messages": []}, "has no messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, r"messages\[0\] has the role 'wizard'"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "video_url"}]}]}, "only text and images"),
        ({**ONE_TURN, "audios": ["a.wav"]}, "'audios' holds media"),
        ({**TWO_TURNS, "system": "Be long."}, "differs from the system message"),
    ],
)
def test_bad_records_name_their_fault(row, error):
    with pytest.raises(UsageError, match=error):
        read_chat(row)


def as_transcript(messages):
    return "".join(
        f"\n\n{'Human' if message['role'] == 'user' else 'Assistant'}: {message['content']}"
        for message in messages
    )


@pytest.mark.parametrize("seed", range(25))
def test_any_chat_reads_the_same_in_every_layout(seed):
    generator = random.Random(seed)
    words = ["007", "NA", "null", "é", "\n", " ", "{", '"', "Human", "<|im_end|>", "海"]
    texts = ["x" + "".join(generator.choices(words, k=5)) for _ in range(2 * generator.randint(1, 4))]
    messages, (*earlier, question, answer) = chat(*texts)["messages"], texts
    history = list(zip(earlier[::2], earlier[1::2], strict=True))
    rows = [
        {"messages": json.dumps(messages)},
        {
            "messages": [
                {" Role": message["role"].upper(), "Content": [{"type": "text", "text": message["content"]}]}
                for message in messages
            ]
        },
        {
            "conversations": [
                {"from": ("human", "gpt")[index % 2], "value": text} for index, text in enumerate(texts)
            ]
        },
        {"instruction": question, "input": "", "output": answer, "history": history},
        {"question": question, "answer": answer, "history": messages[:-2]},
        {"messages": "", "prompt": question, "response": answer, "history": json.dumps(history)},
        {"prompt": as_transcript(messages[:-1]) + "\n\nAssistant:", "completion": answer},
    ]
    assert all(read_chat(row)[0].messages == messages for row in rows)
    worse = [*messages[:-1], {"role": "assistant", "content": "No."}]
    pairs = [
        {"chosen": as_transcript(messages), "rejected": as_transcript(worse)},
        {
            "input": {"messages": messages[:-1]},
            "preferred_output": messages[-1:],
            "non_preferred_output": worse[-1:],
        },
    ]
    assert all([chat.messages for chat in read_ranking(row).chats] == [messages, worse] for row in pairs)


def test_reasoning_among_typed_parts_goes_into_its_field():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]
    answer = read_chat({"prompt": "Hi", "completion": {"role": "assistant", "content": parts}})[0].messages[
        -1
    ]
    assert answer == {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
