import itertools
import json

import datasets
import pytest
import torch

from llmtune import UsageError
from mishaps import Crash
from reference import curve, saved_weights
from tiny import CHATS, PAIRS, chat, make_tokenizer, write_records

STREAM = {"streaming": True, "max_steps": 8, "num_train_epochs": None, "buffer_size": 3}


def test_in_order_it_trains_as_without_streaming(train):
    flags = {"train_sampling_strategy": "sequential", "max_steps": 5, "num_train_epochs": None}
    assert curve(train(**STREAM | flags).history) == curve(train(**flags).history)


def test_a_pass_has_every_example_once_shuffled_and_draws_on_all_sources(dump, tmp_path):
    parts = [
        write_records(tmp_path / f"{name}.jsonl", rows) for name, rows in (("a", CHATS[:6]), ("b", CHATS[6:]))
    ]
    both = ",".join(map(str, parts))
    streamed, cached = dump(both, **STREAM), dump(both)
    assert streamed != cached and sorted(streamed, key=str) == sorted(cached, key=str)
    assert cached[-1] in streamed[:5]


def test_it_reads_only_what_it_needs_of_endless_data(train):
    def endless():
        for number in itertools.count():
            assert number < 50
            yield chat(f"Say {number}.", str(number))

    rows = datasets.IterableDataset.from_generator(endless)
    assert train(dataset=rows, val_size=2, **STREAM).metrics["eval_loss"] > 0
    with pytest.raises(UsageError, match="needs --streaming"):
        train(dataset=rows)


def test_held_out_rows_are_never_trained_on(dump, chats):
    assert sorted(line["row"] for line in dump(chats, val_size=3, **STREAM)) == [3, 4, 5, 6, 7]


def test_a_text_file_comes_in_pieces_and_stays_one_document(dump, tmp_path, monkeypatch):
    monkeypatch.setattr("llmtune.data.readers.text_files._STREAMED_CHARACTERS", 40)
    text = "".join(f"Line {number} of the log.\n" for number in range(30))
    (tmp_path / "log.txt").write_text(text)
    flags = STREAM | {"stage": "pt", "cutoff_len": 512, "train_sampling_strategy": "sequential"}
    lines = dump(tmp_path / "log.txt", **flags)
    assert len(lines) > 3
    assert "".join(make_tokenizer().decode(line["input_ids"]) for line in lines) == f"<s>{text}<|im_end|>"


@pytest.mark.parametrize("stage", ["sft", "rm", "ppo"])
def test_it_resumes_in_its_second_pass(stage, train, ppo, tmp_path):
    run, flags = ppo if stage == "ppo" else train, STREAM | {"stage": stage, "save_steps": 5, "max_steps": 14}
    flags |= {"dataset": PAIRS[:5], "per_device_train_batch_size": 3} if stage != "sft" else {}
    with pytest.raises(ConnectionAbortedError):
        run([Crash(12)], output_dir=tmp_path / "run", **flags)
    resumed, unbroken = run(output_dir=tmp_path / "run", **flags), run(**flags)
    assert curve(resumed.history) == curve(unbroken.history)
    torch.testing.assert_close(
        saved_weights(resumed.output_dir), saved_weights(unbroken.output_dir), atol=0, rtol=0
    )


def test_a_bad_row_saves_the_run_which_goes_on_once_it_is_mended(train, tmp_path):
    rows, flags = CHATS * 3, STREAM | {"dataset": tmp_path / "rows.jsonl"}
    write_records(flags["dataset"], [*rows[:15], {"messages": 7}, *rows[16:]])
    with pytest.raises(UsageError, match="line 16"):
        train(output_dir=tmp_path / "run", **flags)
    assert (tmp_path / "run" / "checkpoint-3").is_dir()
    write_records(flags["dataset"], rows[:3] + rows[4:])
    with pytest.raises(UsageError, match="no longer has the records"):
        train(output_dir=tmp_path / "run", **flags)
    write_records(flags["dataset"], rows)
    assert curve(train(output_dir=tmp_path / "run", **flags).history) == curve(train(**flags).history)


def test_what_is_dropped_is_announced(train, tmp_path, caplog):
    (tmp_path / "rows.json").write_text(json.dumps([*CHATS, *[chat("word " * 99, "Yes.")] * 4]))
    train(dataset=tmp_path / "rows.json", cutoff_len=100, **STREAM)
    assert "So far, " in caplog.text and "4 of 12 records were dropped" in caplog.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"max_steps": None}, "Give --max_steps"),
        ({"val_size": 0.1}, "Give --val_size a number"),
        ({"streaming": False}, "--buffer_size has no effect"),
        ({"cutoff_len": 3}, "Nothing is left"),
        ({"val_size": 500}, "--val_size 500 holds out all of"),
    ],
)
def test_a_mistake_is_named(flags, message, train):
    with pytest.raises(UsageError, match=message):
        train(**STREAM | flags)


def test_an_empty_set_among_others_is_named(train, chats, tmp_path):
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(UsageError, match=r"empty\.jsonl has no records"):
        train(**STREAM | {"dataset": [chats, tmp_path / "empty.jsonl"]})
