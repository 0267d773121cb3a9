"""What a run says when it ends, its card, and the table of runs."""

import json
import re
import shlex
import shutil

import pytest
from huggingface_hub import ModelCard

import llmtune
from llmtune.apps.cli.main import main
from llmtune.runs.store import lock
from reference import load_plain, plain_answer, saved_weights
from tiny import CHATS, PAIRS, write_records


class CancelAt(llmtune.Callback):
    def __init__(self, step):
        self.step = step

    def on_log(self, logs):
        if logs["step"] == self.step:
            raise llmtune.Cancel


def suggested(capsys):
    printed = capsys.readouterr().out.rpartition("Saved in")[2]
    return printed, [shlex.split(line)[1:] for line in printed.splitlines() if line.startswith("  llmtune ")]


@pytest.mark.parametrize(
    ("stage", "commands"),
    [("sft", ["chat", "eval", "export"]), ("rm", ["eval", "export"]), ("pt", ["eval", "export"])],
)
def test_the_last_lines_name_the_report_and_commands_that_run(stage, commands, train, tmp_path, capsys):
    rows = {"sft": CHATS, "rm": PAIRS, "pt": [{"text": "Some words."}]}[stage]
    data = write_records(tmp_path / "my data.jsonl", rows)
    run = train(stage=stage, dataset=data, eval_dataset=data, output_dir=tmp_path / "my run").output_dir
    printed, [*next_steps, _] = suggested(capsys)
    assert f"The report is {shlex.quote(str(run / 'report.html'))}" in printed
    assert [words[0] for words in next_steps] == commands
    for words in next_steps:
        further = {"chat": ["--prompt=Hi"], "eval": ["--max_samples=2"]}.get(words[0], [])
        further += ["--max_new_tokens=2"] if stage == "sft" and words[0] != "export" else []
        assert main([*words, *further]) == 0, capsys.readouterr().err


def test_a_cancelled_run_names_a_command_that_resumes_it(train, capsys):
    flags = {"max_steps": 4, "logging_steps": 1}
    finished, cancelled = train(**flags), train([CancelAt(2)], **flags)
    printed, [words] = suggested(capsys)
    assert "report.html" in printed and main(words) == 0
    resumed, wanted = saved_weights(cancelled.output_dir), saved_weights(finished.output_dir)
    assert all(resumed[name].equal(wanted[name]) for name in wanted)


@pytest.mark.report
def test_the_report_leads_with_the_result(train):
    result = train(val_size=2, eval_on_start=True)
    text = re.sub(
        r"(?s)<style>.*?</style>|<svg.*?</svg>|<[^>]+>", " ", (result.output_dir / "report.html").read_text()
    )
    first = result.history[0]["eval_loss"]
    assert re.search(
        rf"Results\s+eval_loss\s+{result.metrics['eval_loss']:.4g}\s+{first:.4g} at step 0", text
    )
    assert text.index("Results") < text.index("Curves") < text.index("train_runtime")


def test_the_card_has_a_title_the_licence_the_evaluation_and_code_that_generates(
    train, export, chat_model, chats, tmp_path, capsys
):
    base = shutil.copytree(chat_model, tmp_path / "Owl-1B")
    (base / "README.md").write_text(
        "---\nlicense: other\nlicense_name: owl-terms\nlicense_link: LICENSE\n---\n"
    )
    first = train(model_name_or_path=base, finetuning_type="full")
    run = train(model_name_or_path=base, output_dir=tmp_path / "desk_<b>", val_size=2)
    loss = llmtune.evaluate(run, task="loss", dataset=chats, compare="base", use_cpu=True, bf16=False)
    folders = [
        run.output_dir,
        export(run, export_dir=tmp_path / "desk"),
        train(model_name_or_path=first).output_dir,
    ]
    trained, exported, later = (ModelCard.load(folder / "README.md") for folder in folders)
    assert (
        "# desk\\_\\<b\\>: Owl-1B tuned with sft on chats.jsonl" in trained.text
        and "# desk: Owl-1B tuned with sft" in exported.text
    )
    assert all(
        (card.data.license, card.data.license_name) == ("other", "owl-terms")
        for card in (trained, exported, later)
    )
    assert f"eval_loss: {run.metrics['eval_loss']:.5g}" in trained.text and "total_flos" not in trained.text
    assert re.search(
        rf"loss: {loss.metrics['loss']:.4g} \(95% .*; base {loss.compared[0].metrics['loss']:.4g}",
        exported.text,
    )

    wanted = plain_answer(
        load_plain(run.output_dir), run.tokenizer, [{"role": "user", "content": "Hello"}], 64
    )
    for card, folder in zip((trained, exported), folders, strict=False):
        capsys.readouterr()
        exec(card.text.split("```python")[1].split("```")[0].replace("path/to/this/folder", str(folder)), {})
        assert capsys.readouterr().out == wanted + "\n"


