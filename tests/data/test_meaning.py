"""A record is read as the tool that defined its layout would read it."""

import json
from importlib.resources import files

import numpy
import pandas
import pytest
from transformers import AutoTokenizer
from trl.data_utils import apply_chat_template

import llmtune
from llmtune.apps.cli.main import main
from processes import as_flags
from tiny import END, ROOT, chat, make_tokenizer, write_records

PUBLISHED = files("trl") / "chat_templates"
TOKENIZER = make_tokenizer()
ASK, WRONG, AGAIN, RIGHT = chat("Bees make?", "Milk.", "Sure?", "Honey.")["messages"]


def trained(lines, tokenizer=TOKENIZER):
    return "".join(tokenizer.decode([label for label in line["labels"] if label != -100]) for line in lines)


def text(lines, tokenizer=TOKENIZER):
    return [tokenizer.decode(line["input_ids"]) for line in lines]


@pytest.fixture
def refusal(settings, capsys, tmp_path):
    def run(records, **flags):
        dataset = write_records(tmp_path / "bad.jsonl", records) if isinstance(records, list) else records
        assert main(["check", *as_flags(settings(dataset=dataset, **flags))]) == 2
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"loss": False},
        {"loss": "False"},
        {"loss_scale": 0.0},
        {"train": False},
        {"training": False},
        {"loss_weight": 0.0},
        {"step_loss_mask": 0},
        {"masked": True},
        {"content": [{"type": "text", "text": "Milk.", "train": False}]},
        {"train_detail": [{"begin_offset": 0, "end_offset": 4, "train": False}]},
    ],
    ids=str,
)
def test_a_marked_turn_is_context_without_loss(mark, dump, caplog):
    record = {"messages": [ASK, WRONG | mark, AGAIN, RIGHT]}
    lines = dump([record])
    assert trained(lines) == f"Honey.{END}" and "Warning" not in caplog.text and "key" not in caplog.text
    assert lines[0]["input_ids"] == TOKENIZER.apply_chat_template(
        [ASK, WRONG, AGAIN, RIGHT], return_dict=False
    )
    with_prompt = trained(dump([record], train_on_prompt=True))
    assert "Sure?" in with_prompt and "Milk" not in with_prompt


@pytest.mark.parametrize(
    "answers",
    [
        [
            {
                "content": [
                    {"type": "text", "text": "Hm… milk?", "weight": 0},
                    {"type": "text", "text": " Honey."},
                ]
            }
        ],
        [{"train": False, "content": ["Hm… milk?", {"type": "text", "value": " Honey.", "train": True}]}],
        [
            {
                "content": "Hm… milk? Honey.",
                "train_detail": [{"begin_offset": 9, "end_offset": 15, "train": True}],
            }
        ],
        [{"content": "Hm… milk?", "loss": False}, {"content": " Honey.", "loss": True}],
    ],
    ids=["parts", "a part in a marked turn", "offsets", "pieces"],
)
def test_a_marked_part_of_a_completion_has_no_loss(answers, dump):
    lines = dump([{"messages": [ASK, *({"role": "assistant"} | answer for answer in answers)]}])
    assert text(lines) == text(dump([chat(ASK["content"], "Hm… milk? Honey.")]))
    assert trained(lines) == f" Honey.{END}"


def test_a_marked_part_of_the_reasoning_has_no_loss(dump):
    thoughts = [{"type": "text", "text": "Milk?", "train": False}, {"type": "text", "text": " No."}]
    lines = dump([{"messages": [ASK, RIGHT | {"reasoning_content": thoughts}]}], template="chatml")
    assert trained(lines) == f"<think>\n No.\n</think>\n\nHoney.{END}"


def test_a_weight_that_cannot_be_honoured_is_refused_or_reported(dump, refusal, caplog):
    assert "loss_scale 2.0" in refusal([{"messages": [ASK, RIGHT | {"loss_scale": 2.0}]}])
    assert "every completion is marked" in refusal([{"messages": [ASK, RIGHT | {"loss": False}]}])
    dump([{"messages": [ASK | {"train": True}, RIGHT]}])
    assert "not the assistant's" in caplog.text


def test_a_prompts_own_turns_have_no_loss_as_in_trl(dump):
    record = {"prompt": [ASK, WRONG, AGAIN], "completion": [RIGHT]}
    assert trained(dump([record])) + "\n" == apply_chat_template(record, TOKENIZER)["completion"]
    alpaca = {"history": [["Bees make?", "Milk."]], "instruction": "Sure?", "output": "Honey."}
    assert trained(dump([alpaca])) == f"Milk.{END}Honey.{END}"


