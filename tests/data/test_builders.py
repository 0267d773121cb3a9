"""Examples that are built from columns equal those of a file in which the texts are written out."""

import json

import pandas
import pytest

from llmtune.errors import UsageError
from reference import answers
from tiny import write_records

TICKETS = [
    {
        "Ticket ID": "T-1",
        "subject": "No power",
        "body": 'It says "off".',
        "category": "café",
        "priority": "high",
    },
    {
        "Ticket ID": "T-2",
        "subject": "Bill",
        "body": "{{ 7 * 7 }} <b>",
        "category": "billing",
        "priority": "low",
    },
]
FIELDS = {"prompt_column": "body", "response_column": "category,priority"}


def written_out(prompt, completion):
    return [{"prompt": prompt(row), "completion": completion(row)} for row in TICKETS]


def as_object(row):
    return json.dumps({"category": row["category"], "priority": row["priority"]}, ensure_ascii=False)


@pytest.mark.parametrize("kind", ["csv", "xlsx", "parquet", "jsonl"])
def test_several_response_columns_make_a_json_object(kind, dump, tmp_path):
    frame, file = pandas.DataFrame(TICKETS).rename(columns=str.upper), tmp_path / f"tickets.{kind}"
    if kind == "jsonl":
        write_records(file, frame.to_dict("records"))
    else:
        getattr(frame, "to_excel" if kind == "xlsx" else f"to_{kind}")(file, index=False)
    assert dump(file, **FIELDS) == dump(written_out(lambda row: row["body"], as_object))


def test_values_keep_their_type_and_an_empty_cell_is_null_with_a_warning(dump, caplog):
    rows = [
        {"q": "Hi", "a": 2, "b": {"c": [True]}},
        {"q": "Ho", "a": "", "b": None},
        {"q": "Ha", "a": " x ", "b": 0},
    ]
    wanted = [
        {"prompt": "Hi", "completion": '{"b": {"c": [true]}, "a": 2}'},
        {"prompt": "Ho", "completion": '{"b": null, "a": null}'},
        {"prompt": "Ha", "completion": '{"b": 0, "a": "x"}'},
    ]
    assert dump(rows, prompt_column="q", response_column="b, a") == dump(wanted)
    assert "1 of 3 records have an empty cell among b, a" in caplog.text


def test_a_column_whose_name_has_a_comma_is_one_column(dump):
    rows = [{"prompt": "Hi", "city, country": "Lima, Peru"}]
    assert dump(rows, response_column="city, country") == dump([{"prompt": "Hi", "completion": "Lima, Peru"}])


def test_jinja_builds_both_texts_and_never_runs_the_data(dump, tmp_path):
    (file := tmp_path / "prompt.jinja").write_text("{{ ticket_id }} {{ subject | upper }}\n{{ body }}\n")
    built = dump(TICKETS, prompt_jinja=file, response_jinja="{{ category | tojson }} is {{ priority }}")
    wanted = written_out(
        lambda row: f"{row['Ticket ID']} {row['subject'].upper()}\n{row['body']}",
        lambda row: f'"{row["category"]}" is {row["priority"]}',
    )
    assert built == dump(wanted)


def test_jinja_can_ask_for_a_column_that_some_records_lack(dump):
    rows = [{"range": "A", "note": "x", "completion": "1"}, {"range": "B", "completion": "2"}]
    wanted = [{"prompt": "Ax", "completion": "1"}, {"prompt": "B-", "completion": "2"}]
    assert dump(rows, prompt_jinja="{{ range }}{{ note | default('-') }}") == dump(wanted)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"response_column": "category,priorty"}, "There is no 'priorty'. Did you mean priority"),
        ({"prompt_jinja": "{{ subject }} {{ bdy }}"}, "record 1: --prompt_jinja failed: 'bdy' is undefined"),
        ({"prompt_jinja": "{{ bdy }}"}, "There is no 'bdy'. Did you mean body"),
        ({"prompt_jinja": "{{ body }}{{ x | default('') }}"}, "--prompt_jinja x names no column"),
        ({"prompt_jinja": "{{ body.__class__.__mro__ }}"}, "unsafe"),
        ({"prompt_jinja": "{% include 'llmtune.yaml' %}{{ body }}"}, "--prompt_jinja failed"),
        ({"prompt_jinja": "{{ body }"}, "not valid Jinja, in line 1"),
        ({"prompt_jinja": "{body}"}, "names no column, so it would be the same"),
        ({"prompt_jinja": "missing.jinja"}, "no readable UTF-8 file"),
        ({"prompt_jinja": "{{ subject }}\\n{{ body }}"}, "does not read as a line break"),
        ({"response_jinja": "{{ category }}"}, "exclude each other"),
    ],
)
def test_a_mistake_is_named(flags, message, train):
    fields = FIELDS | {"prompt_column": None} if "prompt_jinja" in flags else FIELDS
    with pytest.raises(UsageError, match=message):
        train(dataset=TICKETS, **fields | flags)


def test_a_record_that_lacks_one_response_column_is_not_trained_on_another_answer(train):
    rows = [*TICKETS, {"body": "Hi", "category": "other", "answer": "Hello"}]
    with pytest.raises(UsageError, match=r"record 3: .*There is no 'priority'"):
        train(dataset=rows, **FIELDS)


def test_a_run_and_its_export_build_prompts_as_it_was_trained(train, export, predict):
    run = train(
        dataset=TICKETS, prompt_jinja="{{ subject }}: {{ body }}", response_column=["category", "priority"]
    )
    unlabelled = [{"subject": row["subject"], "body": row["body"]} for row in TICKETS]
    spelt = [{"prompt": f"{row['subject']}: {row['body']}"} for row in TICKETS]
    for model in (run.output_dir, export(run)):
        wanted = answers(predict(model, spelt, max_new_tokens=6))
        assert answers(predict(model, unlabelled, max_new_tokens=6)) == wanted
        assert answers(predict(model, unlabelled, max_new_tokens=6, prompt_column="body")) != wanted


def test_a_completion_may_quote_its_prompts_columns_and_a_built_prompt_is_the_whole_prompt(dump):
    rows = [{"instruction": "Fix", "input": "teh", "fixed": "the"}]
    assert dump(rows, response_jinja="{{ input }}: {{ fixed }}") == dump(
        [{"prompt": "Fix\nteh", "output": "teh: the"}]
    )
    assert dump(rows, prompt_jinja="{{ instruction }}!", response_column="fixed") == dump(
        [{"prompt": "Fix!", "output": "the"}]
    )


def test_later_data_need_not_fit_the_runs_builders(train, dump, caplog):
    rows = [{"question": "Hi", "choices": "a", "answer": "Ho", "sure": 1}]
    run = train(dataset=rows, prompt_jinja="{{ question }} {{ choices }}", response_column="answer,sure")
    plain = [{"question": "Hi", "answer": "Ho"}]
    assert dump(plain, model_name_or_path=run.output_dir) == dump(plain)
    assert "lack a column of the run's --prompt_jinja" in caplog.text
