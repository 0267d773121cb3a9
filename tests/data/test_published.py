"""Model-written records in the shapes of published data sets, each against its meaning."""

import json
from importlib.resources import files

import pytest

from llmtune import UsageError
from llmtune.data.encoders.prompts import read_prompt
from llmtune.data.formats.layouts import read_chat
from llmtune.data.formats.preferences import read_ranking
from llmtune.data.formats.schemas import read_tools
from llmtune.data.readers.sources import Source
from tiny import END, chat, make_tokenizer, write_records

PUBLISHED = files("trl") / "chat_templates"
TOKENIZER = make_tokenizer()
Q, A, WORSE, WHY = "Bees make?", "Honey.", "Milk.", "Hives hold it."
ASK, RIGHT = chat(Q, A)["messages"]
WRONG, THOUGHT_OUT = RIGHT | {"content": WORSE}, RIGHT | {"reasoning_content": WHY}
BRIEF = {"role": "system", "content": "Be brief."}
EARLIER = chat("Hi", "Hello")["messages"]


def fields_of(*rows):
    (record,) = Source("rows", items=rows).records()
    if record.problem:
        raise UsageError(record.problem)
    return record.fields


def sharegpt(*turns):
    return [{"from": speaker, "value": text} for speaker, text in turns]


CHATS = {
    "The Cauldron": ({"images": [], "texts": [{"user": Q, "assistant": A, "source": "x"}]}, [ASK, RIGHT]),
    "The Cauldron in a table": ({"texts": json.dumps([{"user": Q, "assistant": A}])}, [ASK, RIGHT]),
    "UltraChat": ({"id": "1", "data": ["Hi", "Hello", Q, A]}, [*EARLIER, ASK, RIGHT]),
    "UltraChat 200k": ({"prompt": Q, "prompt_id": "1", "messages": [ASK, RIGHT]}, [ASK, RIGHT]),
    "Alpaca": ({"instruction": Q, "input": "", "output": A, "text": f"Below is a task. {Q}"}, [ASK, RIGHT]),
    "Dolly": ({"instruction": Q, "context": "", "response": A, "category": "open_qa"}, [ASK, RIGHT]),
    "OpenOrca": (
        {"id": "1", "system_prompt": "Be brief.", "question": Q, "response": A},
        [BRIEF, ASK, RIGHT],
    ),
    "Tulu 3": ({"id": "1", "messages": [ASK, RIGHT], "source": "x"}, [ASK, RIGHT]),
    "LLaVA": (
        {"image": "a.jpg", "conversations": sharegpt(("human", f"<image>\n{Q}"), ("gpt", A))},
        [ASK | {"content": f"<image>\n{Q}", "images": ["a.jpg"]}, RIGHT],
    ),
    "FineVision": (
        {"images": ["a.jpg"], "texts": [{"user": Q, "assistant": A}], "relevance_ratings": [5]},
        [ASK | {"content": f"<image>{Q}", "images": ["a.jpg"]}, RIGHT],
    ),
    "LIMA": ({"conversations": [Q, A], "source": "x"}, [ASK, RIGHT]),
    "Guanaco": (
        {"text": f"### Human: Hi### Assistant: Hello### Human: {Q}### Assistant: {A}"},
        [*EARLIER, ASK, RIGHT],
    ),
    "OpenHermes": (
        {"conversations": [{"from": "human", "value": Q, "weight": 0.0}, {"from": "gpt", "value": A}]},
        [ASK, RIGHT],
    ),
    "SmolTalk 2": (
        {
            "messages": [ASK, RIGHT],
            "chat_template_kwargs": {"custom_instructions": "Be brief.", "python_tools": [], "xml_tools": []},
        },
        [BRIEF, ASK, RIGHT],
    ),
    "Llama-Nemotron": (
        {"input": [ASK], "output": A, "reasoning": "off", "system_prompt": "Be brief."},
        [BRIEF, ASK, RIGHT],
    ),
    "medical-o1": ({"Question": Q, "Complex_CoT": WHY, "Response": A}, [ASK, THOUGHT_OUT]),
    "s1K": (
        {"question": Q, "solution": "7", "cot": None, "thinking_trajectories": [WHY], "attempt": A},
        [ASK, THOUGHT_OUT],
    ),
    "s1K-1.1": (
        {"question": Q, "solution": "7", "deepseek_thinking_trajectory": WHY, "deepseek_attempt": A},
        [ASK, THOUGHT_OUT],
    ),
    "OpenThoughts": ({"problem": Q, "deepseek_reasoning": WHY, "deepseek_solution": A}, [ASK, THOUGHT_OUT]),
    "OpenR1-Math": (
        {"problem": Q, "solution": "So 7.", "answer": "7", "messages": [ASK, RIGHT]},
        [ASK, RIGHT],
    ),
    "NuminaMath 1.5": ({"problem": Q, "solution": A, "answer": "7"}, [ASK, RIGHT]),
    "DeepScaleR": ({"problem": Q, "solution": "", "answer": A}, [ASK, RIGHT]),
    "OpenMathInstruct": ({"problem": Q, "generated_solution": A, "expected_answer": "7"}, [ASK, RIGHT]),
}


