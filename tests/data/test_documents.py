import pytest

from llmtune import UsageError
from tiny import make_tokenizer

TOKENIZER = make_tokenizer()
TEXTS = ["The sea is salty.", "Owls sleep by day, and hunt by night.", "Snow melts."]
ROWS = [{"text": text, "id": index} for index, text in enumerate(TEXTS)]


@pytest.mark.parametrize("add_eos_token", [True, False])
@pytest.mark.parametrize("length", [*range(2, 9), 500])
def test_blocks_hold_all_of_the_text(length, add_eos_token, dump):
    ending = [TOKENIZER.eos_token_id] * add_eos_token
    expected = [token for text in TEXTS for token in TOKENIZER.encode(text) + ending]
    lines = dump(ROWS, stage="pt", cutoff_len=length, add_eos_token=add_eos_token)
    blocks = [line["input_ids"] for line in lines]
    if length == 2 and len(expected) % 2:  # the odd token can only be predicted by repeating one
        blocks[-1] = blocks[-1][1:]
    assert [token for block in blocks for token in block] == expected
    assert {len(block) for block in blocks[:-2]} <= {length}
    assert all(2 <= len(line["input_ids"]) <= length for line in lines)
    assert all(line["labels"] == [-100, *line["input_ids"][1:]] for line in lines)


def test_a_long_text_file_is_one_document_although_it_is_read_in_pieces(dump, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.data.readers.text_files.PIECE_CHARACTERS", 10)
    text = "\n".join(TEXTS) + "\n\n  indented\nend"
    (tmp_path / "book.txt").write_text(text)
    (line,) = dump(tmp_path / "book.txt", stage="pt")
    assert line["input_ids"] == [*TOKENIZER.encode(text), TOKENIZER.eos_token_id]


def test_the_text_column_can_be_named(dump, train):
    rows = [{"body": text, "id": 1} for text in TEXTS]
    assert dump(rows, stage="pt", text_column="body") == dump(ROWS, stage="pt")
    with pytest.raises(UsageError, match=r"are: body, id\.\nName it with --text_column"):
        train(stage="pt", dataset=rows)


def test_a_text_file_in_pieces_is_still_one_record(dump, tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"Fog on {name}.\nRain later.\n\nWind, and more of it." * 9)
    flags = {"dataset": tmp_path / "*.txt", "stage": "pt", "cutoff_len": 16}
    all_lines, first = dump(**flags), dump(max_samples=1, **flags)
    monkeypatch.setattr("llmtune.data.readers.text_files.PIECE_CHARACTERS", 5)
    monkeypatch.setattr("llmtune.data.readers.text_files._LONGEST_PIECE", 25)
    assert dump(overwrite_cache=True, preprocessing_num_workers=2, **flags) == all_lines
    assert dump(overwrite_cache=True, max_samples=1, **flags) == first != all_lines
