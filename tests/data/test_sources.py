import csv
import datetime
import functools
import gzip
import io
import json
import random
import tracemalloc

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from llmtune import UsageError
from llmtune.data.readers import json_files, tables, text_files
from llmtune.data.readers.data_files import Reading, read_file
from llmtune.data.readers.sources import open_source
from llmtune.stages.settings import parse_settings
from tiny import write_records

RECORDS = [{"prompt": 'Say "007",\nplease.', "completion": "007"}, {"prompt": "Café?", "completion": "NA"}]


def read(spec, for_training=True, **flags):
    config = parse_settings({"model": "any", "dataset": spec, **flags})[1]
    records = list(open_source(config.dataset[0], config.for_data(), for_training).records())
    for record in records:
        if record.problem:
            raise UsageError(f"{record.where}: {record.problem}")
    return [record.fields for record in records]


def write_table(path, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(RECORDS[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(RECORDS)


WRITERS = {
    "array.json": lambda path: path.write_text(json.dumps(RECORDS, indent=2)),
    "bom.json": lambda path: path.write_text(json.dumps(RECORDS), encoding="utf-8-sig"),
    "lines.json": lambda path: write_records(path, RECORDS),
    "lines.jsonl": lambda path: write_records(path, RECORDS),
    "lines.data": lambda path: write_records(path, RECORDS),
    "lines.txt": lambda path: write_records(path, RECORDS),
    "lines.jsonl.gz": lambda path: path.write_bytes(
        gzip.compress("\r\n\r\n".join(map(json.dumps, RECORDS)).encode())
    ),
    "indented.jsonl": lambda path: path.write_text(
        "\n".join(json.dumps(record, indent=1) for record in RECORDS)
    ),
    "unmarked.json": lambda path: path.write_text(
        json.dumps(RECORDS, ensure_ascii=False), encoding="utf-16-le"
    ),
    "wide.json": lambda path: path.write_text(json.dumps(RECORDS), encoding="utf-32"),
    "zipped.json": lambda path: path.write_bytes(gzip.compress(json.dumps(RECORDS).encode("utf-16"))),
    "unzipped.jsonl.gz": lambda path: write_records(path, RECORDS),
    "joined.json": lambda path: path.write_text("[]\n".join(json.dumps([record]) for record in RECORDS)),
    "commas.json": lambda path: path.write_text(
        "".join(json.dumps(record, indent=1) + "," for record in RECORDS)
    ),
    "trailing.json": lambda path: path.write_text(json.dumps(RECORDS)[:-1] + ",]"),
    "table.arrow": lambda path: pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), path),
    "saved": lambda path: datasets.Dataset.from_list(RECORDS).save_to_disk(path),
    "columns.json": lambda path: datasets.Dataset.from_list(RECORDS).to_pandas().to_json(path),
    "table.csv": write_table,
    "excel.csv": lambda path: write_table(path, "utf-8-sig", ";"),
    "excel.tsv": lambda path: write_table(path, "utf-16", "\t"),
    "table.parquet": lambda path: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_same_records(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name) == RECORDS


@pytest.mark.parametrize("text", ['a, b\nx, "y, z"\n', "sep=;\na;b\nx;y, z\n"])
def test_a_tables_style_is_not_its_text(text, tmp_path):
    (tmp_path / "table.csv").write_text(text)
    assert read(tmp_path / "table.csv") == [{"a": "x", "b": "y, z"}]


def test_a_folder_is_read_in_order_and_strays_are_named(tmp_path, caplog):
    write_records(tmp_path / "b.jsonl", RECORDS[1:])
    write_records(tmp_path / "a.jsonl", RECORDS[:1])
    (tmp_path / "c.png").touch()
    assert read(tmp_path) == RECORDS
    assert "c.png" in caplog.text


def test_records_of_a_dataset_do_not_gain_each_others_keys():
    records = [{"tool": {"a": 1}}, {"tool": {"b": 2}}]
    assert read(datasets.Dataset.from_list(records)) == read(records) == records


def test_a_hub_name_gives_the_split_for_its_purpose(monkeypatch, tmp_path):
    """A local folder in the Hub's layout stands in for the repository, through the real loader."""
    repository = tmp_path / "repository"
    repository.mkdir()
    write_records(repository / "train.jsonl", RECORDS[:1])
    write_records(repository / "test.jsonl", RECORDS[1:])
    load, names = datasets.load_dataset, {"someone/chats": str(repository)}
    monkeypatch.setattr(datasets, "load_dataset", lambda path, **options: load(names[path], **options))
    assert read("someone/chats") == RECORDS[:1]
    assert read("someone/chats", for_training=False) == read("someone/chats:default@test") == RECORDS[1:]
    with pytest.raises(UsageError, match="BuilderConfig 'other' not found"):
        read("someone/chats:other")


@pytest.mark.parametrize(
    ("name", "content", "error"),
    [
        ("a.jsonl", b'{"a": 1}\n\n{"a": }\n', "a.jsonl, line 3, column 7: not valid JSON"),
        ("a.json", b'[{"a": 1}, 2]', "record 2: a record must be an object"),
        ("a.jsonl", b'{"a": "caf\xe9"}', "not UTF-8.*--encoding"),
        ("a.json", b'[\n{"a": 1},\n{"a": }]', "a.json, line 3: not valid JSON"),
        ("a.json", b'[{"a": 1}', "must follow a record"),
        ("a.json", b'[{"a": 1},\n', "line 2: not valid JSON"),
        ("a.json", b'[{"a": 1}\n{"a": 2}]', "line 2: .*must follow a record"),
        ("a.json", b'[{"a": 1},\n{"a": 1, "a": 2}]', "line 2, record 2: .*the key 'a' is given twice"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "the key 'a' is given twice"),
        ("a.jsonl.gz", gzip.compress(b'{"a": 1}' * 99)[:-9], "Cannot read"),
        ("a.jsonl", b'{"a": %s}' % (b"[" * 101 + b"]" * 101), "more than 100 deep"),
        ("a.json", b"[" * 10**6, "more than 100 deep"),
        ("a.jsonl", b'{"a": "%s"}' % (b"x" * 2**24), "more than 16,777,216 characters"),
        ("a.json", b'[{"a": "%s"}]' % (b"x" * 2**25), "more than 16,777,216 characters"),
        ("a.csv", b"a,b\n1,2,3\n", "line 2: a cell is under no column name"),
        ("a.csv", b"a,b\n1,%s\n" % (b"x" * 2**24), "line 2: the record has more than 16,777,216"),
        ("a.csv", b'a,b\n1,2\n3,"4\n', "line 3: broken quoting"),
        ("a.csv", b"a,a\n1,2\n", "names a column twice"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.xlsx", b"", "Cannot read"),
        ("a.docx", b"", "unknown kind of file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_place(name, content, error, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=error):
        read(tmp_path / name)


def test_an_object_indented_by_hand_is_not_taken_for_json_lines(tmp_path):
    (tmp_path / "a.json").write_text('{"messages": [\n  {"role": "user", "content": "Hi"}\n]}\n' * 2)
    assert read(tmp_path / "a.json") == [{"messages": [{"role": "user", "content": "Hi"}]}] * 2


def test_a_misspelt_file_gets_a_suggestion(tmp_path):
    write_records(tmp_path / "chats.jsonl", RECORDS)
    with pytest.raises(UsageError, match=r"Did you mean .*chats\.jsonl"):
        read(tmp_path / "chat.jsonl")


def test_a_glob_takes_its_matches(tmp_path):
    for name, records in {"b.jsonl": RECORDS[1:], "a.jsonl": RECORDS[:1], "other.json": RECORDS}.items():
        write_records(tmp_path / name, records)
    assert read(tmp_path / "*.jsonl") == RECORDS


def test_another_encoding_can_be_named(tmp_path):
    write_table(tmp_path / "table.csv", "cp1252")
    assert read(tmp_path / "table.csv", encoding="cp1252") == RECORDS
    with pytest.raises(UsageError, match="no such encoding"):
        read(tmp_path / "table.csv", encoding="klingon")


def test_a_title_above_the_header_is_left_out_aloud(dump, tmp_path, caplog):
    (tmp_path / "table.csv").write_text(
        "Answers, checked twice;\n;\n Ask ;REPLY\nHi;1.50\n Ask ;REPLY\nHo;null\n"
    )
    lines = dump(tmp_path / "table.csv", prompt_column="ask", response_column="Reply")
    expected = dump([{"prompt": "Hi", "completion": "1.50"}, {"prompt": "Ho", "completion": "null"}])
    assert [line["input_ids"] for line in lines] == [line["input_ids"] for line in expected]
    assert "follow a title" in caplog.text and "repeat the header" in caplog.text


@pytest.mark.parametrize("seed", range(20))
def test_an_array_read_in_blocks_equals_one_read_whole(seed, tmp_path, monkeypatch):
    generator = random.Random(seed)
    monkeypatch.setattr(json_files, "_BLOCK", generator.randint(2, 40))
    values = ["a]}, [", 'é\\"\n😀', 12345, -1.5e10, True, [], {"x": [None, {"y": "z" * 50}]}]
    records = [{name: generator.choice(values) for name in "abc"} for _ in range(generator.randint(1, 9))]
    (tmp_path / "records.json").write_text(json.dumps(records, indent=generator.choice([None, 1, "\t"])))
    assert read(tmp_path / "records.json") == records


@pytest.mark.parametrize(
    ("name", "text", "record"),
    [
        ("a.csv", 'id,text\n1,"a\n| input | output |\nb"\n', {"id": "1", "text": "a\n| input | output |\nb"}),
        ("a.csv", 'body\n"Ask, answer, and stop."\n', {"body": "Ask, answer, and stop."}),
        ("a.csv", "prompt;notes (a, b, c)\nx, y;z\n", {"prompt": "x, y", "notes (a, b, c)": "z"}),
        ("a.csv", 'Body text;Team, assigned\n"x; y";z\n', {"body text": "x; y", "team, assigned": "z"}),
        ("a.csv", "Body text;Team, assigned\nx, y;z\n", {"body text": "x, y", "team, assigned": "z"}),
        ("a.csv", "```csv\nquestion,answer\nq,a\n```\n", {"question": "q", "answer": "a"}),
        ("a.csv", ",question,answer\n0,q,a\n", {"question": "q", "answer": "a"}),
        ("a.tsv", 'question\tanswer\n"Hi" means?\ta\n', {"question": '"Hi" means?', "answer": "a"}),
        ("a.txt", '{"a": 1} is an object.\n', {"text": '{"a": 1} is an object.\n'}),
    ],
    ids=[
        "a table in a cell",
        "a name in a cell",
        "commas in a name",
        "a comma in an unknown name",
        "a comma in each line",
        "a fence",
        "an index",
        "stray quotes",
        "prose about JSON",
    ],
)
def test_content_is_not_taken_for_structure(name, text, record, tmp_path):
    (tmp_path / name).write_text(text)
    assert read(tmp_path / name) == [record]


def test_every_line_left_out_above_the_header_is_named(tmp_path):
    (tmp_path / "a.tsv").write_text('Export\nMarch\nprompt\tanswer\n"Hi" means?\ta\n')
    (record,) = read_file(tmp_path / "a.tsv", False, Reading({"prompt"}))
    assert "'Export', 'March'" in record.remark and "quotes no cell" in record.remark


@pytest.mark.parametrize(
    ("cell", "is_suspect"), [('"one\ny,two\nz,3"', True), ('"one\nand, or, two"', False)]
)
def test_rows_joined_by_stray_quotes_are_reported(cell, is_suspect, tmp_path):
    (tmp_path / "a.csv").write_text(f"a,b\nx,{cell}\n")
    (record,) = read_file(tmp_path / "a.csv", False, Reading())
    assert record.where.endswith("lines 2 to 4" if is_suspect else "line 2") and record.fields[
        "b"
    ] == cell.strip('"')
    assert ("stray quote" in (record.remark or "")) == is_suspect


def test_a_field_with_numbered_keys_is_not_a_data_frame(tmp_path):
    records = [{"scores": {"0": 1, "1": 2}, "text": "a"}]
    assert read(write_records(tmp_path / "a.jsonl", records)) == records


def test_an_array_keeps_the_spelling_of_numbers_and_reads_nan_as_missing(tmp_path):
    (tmp_path / "a.json").write_text('[{"a": 1.50, "b": 1e-07, "c": NaN}]')
    (fields,) = read(tmp_path / "a.json")
    assert {name: number.text for name, number in fields.items()} == {"a": "1.50", "b": "1e-07"}


def test_memory_does_not_grow_with_an_array(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"text": "x" * 2000}] * 4000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_file(tmp_path / "a.json", False, Reading()))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 4000 and peak < 2**20


@pytest.mark.parametrize(("saved", "named"), [("utf-8-sig", "cp1252"), ("utf-16-le", "utf-16-le")])
def test_only_a_byte_order_mark_overrides_the_named_encoding(saved, named, tmp_path):
    text = "\u4e00 starts with a zero byte in UTF-16-LE."
    (tmp_path / "a.txt").write_text(text, encoding=saved)
    assert read(tmp_path / "a.txt", encoding=named) == [{"text": text}]


@pytest.mark.parametrize("empty", ["\n", ",\n"])
def test_any_number_of_empty_rows_may_precede_the_header(empty, tmp_path):
    (tmp_path / "a.csv").write_text("\n" + empty * 30 + "a,b\n1,2\n")
    assert read(tmp_path / "a.csv") == [{"a": "1", "b": "2"}]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("body\nFirst.\nSecond.\ntext\nFourth.\n", 4),
        ("body\n\nFirst.\n\ntext\n\nThird.\n", 3),
        ("ticket,team\nprompt,answer\nLate,post\n", 2),
        ('ticket,team\n"See:\n| input | output |\n| a | b |",post\nLate,post\n', 2),
        ('Notes\n""\ntext\nFog.\n', 1),
        ("Tickets, as of March\nprompt,answer\nLate,post\n", 1),
        ("From:,Ann\nOn:,Monday\n\nprompt,answer\nLate,post\n", 1),
    ],
)
def test_only_titles_give_way_to_a_header(text, count, tmp_path):
    (tmp_path / "a.csv").write_text(text)
    assert len(read(tmp_path / "a.csv")) == count


def test_a_record_that_might_have_been_the_header_is_reported(tmp_path):
    (tmp_path / "a.csv").write_text("Notes\nMarch\ntext\nFog.\n")
    remarks = [record.remark for record in read_file(tmp_path / "a.csv", False, Reading({"text"}))]
    assert "taken as the header" in remarks[0] and remarks[2] is None and "look like a header" in remarks[1]


def test_a_column_without_a_header_does_not_lose_its_first_record(tmp_path):
    (tmp_path / "a.csv").write_text("The lamp was lit.\nFog came in.\n")
    with pytest.raises(UsageError, match=r"line 1: the header would be 'The lamp was lit\.'"):
        read(tmp_path / "a.csv", stage="pt")


def test_a_workbook_gives_its_cells_as_text_and_names_what_it_leaves(tmp_path):
    import openpyxl  # here, because `make test-cuda` collects this file on machines without it

    book = openpyxl.Workbook()
    rows = [
        ["Tickets"],
        [],
        ["Prompt", "answer", "note"],
        ["007", 7],
        [],
        [0.1 + 0.2, datetime.date(2024, 3, 1), True],
    ]
    for cells in [*rows, ["Sum?", "=1+1"], ["Ratio?", "#DIV/0!"]]:
        book.active.append(cells)
    book.create_sheet("Old", 0).append(["a"])
    book.active = 1
    book.save(tmp_path / "a.xlsx")
    first, second, *bad = read_file(tmp_path / "a.xlsx", False, Reading({"prompt", "answer"}))
    assert first.fields == {"prompt": "007", "answer": "7", "note": ""} and first.where.endswith("row 4")
    assert second.fields == {"prompt": "0.3", "answer": "2024-03-01", "note": "TRUE"}
    assert "'Tickets'" in first.remark and "not read are 'Old'" in first.remark
    assert "B7 holds a formula that was never" in bad[0].problem and "B8 holds #DIV/0!" in bad[1].problem


class Endless(io.RawIOBase):
    def __init__(self, start, filler):
        self.start, self.filler, self.position = start, filler, 0

    readable = seekable = lambda self: True

    def seek(self, offset, whence=0):
        self.position = offset if whence == 0 else self.position
        return self.position

    def readinto(self, buffer):
        assert self.position < 2**28, "the reader does not give up"
        buffer[:] = self.start[self.position :].ljust(len(buffer), self.filler)
        self.position += len(buffer)
        return len(buffer)


@pytest.mark.parametrize(
    ("reader", "start", "filler"),
    [
        (json_files.read_json, b'{"text": "', b"a"),
        (json_files.read_json, b'[{"text": "', b"a"),
        (json_files.read_json, b"[", b" "),
        (functools.partial(tables.read_table, known=()), b"text\n", b"a"),
        (text_files.read_lines, b"", b"a"),
        (functools.partial(text_files.read_document, streaming=False), b"", b"a"),
    ],
    ids=["lines", "array", "spaces", "table", "prompts", "document"],
)
def test_every_reader_gives_up_on_an_endless_line(reader, start, filler):
    with pytest.raises(UsageError, match="more than 16,777,216 characters"):
        list(reader(io.TextIOWrapper(io.BufferedReader(Endless(start, filler))), "a"))


@pytest.mark.parametrize("line", ["A line.\n", "A paragraph.\n\n", "海海海。\n\n"])
def test_a_document_is_read_in_bounded_pieces(line, tmp_path):
    (tmp_path / "a.txt").write_text(text := line * 500_000, encoding="utf-8")
    sizes = [len(record.fields["text"]) for record in read_file(tmp_path / "a.txt", False, Reading())]
    assert sum(sizes) == len(text) and max(sizes) <= 10**6