@pytest.mark.parametrize("name", CHATS)
def test_chats(name):
    row, expected = CHATS[name]
    assert read_chat(fields_of(row))[0].messages == expected


@pytest.mark.parametrize("name", ["s1K", "NuminaMath 1.5", "OpenMathInstruct"])
def test_a_metric_compares_with_the_key_and_not_the_working(name):
    assert read_chat(fields_of(CHATS[name][0]), is_reference=True)[0].messages == chat(Q, "7")["messages"]


def test_multilingual_thinking_and_a_column_of_reasoning_train_alike(dump):
    messages = [ASK | {"thinking": None}, RIGHT | {"thinking": WHY}]
    rows = [{"user": Q, "analysis": WHY, "final": A, "messages": messages}, CHATS["medical-o1"][0]]
    first, second = dump(rows, template=PUBLISHED / "qwen3.jinja")
    assert first["labels"] == second["labels"] and WHY in TOKENIZER.decode(first["input_ids"])


def test_a_named_completion_is_all_that_is_trained(dump):
    row = {"question": Q, "reasoning": WHY, "solution": "So 7.", "answer": A}
    assert dump([row], response_column="answer") == dump([chat(Q, A)])


@pytest.mark.parametrize(
    "others",
    [
        {"solution": "see p. 4 of the book"},
        {"solution": 3},
        {"solution": False, "problem": "p1"},
        {"model_answer": WORSE, "model_reasoning": WHY},
        {"reasoning": "yes"},
        {"thinking": "high"},
        {"reasoning": "The reply is right.", "score": 5},
        {"metadata": '{"tools": a hammer'},
    ],
    ids=str,
)
def test_other_columns_leave_an_answer_alone(others):
    assert read_chat(fields_of({"question": Q, "answer": A} | others))[0].messages == [ASK, RIGHT]


def test_a_passage_is_no_completion():
    row = {"question": Q, "content": "A passage.", "reasoning_content": WHY, "answer": A}
    assert read_chat(fields_of(row))[0].messages == [ASK, THOUGHT_OUT]


def test_lines_beside_a_completion_are_no_chat():
    with pytest.raises(UsageError, match="conversation"):
        read_chat(fields_of({"conversation": ["Ann: hi", "Bob: yo"], "output": "They greet."}))


