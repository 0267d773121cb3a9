import os

import pytest

from llmtune.data.encoders.chats import ChatEncoder
from tiny import CHATS, TEMPLATE, make_tokenizer, write_records


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one for each row that is tokenized."""
    calls, encode = [], ChatEncoder.encode
    monkeypatch.setattr(ChatEncoder, "encode", lambda *args: calls.append(1) or encode(*args))
    return calls


def test_a_second_run_reads_the_cache_and_repeats_its_warnings(dump, chats, encodings, caplog):
    first = dump(chats, cutoff_len=30)
    caplog.clear()
    assert dump(chats, cutoff_len=30) == first
    assert len(encodings) == len(CHATS) and "records were" in caplog.text
    assert dump(chats, cutoff_len=30, overwrite_cache=True) == first
    assert len(encodings) == 2 * len(CHATS)


@pytest.mark.parametrize(
    "change", [{"cutoff_len": 30}, {"train_on_prompt": True}, {"template": "plain"}, {"max_samples": 2}]
)
def test_a_setting_is_part_of_the_key(change, dump, chats):
    assert dump(chats) != dump(chats, **change)


def test_a_files_content_is_part_of_the_key_even_at_equal_size_and_time(dump, tmp_path):
    path = write_records(tmp_path / "chats.jsonl", CHATS)
    before, stat = dump(path), path.stat()
    path.write_text(path.read_text().replace("Blue", "Pink"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert dump(path) != before


def test_a_templates_content_is_part_of_the_key(dump, chats, tmp_path):
    template = tmp_path / "own.jinja"
    template.write_text(TEMPLATE)
    before = dump(chats, template=template)
    template.write_text(TEMPLATE.replace("message.content", "message.content | replace('Blue', 'Pink')"))
    assert dump(chats, template=template) != before


def test_the_vocabulary_is_part_of_the_key(dump, chats, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    before = dump(chats, tokenizer_name_or_path=tmp_path / "tokenizer")
    tokenizer.add_tokens(["Name a colour"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert dump(chats, tokenizer_name_or_path=tmp_path / "tokenizer") != before