def test_a_records_template_options_shape_its_prompt(dump, caplog):
    template = PUBLISHED / "qwen3.jinja"
    options = {"chat_template_kwargs": {"enable_thinking": False, "max_pixels": 9}}
    without, default = dump(
        [{"messages": [ASK, RIGHT]} | columns for columns in (options, {})], template=template
    )
    assert trained([without]) == f"Honey.{END}" and "</think>" in trained([default])
    assert "'max_pixels' in chat_template_kwargs" in caplog.text


@pytest.mark.usefixtures("no_worker")
def test_a_prefill_ends_the_prompt_and_reaches_the_reward(dump, train):
    record, seen = {"prompt": [ASK, {"role": "assistant", "content": "They make"}]}, []
    flags = {"stage": "grpo", "reward_function": f"{ROOT}/tests/first_token.py:reward"}
    assert text(dump([record], **flags)) == [apply_chat_template(record, TOKENIZER)["prompt"]]
    assert "They make" not in text(dump([{"messages": record["prompt"]}], **flags))[0]

    def reward(prompts):
        seen.extend(prompts)
        return range(len(prompts))

    train(dataset=[record], stage="grpo", reward_function=reward, max_new_tokens=2, num_generations=2)
    assert seen == [record["prompt"]] * 2


@pytest.mark.usefixtures("no_worker")
def test_a_rendered_prompt_is_reported_and_the_advice_keeps_it_as_it_is(dump, caplog):
    prompt = TOKENIZER.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    flags = {"stage": "grpo", "reward_function": f"{ROOT}/tests/first_token.py:reward"}
    dump([{"prompt": prompt.removeprefix("<s>")}], **flags)
    assert "--template plain" in caplog.text
    assert text(dump([{"prompt": prompt.removeprefix("<s>")}], template="plain", **flags)) == [prompt]


@pytest.mark.parametrize(
    "answer",
    [
        {"content": "<think>\nHives.\n</think>\n\nHoney."},
        {"content": "Honey.", "reasoning_content": "Hives."},
    ],
    ids=["block", "field"],
)
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("deepseek_r1_distill", "<｜Assistant｜><think>\nHives.\n</think>\n\nHoney."),  # noqa: RUF001
        ("gptoss", "analysis<|message|>Hives.<|end|><|start|>assistant<|channel|>final<|message|>Honey."),
        ("qwen3", "assistant\n<think>\nHives.\n</think>\n\nHoney."),
    ],
)
def test_reasoning_is_trained_in_the_models_own_format(name, expected, answer, dump, train):
    flags = {"dataset": [{"messages": [ASK, RIGHT | answer]}], "template": PUBLISHED / f"{name}.jinja"}
    tokenizer, (line,) = AutoTokenizer.from_pretrained(train(**flags).output_dir), dump(**flags)
    served = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, return_dict=False)
    assert line["input_ids"][: len(served)] == served and line["labels"].index(
        line["input_ids"][len(served)]
    ) == len(served)
    assert expected in text([line], tokenizer)[0] and "Hives." in trained([line], tokenizer)


@pytest.mark.parametrize("verdict", [{"label": False}, {"label": "FALSE"}, {"kto_tag": False}], ids=str)
def test_a_thumbs_down_is_not_trained(verdict, dump, refusal):
    records = [
        {"prompt": "Bees?", "completion": "Honey.", "label": True},
        {"prompt": "Bees?", "completion": "Milk."} | verdict,
    ]
    assert all(word in refusal(records) for word in ("line 2", "KTO", "filter", "--skip_bad_rows"))
    assert trained(dump(records, skip_bad_rows=True)) == f"Honey.{END}"


@pytest.mark.parametrize(
    "data", [{"role": "cook", "café": 6}, ["a", "b"], [{"from": "Ayr", "value": 3}]], ids=str
)
def test_data_as_a_completion_is_trained_as_json(data, dump):
    assert (
        trained(dump([{"instruction": "Extract.", "output": data}]))
        == json.dumps(data, ensure_ascii=False) + END
    )


def typed(message):
    return message | {
        "content": [{"type": "text", "value": message["content"]}],
        "loss_weight": float(message is not ASK),
    }