def test_a_template_without_reasoning_trains_a_block_and_each_choice_is_reported(dump, caplog):
    rows = [CHATS[name][0] for name in ("medical-o1", "s1K", "NuminaMath 1.5")]
    lines = dump(rows, template=PUBLISHED / "qwen2_5.jinja", cutoff_len=4000)
    trained = [TOKENIZER.decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert trained == [f"<think>\n{WHY}\n</think>\n\n{A}{END}"] * 2 + [A + END]
    assert "'complex_cot', which is read as the model's reasoning" in caplog.text
    assert "train 'attempt' and not 'solution'" in caplog.text
    assert "train 'solution' and not 'answer'" in caplog.text


def test_a_tree_gives_its_best_ranked_replies():
    nodes = [
        ("q", None, "prompter", Q, {}),
        ("a1", "q", "assistant", WORSE, {"rank": 10}),
        ("q2", "a1", "prompter", "Sure?", {}),
        ("a2", "q", "assistant", "Spam.", {"rank": 0, "deleted": True}),
        ("a3", "q", "assistant", A, {"rank": 2}),
        ("q3", "a3", "prompter", "Why?", {}),
        ("a4", "q", "assistant", "Wax.", {"rank": None}),
    ]
    rows = [
        {"message_tree_id": "q", "message_id": name, "parent_id": parent, "role": role, "text": text} | more
        for name, parent, role, text, more in nodes
    ]
    assert read_chat(fields_of(*rows))[0].messages == [ASK, RIGHT]


PORT = {"type": "string", "description": "A port."}
TIDE = {
    "name": "tide",
    "description": "Gives the time of high tide.",
    "parameters": {"type": "object", "properties": {"port": PORT}, "required": ["port"]},
}
TOOLS = [{"type": "function", "function": TIDE}]
CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("St David's", "Rye (East), a=b")]
RESULTS = [{"name": "tide", "results": time} for time in ("06:10", "07:30")]
FORMAT = "For each function call return a json object within <tool_call> </tool_call> tags as follows:\n"
HERMES_SYSTEM = (
    "Be brief. You are provided with function signatures within <tools> </tools> XML tags.\n"
    f"<tools>\n{TOOLS}\n</tools>\n{FORMAT}<tool_call>\n{{'name': <function-name>}}\n</tool_call>\n"
)


def tagged(tag, values, write=json.dumps):
    return "\n".join(f"<{tag}>\n{write(value)}\n</{tag}>" for value in values)


def called(count=2, **keys):
    calls = [{"type": "function", "function": call} for call in CALLS[:count]]
    return {"role": "assistant", "content": "", "tool_calls": calls} | keys


def exchange(count=2):
    results = [{"role": "tool", "content": json.dumps(result)} for result in RESULTS[:count]]
    return [BRIEF, ASK, called(count), *results, RIGHT]


def hermes(count=2, write=json.dumps):
    calls, results = tagged("tool_call", CALLS[:count], write), tagged("tool_response", RESULTS[:count])
    turns = [("system", HERMES_SYSTEM), ("human", Q), ("gpt", calls), ("tool", results), ("gpt", A)]
    return {"conversations": sharegpt(*turns), "tools": json.dumps(TOOLS)}


