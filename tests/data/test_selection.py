"""Which records are trained, and how many of them make a step."""

import datasets
import pytest

import llmtune
from llmtune import UsageError
from tiny import CHATS, PAIRS, write_records

LONG = "yes " * 999


def ids_of(lines):
    return [line["input_ids"] for line in lines]


@pytest.mark.parametrize(
    ("short", "long", "flags"),
    [
        (CHATS[:2], {"prompt": "Hi", "completion": LONG}, {}),
        (CHATS[:2], {"prompt": LONG, "completion": "No."}, {"max_source_length": 150}),
        (
            CHATS[:1],
            {"prompt": "Hi", "completion": LONG},
            {"streaming": True, "max_steps": 1, "num_train_epochs": None},
        ),
        (PAIRS[:2], {"prompt": "Hi", "chosen": LONG, "rejected": "No."}, {"stage": "dpo"}),
    ],
)
def test_long_records_can_be_dropped_rather_than_cut(short, long, flags, dump, caplog):
    flags = flags | {"cutoff_len": 200}
    dropped = dump([*short, long], **flags, drop_long_records=True)
    assert f"1 of {len(short) + 1} records were dropped: they are too long" in caplog.text
    assert dump([*short, long], **flags) != dropped == dump(short, **flags)


def test_a_source_can_be_sampled_or_sliced(dump, tmp_path, monkeypatch):
    file, ids = str(write_records(tmp_path / "four.jsonl", CHATS[:4])), ids_of(dump(CHATS[:4]))
    drawn = ids_of(dump(f"{file}#3"))
    assert len(drawn) == 3 and all(drawn.count(row) == 1 and row in ids for row in drawn)
    assert sorted(ids_of(dump(f"{file}#8"))) == sorted(ids * 2)
    load = datasets.load_dataset
    monkeypatch.setattr(datasets, "load_dataset", lambda _, **keys: load("json", data_files=file, **keys))
    assert ids_of(dump("org/name@train[50%:]")) == ids[2:]


def test_tokens_can_choose_the_batch_size(settings, dump):
    length = len(dump(CHATS[:1])[0]["input_ids"])
    flags = settings(dataset=CHATS[:1] * 12, per_device_train_batch_tokens=3 * length)
    assert llmtune.check(**flags | {"per_device_train_batch_size": None}).findings["steps"] == 4
    with pytest.raises(UsageError, match="exclude each other"):
        llmtune.check(**flags)