@pytest.mark.parametrize(
    "record",
    [
        {"messages": [ASK, RIGHT], "rejected_response": "Milk."},
        {"messages": [ASK, RIGHT], "rejected_response": [WRONG]},
        {"query": "Bees make?", "response": "Honey.", "rejected_response": "Milk."},
        {"messages": [ASK, RIGHT], "rejected_messages": [ASK, WRONG]},
        {"chosen_messages": [typed(ASK), typed(RIGHT)], "rejected_messages": [typed(ASK), typed(WRONG)]},
        {"instruction": "Bees make?", "chosen_response": "Honey.", "rejected_response": "Milk."},
    ],
    ids=lambda record: ",".join(record),
)
def test_other_tools_pairs(record, dump):
    expected = dump([{"prompt": [ASK], "chosen": [RIGHT], "rejected": [WRONG]}], stage="dpo")
    assert dump([record], stage="dpo") == expected


@pytest.mark.parametrize("kind", [list, numpy.array])
def test_messages_that_pandas_wrote_into_cells(kind, dump, tmp_path):
    record = {
        "prompt": [ASK, WRONG, AGAIN],
        "chosen": [RIGHT],
        "rejected": [WRONG | {"content": 'It\'s "milk".'}],
    }
    frame = pandas.DataFrame([{name: kind(value) for name, value in record.items()}])
    frame.to_csv(tmp_path / "pairs.csv")
    assert dump(tmp_path / "pairs.csv", stage="dpo") == dump([record], stage="dpo")


def test_steps_are_not_taken_for_a_ranking(refusal):
    record = {"prompt": "9.8 or 9.11?", "completions": ["0.8 > 0.11.", "So 9.11."], "labels": [True, False]}
    assert "not a ranking" in refusal([record], stage="rm")


SYSTEM = chat("Bees make?", "Honey.", system="Be brief.")


@pytest.mark.parametrize(
    "record",
    [
        {"system_prompt": "Be brief.", "question": "Bees make?", "response": "Honey."},
        {"system": "Be brief.", "problem": "Bees make?", "solution": "Honey."},
        {"system": "Be brief.", "inputs": "Bees make?", "targets": "Honey."},
        {"system": "Be brief.", "conversation": [{"human": "Bees make?", "assistant": "Honey."}]},
        {"conversation": [{"system": "Be brief.", "input": "Bees make?", "output": "Honey."}]},
        {"system": "Be brief.", "messages": [typed(ASK), typed(RIGHT)]},
        {
            "system": "Be brief.",
            "messages": [
                {"role": "prompter", "text": "Bees make?"},
                {"role": "Chatbot", "message": "Honey."},
            ],
        },
    ],
    ids=lambda record: str(record)[:60],
)
def test_well_known_layouts(record, dump):
    assert dump([record]) == dump([SYSTEM])


CALLS = [{"name": "tide", "arguments": {"port": port}} for port in ("Ayr", "Rye")]
RESULTS = [{"role": "tool", "content": time} for time in ("06:10", "07:30")]


@pytest.mark.parametrize(
    "turns",
    [
        [
            {"role": "assistant", "content": "Looking."},
            *({"role": "tool_call", "content": json.dumps(call)} for call in CALLS),
            *(result | {"role": "tool_response"} for result in RESULTS),
        ],
        [
            {
                "role": "assistant",
                "content": [
                    {"type": "text", "value": "Looking."},
                    *({"type": "tool_call", "value": json.dumps(call)} for call in CALLS),
                ],
            },
            *RESULTS,
        ],
        [
            {
                "role": "assistant",
                "content": [
                    "Looking.",
                    *(
                        {"type": "tool_use", "id": "t", "name": "tide", "input": call["arguments"]}
                        for call in CALLS
                    ),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "t", "content": result["content"]}
                    for result in RESULTS
                ],
            },
        ],
    ],
    ids=["ms-swift", "LLaMA-Factory", "Anthropic"],
)
def test_tool_calls_read_as_openais(turns, dump):
    called = {
        "role": "assistant",
        "content": "Looking.",
        "tool_calls": [{"type": "function", "function": call} for call in CALLS],
    }
    expected = dump([{"messages": [ASK, called, *RESULTS, RIGHT]}], template="chatml")
    assert dump([{"messages": [ASK, *turns, RIGHT]}], template="chatml") == expected


def test_records_that_bring_their_own_mask(dump, refusal):
    segments = [{"label": False, "text": "<s>Bees make"}, {"label": True, "text": f" Honey.{END}"}]
    (line,) = dump([{"segments": segments}])
    assert text([line]) == [f"<s>Bees make Honey.{END}"] and trained([line]) == f" Honey.{END}"
    ids, mask = line["input_ids"], [int(label != -100) for label in line["labels"]]
    assert dump([{"input_ids": ids, "labels": line["labels"]}]) == [line]
    padded = {"input_ids": [*ids, 1], "completion_mask": [*mask, 1], "attention_mask": [1] * len(ids) + [0]}
    assert dump([padded]) == [line]
    assert "its id or -100" in refusal([{"input_ids": ids, "labels": [*ids[1:], -100]}])
    assert "ids of this tokenizer" in refusal([{"input_ids": [0, 10**6]}])