XLAM = {
    "query": Q,
    "tools": json.dumps([TIDE | {"parameters": {"port": PORT | {"type": "str"}}}]),
    "answers": json.dumps(CALLS),
}
PYTHON_CALLS = [f"tide(port={json.dumps(call['arguments']['port'])})" for call in CALLS]
TOOL_CHATS = {
    "Hermes": (hermes(), exchange()),
    "Hermes in Python's notation": (hermes(write=lambda call: f"\\n{call}\\n"), exchange()),
    "Hermes without its column": (hermes() | {"tools": "null"}, exchange()),
    "xLAM": (XLAM, [ASK, called()]),
    "Glaive": (
        {
            "system": f"SYSTEM: Be brief. Use them if required -\n{json.dumps(TIDE, indent=4)}\n",
            "chat": f"USER: {Q}\n\n\nASSISTANT: <functioncall> "
            f"""{{"name": "tide", "arguments": '{json.dumps(CALLS[0]["arguments"])}'}} <|endoftext|>\n\n\n"""
            f"FUNCTION RESPONSE: {json.dumps(RESULTS[0])}\n\n\nASSISTANT: {A} <|endoftext|>\n\n\n",
        },
        exchange(1),
    ),
    "ToolACE": (
        {
            "system": "Be brief.\nHere is a list of functions in JSON format that you can invoke:\n"
            + json.dumps([TIDE | {"parameters": TIDE["parameters"] | {"type": "dict"}, "required": None}])
            + ". \nPut it in the format of [func1(name=value...), func2(params)]\n\n"
            + "NO other text MUST be included. \n",
            "conversations": sharegpt(
                ("user", Q),
                ("assistant", f"[{', '.join(PYTHON_CALLS)}]"),
                ("tool", json.dumps(RESULTS)),
                ("assistant", A),
            ),
        },
        exchange(),
    ),
    "APIGen-MT": (
        {
            "system": "Be brief.",
            "tools": json.dumps([TIDE]),
            "conversations": sharegpt(
                ("human", Q),
                ("function_call", json.dumps(CALLS[0])),
                ("observation", json.dumps(RESULTS[0])),
                ("gpt", A),
            ),
        },
        exchange(1),
    ),
    "Toucan": (
        {
            "question": Q,
            "available_tools": json.dumps(TOOLS),
            "messages": json.dumps(
                [
                    BRIEF
                    | {"content": f"<|im_system|>tool_declare<|im_middle|>{json.dumps(TOOLS)}<|im_end|>"},
                    ASK,
                    RIGHT | {"content": "Looking."},
                    *(RIGHT | {"content": "", "function_call": call} for call in CALLS),
                ]
            ),
        },
        [ASK, called(content="Looking.")],
    ),
    "Toucan for sft": (
        {
            "tools": json.dumps(TOOLS),
            "messages": json.dumps(
                [ASK, RIGHT | {"content": ""}]
                + [
                    {"role": "tool_call", "content": str(call | {"arguments": json.dumps(call["arguments"])})}
                    for call in CALLS
                ]
            ),
        },
        [ASK, called()],
    ),
    "SmolTalk": (
        chat(
            Q,
            f"<tool_call>{json.dumps(CALLS)}</tool_call>",
            system=f"Be brief.\nYou have the following tools:\n<tools>{json.dumps(TOOLS)}</tools>\n\n"
            'The example format is as follows.\n<tool_call>[\n{"name": "f"},\n... (more)\n]</tool_call>',
        ),
        [BRIEF, ASK, called()],
    ),
    "SmolTalk 2": (
        chat(Q, tagged("tool_call", CALLS))
        | {"chat_template_kwargs": {"custom_instructions": "Be brief.", "xml_tools": [str(TOOLS[0])]}},
        [BRIEF, ASK, called()],
    ),
    "Nemotron": (
        {"messages": [ASK | {"tool_calls": []}, called()], "metadata": json.dumps({"tools": TOOLS})},
        [ASK, called()],
    ),
    "When2Call": (
        chat(Q, f"<TOOLCALL>{json.dumps(CALLS)}</TOOLCALL>") | {"tools": [json.dumps(TIDE)]},
        [ASK, called()],
    ),
    "Dolci": (
        {
            "messages": [
                BRIEF | {"functions": json.dumps(TOOLS)},
                ASK,
                {"role": "assistant", "content": None, "function_calls": PYTHON_CALLS[0]},
                {"role": "environment", "content": json.dumps(RESULTS[0])},
                RIGHT,
            ]
        },
        exchange(1),
    ),
}


@pytest.mark.parametrize("name", TOOL_CHATS)
def test_tool_chats(name):
    row, expected = TOOL_CHATS[name]
    read, _ = read_chat(fields_of(row))
    assert (read.messages, read.tools) == (expected, TOOLS)


@pytest.mark.parametrize(("template", "count"), [("qwen2_5", 2), ("qwen3_5_nothink", 2), ("qwen3_coder", 1)])
def test_each_template_writes_tagged_calls_in_its_own_way(template, count, dump):
    path = PUBLISHED / f"{template}.jinja"
    (line,) = dump([hermes(count)], template=path, cutoff_len=4000)
    expected = TOKENIZER.apply_chat_template(
        exchange(count), tools=TOOLS, chat_template=path.read_text(), tokenize=False
    )
    assert TOKENIZER.decode(line["input_ids"]).strip() == expected.strip()


