import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest

from llmtune import UsageError
from llmtune.data.sources import EVAL_SPLITS, TRAIN_SPLITS, open_source
from tiny import write_rows

ROWS = [{"prompt": 'Say "007",\nplease.', "completion": "007"}, {"prompt": "Café?", "completion": "NA"}]


def read(spec, splits=TRAIN_SPLITS):
    spec = spec if isinstance(spec, list | datasets.Dataset) else str(spec)
    return [record.fields for record in open_source(spec, splits, None, None).records()]


def write_table(path, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(ROWS[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(ROWS)


WRITERS = {
    "array.json": lambda path: path.write_text(json.dumps(ROWS, indent=2)),
    "bom.json": lambda path: path.write_text(json.dumps(ROWS), encoding="utf-8-sig"),
    "lines.json": lambda path: write_rows(path, ROWS),
    "lines.jsonl": lambda path: write_rows(path, ROWS),
    "table.csv": write_table,
    "excel.csv": lambda path: write_table(path, "utf-8-sig", ";"),
    "excel.tsv": lambda path: write_table(path, "utf-16", "\t"),
    "table.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_rows(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == ROWS


@pytest.mark.parametrize("text", ['a, b\nx, "y, z"\n', "sep=;\na;b\nx;y, z\n"])
def test_a_tables_style_is_not_its_text(text, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    assert read(tmp_path / "table.csv") == [{"a": "x", "b": "y, z"}]


def test_a_folder_is_read_in_order_and_strays_are_named(tmp_path, caplog):
    write_rows(tmp_path / "b.jsonl", ROWS[1:])
    write_rows(tmp_path / "a.jsonl", ROWS[:1])
    (tmp_path / "c.png").touch()
    assert read(tmp_path) == ROWS
    assert "c.png" in caplog.text


def test_rows_of_a_dataset_do_not_gain_each_others_keys():
    rows = [{"tool": {"a": 1}}, {"tool": {"b": 2}}]
    assert read(datasets.Dataset.from_list(rows)) == read(rows) == rows


def test_a_hub_name_gives_the_split_for_its_purpose(monkeypatch, tmp_path):
    """A local folder in the Hub's layout stands in for the repository, through the real loader."""
    repository = tmp_path / "repository"
    repository.mkdir()
    write_rows(repository / "train.jsonl", ROWS[:1])
    write_rows(repository / "test.jsonl", ROWS[1:])
    load, names = datasets.load_dataset, {"someone/chats": str(repository)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, **options: load(names[name], **options))
    assert read("someone/chats") == ROWS[:1]
    assert read("someone/chats", EVAL_SPLITS) == ROWS[1:]


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n', "a.jsonl, line 3, column 7: not valid JSON"),
        ("a.json", b'[{"a": 1}, 2]', "row 2: a row must be an object"),
        ("a.jsonl", b'{"a": "caf\xe9"}', "not UTF-8"),
        ("a.csv", b"a,b\n1,2,3\n", "line 2: a cell is under no column name"),
        ("a.csv", b"a,a\n1,2\n", "names a column twice"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.xlsx", b"", "unknown kind of file"),
    ],
)
def test_bad_files_name_the_place(name, content, error, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=error):
        read(tmp_path / name)


def test_a_misspelt_file_gets_a_suggestion(tmp_path):
    write_rows(tmp_path / "chats.jsonl", ROWS)
    with pytest.raises(UsageError, match=r"Did you mean .*chats\.jsonl"):
        read(tmp_path / "chat.jsonl")