def test_a_lone_message_is_a_document(dump):
    assert dump([{"messages": [RIGHT]}], stage="pt") == dump([{"text": "Honey."}], stage="pt")


def test_keys_that_may_matter_are_named(dump, caplog):
    record = {
        "instructions": "Translate.",
        "input": "a",
        "output": "b",
        "do_train": 0,
        "id": 7,
        "source": "x",
    }
    dump([record, {"messages": [ASK, RIGHT | {"ignore_me": True}]}])
    assert "'instructions', which is not read, and looks like 'instruction'" in caplog.text
    assert "'do_train'" in caplog.text and "'ignore_me' in a message" in caplog.text
    assert "'id'" not in caplog.text and "'source'" not in caplog.text


def test_an_error_names_the_files_own_columns_and_offers_skipping_where_it_helps(refusal):
    flags, good = {"prompt_column": "ticket"}, {"Ticket": "a", "response": "b"}
    error = refusal([{"Ticket": "a", "Team": "b"}] * 3, **flags)
    assert "'ticket'" in error and "Ticket, Team" in error and "'prompt'" not in error
    assert "--skip_bad_rows" not in error
    assert "Did you mean ticket?" in refusal([good], prompt_column="tiket")
    for records in ([good, {"Ticket": "a"}], [{"Ticket": "a"}, good]):
        assert "--skip_bad_rows" in refusal(records, **flags)


def test_a_registry_reads_only_the_mapped_columns_and_draws_its_samples(dump, tmp_path):
    extras = {"context": "Note.", "system": "export", "input": "x"}
    write_records(tmp_path / "qa.jsonl", [{"q": f"Who is {n}?", "a": "Me."} | extras for n in range(5)])
    entry = {"file_name": "qa.jsonl", "columns": {"prompt": "q", "response": "a"}}
    entries = {"all": entry, "many": entry | {"num_samples": 52}, "few": entry | {"num_samples": 3}}
    (tmp_path / "dataset_info.json").write_text(json.dumps(entries))
    found = {name: text(dump(name, dataset_dir=tmp_path)) for name in entries}
    assert found["all"] == text(dump([chat(f"Who is {n}?", "Me.") for n in range(5)]))
    assert sorted(map(found["many"].count, found["all"])) == [10, 10, 10, 11, 11]
    assert len(set(found["few"])) == 3 and found["few"] != found["all"][:3]
    assert len(set(text(dump("many", dataset_dir=tmp_path, val_size=1)))) == 4


def test_a_data_frame_trains_as_its_records_do(settings):
    records = [{"prompt": "Three?", "completion": 3}, {"messages": [ASK, RIGHT]}]
    runs = [
        llmtune.train(**settings(dataset=dataset)).output_dir
        for dataset in (records, pandas.DataFrame(records))
    ]
    assert (runs[0] / "samples.txt").read_text() == (runs[1] / "samples.txt").read_text()


def test_one_pair_without_a_prompt_does_not_choose_the_template(dump, caplog):
    pair = {"chosen": "Honey.", "rejected": "Milk."}
    with_prompt = [pair | {"prompt": "Bees make?"}]
    assert text(dump([pair, *with_prompt], stage="dpo"))[2:] == text(dump(with_prompt, stage="dpo"))
    assert "empty or missing question" in caplog.text


@pytest.mark.parametrize(
    "reply", ['{"role": "assistant", "content": "Ann"}', '[{"from": "bot", "message": "hi"}]']
)
def test_a_structured_reply_is_not_taken_for_a_message(reply, dump):
    assert trained(dump([{"prompt": "Extract.", "completion": reply}])) == reply + END


def test_typed_parts_are_not_taken_for_data(dump, refusal, caplog):
    part = {"type": "text", "text": "Honey."}
    records = [
        {"prompt": "Bees?", "context": [], "completion": content}
        for content in (part, [part], RIGHT | {"content": part})
    ]
    assert text(dump(records)) == text(dump([chat("Bees?", "Honey.")])) * 3
    assert "reads only text" in refusal(
        [{"prompt": [part, {"type": "image_url", "image_url": "a"}], "output": "b"}]
    )
    dump([{"prompt": "a", "output": [part | {"trainable": False}]}, {"prompt": "a", "output": ["b", "c"]}])
    assert "'content.trainable'" in caplog.text and "a ranking is for rm" in caplog.text