@pytest.mark.parametrize(
    ("row", "flags"),
    [(hermes(), {}), (hermes(write=lambda call: "{tide"), {"template": PUBLISHED / "qwen2_5.jinja"})],
    ids=["no tools in the template", "a malformed call"],
)
def test_tags_that_cannot_be_rewritten_stand_once(row, flags, dump, caplog):
    (line,) = dump([row], cutoff_len=4000, **flags)
    text = TOKENIZER.decode(line["input_ids"])
    assert all(turn["value"] in text for turn in row["conversations"])
    assert (text.count("<tool_response>"), text.count(TIDE["description"])) == (2, 1)
    assert "keep their own tool tags" in caplog.text


def test_calls_that_are_not_text_need_a_template_that_writes_them(command, chat_model, tmp_path):
    dataset = write_records(tmp_path / "calls.jsonl", [TOOL_CHATS["Toucan"][0]])
    flags = {"model_name_or_path": chat_model, "dataset": dataset, "template": PUBLISHED / "llama3_1.jinja"}
    command("check", "single tool-calls", **flags)


def test_calls_in_a_named_column_are_calls(dump):
    flags = {"template": "chatml", "cutoff_len": 4000}
    expected = dump([{"messages": [ASK, called()], "tools": TOOLS}], **flags)
    assert dump([XLAM], response_column="answers", **flags) == expected


@pytest.mark.parametrize(
    "row",
    [
        chat("Show a call.", tagged("tool_call", CALLS)),
        chat(Q, "<call>tide Rye</call>", system=f"<tools>{json.dumps(TOOLS)}</tools> Reply with <call>."),
        chat(Q, A, system="<tools>[a hammer, a saw]</tools>"),
        chat(Q, "Write <tool_call> first.") | {"tools": TOOLS},
        chat(Q, f"<think>{tagged('tool_call', CALLS)}</think>{A}") | {"tools": TOOLS},
    ],
    ids=["no tools", "a format of its own", "no schemas", "prose", "reasoning"],
)
def test_text_about_calls_is_no_call(row):
    messages = read_chat(fields_of(row))[0].messages
    assert messages[:-1] == row["messages"][:-1] and "tool_calls" not in messages[-1]


@pytest.mark.parametrize(
    "words",
    [
        "You are a bank agent. Use <tool_call> only after the user confirms payment.",
        "Never use the following tools: rm, dd.",
        "Greet the user, with NO other text. Of the available tools: prefer the cheapest.",
        'For Rye, send <tool_call>{"name": "tide"}</tool_call> twice.',
    ],
)
def test_a_system_message_keeps_the_users_own_sentences(words):
    row = chat(Q, tagged("tool_call", CALLS), system=f"{words}\n<tools>{json.dumps(TOOLS)}</tools>")
    assert read_chat(fields_of(row))[0].messages == [BRIEF | {"content": words}, ASK, called()]


def test_python_types_become_a_json_schema():
    parameters = {
        "type": {"type": "List[List[int]]"},
        "limit": {"type": "float, optional"},
        "exact": {"type": "bool", "default": False},
    }
    (tool,) = read_tools([{"name": "f", "parameters": parameters}])
    assert tool["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "type": {"type": "array", "items": {"type": "array", "items": {"type": "integer"}}},
            "limit": {"type": "number"},
            "exact": {"type": "boolean", "default": False},
        },
        "required": ["type"],
    }


def sides(first, second, texts):
    return dict(zip((first, second), texts, strict=True))


def arena(texts, winner):
    conversations = [chat(Q, text)["messages"] for text in texts]
    return sides("conversation_a", "conversation_b", conversations) | {"winner": winner}


