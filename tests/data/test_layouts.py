import pytest

from llmtune import UsageError
from llmtune.data.layouts import read_chat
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


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"title": "a", "body": "b"}, "no known layout has the columns title, body"),
        ({"instruction": "a"}, "no answer"),
        ({"messages": []}, "has no messages"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, r"messages\[0\] has the role 'wizard'"),
        ({"messages": [{"role": "user"}]}, "has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "text only"),
        ({**ONE_TURN, "images": ["a.png"]}, "'images' holds media"),
        ({**TWO_TURNS, "system": "Be long."}, "differs from the system message"),
    ],
)
def test_bad_rows_name_their_fault(row, error):
    with pytest.raises(UsageError, match=error):
        read_chat(row)
