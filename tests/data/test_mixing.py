from collections import Counter

import pytest
import torch

import llmtune
from llmtune import UsageError
from llmtune.data.stream import Stream
from mishaps import Crash
from reference import curve, load_plain, mean_loss, saved_weights
from tiny import PAIRS, chat, write_records

STREAM = {"streaming": True, "max_steps": 10, "num_train_epochs": None}
SHORT, LONG = 2, 20  # trained tokens in an example


@pytest.fixture
def sets(tmp_path):
    rows = {
        "short": [chat(f"Say {number}.", "a") for number in range(40)],
        "long": [chat(f"Tell {number}.", "b" * (LONG - 1)) for number in range(5)],
    }
    return [write_records(tmp_path / f"{name}.jsonl", records) for name, records in rows.items()]


def trained_tokens(line):
    return sum(label != -100 for label in line["labels"])


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({}, (40, 5)),
        ({"interleave_probs": "4,1"}, (40, 10)),
        ({"interleave_probs": "4,1", "interleave_by": "tokens"}, (200, 5)),
        ({"interleave_by": "tokens", "mix_strategy": "interleave_under"}, (40, 4)),
    ],
)
def test_the_shares_are_those_of_the_dump(flags, counts, sets, dump, settings):
    assert Counter(map(trained_tokens, dump(",".join(map(str, sets)), **flags))) == {
        SHORT: counts[0],
        LONG: counts[1],
    }
    mixture = llmtune.check(**settings(dataset=sets, num_train_epochs=3, **flags)).findings["mixture"]
    assert mixture[1] == {
        "name": str(sets[1]),
        "example_share": pytest.approx(counts[1] / sum(counts)),
        "token_share": pytest.approx(counts[1] * LONG / (counts[0] * SHORT + counts[1] * LONG)),
        "repeats": pytest.approx(3 * counts[1] / 5),
    }


@pytest.mark.parametrize(
    ("unit", "buffer_size", "long"), [("examples", 40, 8), ("examples", 1, 8), ("tokens", 41, 1)]
)
def test_a_stream_gives_each_set_its_weight(unit, buffer_size, long, sets, train, monkeypatch, capsys):
    taken, take = [], Stream.take
    monkeypatch.setattr(Stream, "take", lambda *args: taken.extend(batch := take(*args)) or batch)
    flags = {"interleave_probs": "4,1", "interleave_by": unit, "buffer_size": buffer_size}
    train(dataset=sets, train_sampling_strategy="sequential", **STREAM | flags)
    assert [example.index for example in taken if example.targets == LONG] == [n % 5 for n in range(long)]
    assert [example.index for example in taken if example.targets == SHORT] == list(range(40 - long))
    if buffer_size == 40:
        assert (
            "long.jsonl: 20.0% of examples, 71.4% of trained tokens; 1.60 passes" in capsys.readouterr().out
        )


@pytest.mark.parametrize("stage", ["sft", "pt"])
def test_a_weighted_stream_resumes_on_the_weights_of_an_unbroken_run(stage, sets, train, tmp_path):
    flags = STREAM | {"stage": stage, "dataset": sets, "interleave_probs": "1,3", "interleave_by": "tokens"}
    flags |= {"buffer_size": 3, "save_steps": 7, "val_size": 2}
    if stage == "pt":
        flags["cutoff_len"] = 8
        for path, count in zip(sets, (9, 3), strict=True):
            write_records(path, [{"text": f"Entry {number} of {path.stem}."} for number in range(count)])
    with pytest.raises(ConnectionAbortedError):
        train([Crash(9)], output_dir=tmp_path / "run", **flags)
    resumed, unbroken = train(output_dir=tmp_path / "run", **flags), train(**flags)
    assert curve(resumed.history) == curve(unbroken.history)
    assert {"eval_short_loss", "eval_long_loss"} <= resumed.metrics.keys()
    torch.testing.assert_close(
        saved_weights(resumed.output_dir), saved_weights(unbroken.output_dir), atol=0, rtol=0
    )


def test_each_set_gets_the_stock_loss_of_its_held_out_examples(sets, train, dump):
    both = ",".join(map(str, sets))
    trained = dump(both, val_size=20)
    held_out = [line for line in dump(both) if line not in trained]
    result = train(dataset=sets, val_size=20, per_device_eval_batch_size=3)
    model = load_plain(result.output_dir)
    for metric, lengths in {"loss": (SHORT, LONG), "short_loss": (SHORT,), "long_loss": (LONG,)}.items():
        sequences = [
            (line["input_ids"], line["labels"]) for line in held_out if trained_tokens(line) in lengths
        ]
        assert curve(result.history, f"eval_{metric}") == [
            pytest.approx(mean_loss(model, sequences).item(), abs=1e-5)
        ]


@pytest.mark.parametrize(("stage", "metric"), [("kto", "loss"), ("ppo", "reward")])
def test_other_stages_evaluate_each_set_too(stage, metric, train, ppo, tmp_path):
    for name, pairs in {"a": PAIRS[:4], "b": PAIRS[4:]}.items():
        (tmp_path / name).mkdir()
        write_records(tmp_path / name / "pairs.jsonl", pairs)
    flags = {"stage": stage, "dataset": f"{tmp_path}/a/*.jsonl,{tmp_path}/b", "val_size": 6, "max_steps": 1}
    metrics = (ppo if stage == "ppo" else train)(**flags).metrics
    low, high = sorted(metrics[f"eval_{name}_{metric}"] for name in "ab")
    assert low < metrics[f"eval_{metric}"] < high


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"interleave_by": "tokens", "mix_strategy": "concat"}, "--interleave_by tokens has no effect"),
        (STREAM | {"mix_strategy": "interleave_under"}, "Use --mix_strategy interleave_over"),
        (STREAM | {"interleave_probs": "1,1", "val_size": 10}, r"holds out all of \S+long"),
        (STREAM | {"interleave_probs": "1,1", "cutoff_len": 3}, "Nothing is left of"),
    ],
)
def test_a_mistake_is_named(flags, message, sets, train):
    with pytest.raises(UsageError, match=message):
        train(dataset=sets, **flags)