# Each takes the two completions, and the index of the better one.
PAIRS = {
    "PKU-SafeRLHF": lambda texts, best: (
        {"prompt": Q, "better_response_id": best, "safer_response_id": 0}
        | sides("response_0", "response_1", texts)
    ),
    "HelpSteer 2": lambda texts, best: (
        {"prompt": Q, "preference_strength": (-2, 1)[best]} | sides("response_1", "response_2", texts)
    ),
    "HelpSteer 3": lambda texts, best: (
        {"context": [ASK], "overall_preference": (-1, 3)[best]} | sides("response1", "response2", texts)
    ),
    "AlpacaFarm": lambda texts, best: (
        {"instruction": Q, "input": "", "preference": str(best + 1)} | sides("output_1", "output_2", texts)
    ),
    "SHP": lambda texts, best: (
        {"history": Q, "labels": 1 - best} | sides("human_ref_A", "human_ref_B", texts)
    ),
    "Chatbot Arena": lambda texts, best: arena(texts, ("model_a", "model_b")[best]),
    "Chatbot Arena 55k": lambda texts, best: (
        {"prompt": json.dumps([Q])}
        | sides("winner_model_a", "winner_model_b", (1 - best, best))
        | sides("response_a", "response_b", [json.dumps([text]) for text in texts])
    ),
    "Nectar": lambda texts, best: {
        "prompt": f"\n\nHuman: {Q}\n\nAssistant: ",
        "answers": [{"answer": text, "rank": 1.0 + (index != best)} for index, text in enumerate(texts)],
    },
    "UltraFeedback": lambda texts, best: {
        "instruction": Q,
        "completions": [
            {"response": text, "overall_score": 5 + (index == best)} for index, text in enumerate(texts)
        ],
    },
    "Orca pairs": lambda texts, best: (
        {"system": "", "question": Q} | sides("chosen", "rejected", (texts[best], texts[1 - best]))
    ),
    "Skywork": lambda texts, best: (
        {"source": "x"}
        | sides("chosen", "rejected", [chat(Q, texts[index])["messages"] for index in (best, 1 - best)])
    ),
    "WebGPT": lambda texts, best: (
        {"question": {"full_text": Q}, "score_0": 1 - best, "score_1": best}
        | sides("answer_0", "answer_1", texts)
    ),
    "a winner and its strength": lambda texts, best: (
        {"prompt": Q, "preference": "helpful", "winner": "ab"[best], "preference_strength": 2}
        | sides("response_a", "response_b", texts)
    ),
    "an index": lambda texts, best: {"prompt": Q, "responses": list(texts), "chosen_idx": best},
    "rewards": lambda texts, best: {"prompt": Q, "responses": list(texts), "rewards": [1 - best, best]},
}


@pytest.mark.parametrize("best", [0, 1])
@pytest.mark.parametrize("name", PAIRS)
def test_the_better_completion_is_chosen(name, best):
    fields = fields_of(PAIRS[name]([(A, WORSE), (WORSE, A)][best], best))
    ranking = read_ranking(fields)
    pairs = [[ranking.chats[index].messages for index in pair] for pair in ranking.pairs]
    assert pairs == [[[ASK, RIGHT], [ASK, WRONG]]] and read_prompt(fields)[0].messages == [ASK]