def test_training_again_drops_the_evaluations_of_the_old_weights(train, chats):
    run = train()
    llmtune.evaluate(run, task="loss", dataset=chats, use_cpu=True)
    assert llmtune.list_runs(run)[0].evaluations
    train(output_dir=run.output_dir, overwrite_output_dir=True, learning_rate=1e-4)
    assert not llmtune.list_runs(run)[0].evaluations


def test_runs_are_tabulated_by_what_differs(train, chats, tmp_path, capsys, monkeypatch):
    flags = {"max_steps": 2, "logging_steps": 1, "save_steps": 1}
    slow = train(output_dir=tmp_path / "all/slow", learning_rate=1e-4, **flags)
    fast = train(output_dir=tmp_path / "all/deep/fast", lora_rank=4, **flags)
    train([CancelAt(1)], output_dir=tmp_path / "all/half", **flags)
    train(stage="rm", dataset=PAIRS, output_dir=tmp_path / "all/judge")
    loss = llmtune.evaluate(fast, task="loss", dataset=chats, use_cpu=True).metrics["loss"]
    monkeypatch.chdir(tmp_path)
    capsys.readouterr()
    assert main(["runs", "all"]) == 0
    rm, sft = (
        [re.split(" {2,}", line) for line in table.splitlines()]
        for table in capsys.readouterr().out.split("\n\n")
    )
    rows = {row[0]: dict(zip(sft[0], row, strict=True)) for row in sft[1:]}
    assert [row[0] for row in rm] == ["rm", "all/judge"] and list(rows) == [
        "all/deep/fast",
        "all/half",
        "all/slow",
    ]
    assert set(sft[0]) == {
        "sft",
        "status",
        "lora_rank",
        "lora_alpha",
        "learning_rate",
        "loss-chats:loss",
        "train_loss",
        "loss",
    }
    assert (rows["all/slow"]["learning_rate"], rows["all/slow"]["train_loss"]) == (
        "0.0001",
        f"{slow.metrics['train_loss']:.4g}",
    )
    assert (rows["all/half"]["status"], rows["all/deep/fast"]["loss-chats:loss"]) == (
        "cancelled at 1/2",
        f"{loss:.4g}",
    )
    assert main(["runs", "all/slow", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["metrics"] == {"train_loss": slow.metrics["train_loss"]}
    assert main(["runs", "nowhere"]) == 2

    def names(sort):
        return [run.path.name for run in llmtune.list_runs("all", sort=sort) if run.stage == "sft"]

    assert slow.metrics["train_loss"] < fast.metrics["train_loss"]
    assert names("train_loss") == ["slow", "fast", "half"]  # the cancelled run has none
    assert [name for name in names("total_flos") if name != "half"] == ["fast", "slow"]  # of a lower rank
    llmtune.evaluate(slow, task="loss", dataset=chats, use_cpu=True)
    accuracy = {run.path.name: run.evaluations.get("loss-chats") for run in llmtune.list_runs("all")}
    first, second, _ = names("loss-chats:token_accuracy")
    assert accuracy[first]["token_accuracy"] > accuracy[second]["token_accuracy"]
    capsys.readouterr()
    assert main(["runs", "all/slow", "all/deep", "--sort", "loss-chats:perplexity"]) == 0
    header, best, _ = capsys.readouterr().out.splitlines()
    assert "loss-chats:perplexity" in header and best.startswith("all/deep/fast")
    assert main(["runs", "all", "--sort", "train_los"]) == 2
    assert "Did you mean train_loss?" in capsys.readouterr().err


def test_a_killed_run_is_told_from_a_live_one_and_a_damaged_one_is_named(train, tmp_path, caplog):
    run = train([CancelAt(1)], max_steps=2, logging_steps=1).output_dir
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))
    (shutil.copytree(run, tmp_path / "damaged") / "llmtune.yaml").write_text("format_version: [")
    assert [summary.status for summary in llmtune.list_runs(tmp_path)] == [
        "killed"
    ] and "damaged is left out" in caplog.text
    with lock.holding(run):
        assert llmtune.list_runs(run)[0].status == "training"