def test_a_list_has_its_best_first_and_each_choice_is_reported(dump, caplog):
    ignored = [
        {"label": 1},
        {"preference": "helpful"},
        {"choice": "A"},
        {"chosen_id": 1234},
        {"chosen_id": 1},
    ]
    objects = [{"answer": "a", "rating": "good"}, {"answer": "b", "rating": "poor"}]
    rows = [
        *({"responses": [A, WORSE]} | others for others in ignored),
        {"responses": [WORSE, A], "best_index": 1},
        {"responses": [{"answer": WORSE, "score": 1}, {"answer": A, "score": 2}]},
        {"response_0": WORSE, "response_1": A, "label": 1},
        {"response_1": WORSE, "response_2": A, "preference_strength": 2},
        {"responses": objects},
    ]
    lines = dump([{"prompt": Q} | row for row in rows], stage="dpo")
    trained = [TOKENIZER.decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert trained == [text + END for text in [A, WORSE] * 9 + list(map(json.dumps, objects))]
    for remark in (
        "with the best first, and not by 'label'",
        "ranked by 'best_index'",
        "only the 'answer' of each object in 'responses', ranked by its 'score'",
        "'label' that is read as the suffix",
        "'preference_strength' as in HelpSteer",
        "each object in 'responses' as JSON",
    ):
        assert remark in caplog.text


def test_rated_rows_of_one_prompt_are_a_ranking():
    rating = {"prompt": Q, "correctness": 2, "verbosity": 2}
    fields = fields_of(*(rating | {"response": text, "helpfulness": n} for n, text in enumerate((WORSE, A))))
    ranking = read_ranking(fields)
    assert [chat.messages[-1] for chat in ranking.chats] == [WRONG, RIGHT] and ranking.pairs == [(1, 0)]
    assert read_chat(fields)[0].messages == [ASK, RIGHT]


def test_a_comparison_of_summaries():
    row = {"info": {"title": "Bees", "post": Q}, "summaries": [{"text": WORSE}, {"text": A}], "choice": 1}
    better = read_ranking(fields_of(row)).chats[0]
    assert better.messages == chat(f"TITLE: Bees\n\nPOST: {Q}\n\nTL;DR:", A)["messages"]


def test_a_prompt_with_nemos_headings_is_a_chat():
    row = {"prompt": f"Hi\n<extra_id_1>Assistant\nHello\n<extra_id_1>User\n{Q}", "response": A}
    assert read_chat(fields_of(row))[0].messages == [*EARLIER, ASK, RIGHT]


def test_a_tie_is_counted_and_dropped(dump, caplog):
    lines = dump([arena((A, WORSE), "tie (bothbad)"), arena((WORSE, A), "model_b")], stage="dpo")
    trained = [TOKENIZER.decode([label for label in line["labels"] if label != -100]) for line in lines]
    assert trained == [A + END, WORSE + END]
    assert "1 of 2 records were dropped: all their completions have one score" in caplog.text


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (
            {"prompt": Q, "response_a": A, "response_b": WORSE, "label": 1},
            "'label' must name .* as a, b or tie",
        ),
        ({"prompt": Q, "responses": [A, WORSE], "winner": 2}, "as 0, 1 or tie"),
    ],
)
def test_an_unclear_verdict_is_refused(row, error):
    with pytest.raises(UsageError, match=error):
        read_ranking(fields_of(row))


@pytest.mark.parametrize(
    ("row", "error"),
    [
        (chat("Find the boat.", "It is at <bbox>.") | {"objects": {"bbox": [[1, 2, 3, 4]]}}, "<bbox>"),
        (chat("Find the boat.", "<bbox><bbox>"), "<bbox>"),
        (chat("What is this?", "A <ref-object>."), "<ref-object>"),
        (chat("Who is in <image 1>?", "Ann.") | {"image_1": "a.png"}, "<image 1>"),
        (chat("Who are you?", "I am {{name}}, by {{author}}."), "{{name}}"),
        (chat("Who made you?", "I was developed by {{AUTHOR}}."), "{{AUTHOR}}"),
        (chat("<video>\nWho is this?", "Ann."), "<video>"),
        (XLAM | {"answers": "[]"}, "lists no call"),
    ],
)
def test_a_placeholder_is_never_trained(row, error):
    with pytest.raises(UsageError, match=error):
        read_chat(fields_of(row))


@pytest.mark.parametrize(
    "row",
    [
        chat("Answer in <bbox> tags.", "<bbox>1, 2, 3, 4</bbox>") | {"bbox": [1, 2, 3, 4]},
        chat("<video> will not play.", "Add controls."),
        chat("Write a thank-you mail.", "Dear {{NAME}}, thanks."),
        chat("Write a byline.", "A story by {{author}}."),
        chat("How do I crop?", "Pass --crop <bbox> to it."),
        chat("Show a byline in Vue.", "Write `{{author}}`."),
    ],
)
def test_markup_is_no_placeholder(row):
    assert read_chat(fields_of(row))[0].messages == row["messages"]
