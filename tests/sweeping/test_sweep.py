import json
import math
import os
import random
import shlex
import signal
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy
import psutil
import pytest
import torch
import yaml
from scipy import stats

import llmtune
import sweeps
from llmtune import Trial, UsageError
from llmtune.apps.cli.argv import read_arguments
from llmtune.apps.cli.main import main
from llmtune.commands.sweep import planning, process, results
from llmtune.commands.sweep.results import SweepRecord, TrialRecord, read_sweep, verdict
from llmtune.commands.sweep.space import Space
from llmtune.commands.sweep.trials import Scheduler, Setup, SweepRequest
from llmtune.stages.options import BuiltInConfig
from processes import as_flags, finish, start
from reference import curve, load_plain, mean_loss, saved_weights
from tiny import CHATS, PAIRS, chat, read_records, write_records

HELD_OUT = [chat(f"Count to {number}.", " ".join(map(str, range(number)))) for number in range(1, 6)] + CHATS[
    :7
]


@pytest.fixture(autouse=True)
def _private_queue(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.fixture
def calls(monkeypatch):
    """Makes each call in this process, since a new one takes seconds to start. Lists the calls."""
    made = []

    @contextmanager
    def child(command, **_):
        made.append(command)
        process.answer(int(command[-1]))
        yield SimpleNamespace(poll=int, wait=int)

    monkeypatch.setattr(process, "processes", SimpleNamespace(child=child))
    return made


@pytest.fixture
def flags(settings, tmp_path):
    held_out = write_records(tmp_path / "held_out.jsonl", HELD_OUT)
    return settings(eval_dataset=held_out, output_dir=tmp_path / "sweep", cache_dir=tmp_path / "cache")


def as_words(vary):
    return [word for text in vary for word in ("--vary", text)]


def test_a_grid_ranks_ordinary_runs_and_is_continued(flags, calls, train, tmp_path, capsys):
    folder, file = flags.pop("output_dir"), tmp_path / "run.yaml"
    recipe = flags | {"lora_r": 4, "overwrite_cache": True, "eval_strategy": "epoch", "output_dir": "unused"}
    file.write_text(yaml.safe_dump(json.loads(json.dumps(recipe, default=str))))
    command = ["sweep", str(file), "--output_dir", str(folder), "--vary", "lora_rank=2"]
    assert main([*command, "--vary", "learning_rate=1e-4,1e38,2e-2"]) == 0
    printed, sweep = capsys.readouterr().out, read_sweep(folder)
    assert [(trial.path.name, trial.status) for trial in sweep.trials] == [
        ("trial-3", "finished"),
        ("trial-1", "finished"),
        ("trial-2", "failed"),
    ]
    assert sweep.trials[2].error in printed
    rows = printed[printed.rindex("\ntrial  ") :].split("\n")[2:5]
    assert [row.split()[0] for row in rows] == ["trial-3", "trial-1", "trial-2"]
    assert (
        f"The winner is {folder / 'trial-3'}" in printed and "--lora_rank 2 --learning_rate 2e-2" in printed
    )
    prepared = [path.stat().st_mtime for path in (tmp_path / "cache").rglob("*.arrow")]
    assert len(prepared) == 2 and max(prepared) < (folder / "trial-1/llmtune.yaml").stat().st_mtime

    alone = train(**flags | {"lora_rank": 2, "learning_rate": 2e-2})
    torch.testing.assert_close(saved_weights(sweep.winner.path), saved_weights(alone.output_dir))
    assert sweep.winner.score == pytest.approx(alone.metrics["eval_loss"], abs=1e-5)
    models = (llmtune.load(run, use_cpu=True, bf16=False) for run in (sweep.winner, alone))
    assert len({str(model.chat("Hi", max_new_tokens=3, do_sample=False)) for model in models}) == 1

    calls.clear()
    assert main([*command, "--vary", "learning_rate=0.0001,0.02,1e-3"]) == 0
    assert len(calls) == 2  # the plan, and the one trial that is new
    assert [trial.path.name[-1] for trial in read_sweep(folder).trials] == ["3", "4", "1", "2"]
    assert main([*command, "--vary", "learning_rate=1e-4", "--weight_decay", "0.1"]) == 2
    assert "--weight_decay was 0.0, and is now 0.1" in capsys.readouterr().err
    assert main([*command, "--vary", "learning_rate=1e-4", "--load_best_model_at_end"]) == 2
    assert "--load_best_model_at_end was false" in capsys.readouterr().err
    assert main([*command, "--vary", "weight_decay=0,1"]) == 2
    assert "varies lora_rank, learning_rate" in capsys.readouterr().err


def test_a_poor_trial_is_pruned_and_can_be_continued(flags, calls):
    flags |= {"dataset": CHATS * 2, "per_device_train_batch_size": 3, "eval_dataset": CHATS[:2]}
    vary = {"learning_rate": numpy.array([0.002, 0.003, 0.004, 0, 0.005])}
    sweep = llmtune.sweep(vary=vary, **flags)
    outcomes = {trial.values["learning_rate"]: (trial.status, trial.step) for trial in sweep.trials}
    assert outcomes.pop(0) == ("pruned", 2) and set(outcomes.values()) == {("finished", 6)}
    assert "A test of it needs 10 held-out examples" in verdict(sweep)
    assert results.as_table(sweep).count("not tested") == 3

    calls.clear()
    assert llmtune.sweep(vary=vary, **flags) == sweep and len(calls) == 1
    last = llmtune.sweep(vary=vary, prune=False, **flags).trials[-1]
    assert (last.values, last.status, last.step) == ({"learning_rate": 0}, "finished", 6)


def test_a_reward_is_maximised_over_a_range(flags, calls):
    def length(completions):
        return [len(str(completion)) for completion in completions]

    flags |= {"stage": "grpo", "reward_function": length, "num_generations": 2, "max_new_tokens": 4}
    sweep = llmtune.sweep(vary={"learning_rate": "1e-3..1e-1"}, num_trials=2, prune=False, **flags)
    first, second = sweep.trials
    assert sweep.metric == "eval_reward" and first.score > second.score and second.behind.interval
    assert all(1e-3 <= trial.values["learning_rate"] <= 1e-1 for trial in sweep.trials)


def test_a_sweep_in_which_every_trial_fails_says_why_and_can_be_mended(flags, calls):
    with pytest.raises(UsageError, match=r"No trial has finished.*\ntrial-1: .*not finite"):
        llmtune.sweep(vary="learning_rate=1e30", finetuning_type="full", **flags)
    assert llmtune.sweep(vary="lora_rank=2", **flags).winner.values == {"lora_rank": "2"}


def test_a_killed_trial_ends_alone_and_ctrl_c_ends_all(tmp_path):
    def train(callbacks, output_dir, seed):
        """Stands in for training, so that the real processes need not import torch."""
        if seed == "1":
            signal.raise_signal(signal.SIGKILL)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit("It has saved."))
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)

    request = SweepRequest(tmp_path, Space.parse("seed=1,2,3"), 3, prunes=False, earlier=None)
    record = SweepRecord(metric="eval_loss", greater_is_better=False, baseline={}, identity={})
    with pytest.raises(KeyboardInterrupt):
        Scheduler(request, Setup({}, record, gpus=0, runs_alone=False), train, {}).run()
    killed, stopped = read_sweep(tmp_path).trials
    assert "perhaps for lack of memory" in killed.error and stopped.error is None
    assert (tmp_path / "trial-2.log").read_text() == "It has saved.\n"


def test_the_settings_that_define_a_metric_exist():
    groups = [*planning._DEFINED_BY.values(), planning._SAMPLING, planning._GRADING, planning._PROMPTING]
    assert set().union(*groups) <= {*BuiltInConfig.option_names()}


def test_a_trials_values_can_be_pasted_into_a_command():
    values = {"system_prompt": "Say 'hi' $HOME, " * 9, "lora_alpha": None, "learning_rate": 0.5}
    words = shlex.split(results.as_flags(Trial(Path(), values, "finished")))
    assert read_arguments(words) == values | {"learning_rate": "0.5"}


@pytest.mark.parametrize(
    ("vary", "changes", "error"),
    [
        ([], {}, "needs settings to vary"),
        (["learning_rate"], {}, "--vary takes NAME=VALUES"),
        (["lora_rank=2,,4"], {}, "lacks a value"),
        (["learning_rate=1e-4,0.0001"], {}, "has the value 0.0001 twice"),
        (["lora_r=2", "lora_rank=4"], {}, "has lora_rank twice"),
        (["learning_rate=1e-3..1e-5"], {}, "from a lower number"),
        (["output_dir=a,b"], {}, "cannot take output_dir"),
        (["judge_url=http://me:secret@judge/v1"], {}, "holds a secret"),
        (["lerning_rate=1,2"], {}, "Did you mean --learning_rate?"),
        (["lora_rank=2,many"], {}, "--lora_rank cannot be 'many'"),
        (["lora_rank=2.0..8.0"], {}, "--lora_rank cannot be"),
        (["finetuning_type=lora,full", "lora_rank=2,4"], {}, "--lora_rank has no effect"),
        (["packing=true,yes"], {}, "two values that give the same run"),
        (["lora_rank=2,4"], {"eval_dataset": None}, "ranks its trials on held-out data"),
        (["lora_rank=2,4"], {"push_to_hub": True}, "would upload every trial"),
        (["lora_rank=2,4"], {"deepspeed": "zero2"}, "needs --num_processes"),
        (["metric_for_best_model=loss,perplexity"], {}, "all trials must have in common"),
        (["seed=1,2"], {"eval_dataset": None, "val_size": 3}, "Add --data_seed"),
        (["max_samples=6,8"], {"eval_dataset": None, "val_size": 0.5}, "in place of --val_size"),
        (["cutoff_len=256,32"], {}, "changes the held-out examples"),
        (["system_prompt=Be brief.,Be kind."], {}, "changes the held-out examples"),
        (["label_smoothing_factor=0..0.1"], {}, "Rank them by one of token_accuracy, perplexity,"),
        (
            ["beta=0.1,0.5"],
            {"stage": "dpo", "dataset": "@pairs", "eval_dataset": "@pairs"},
            "one of accuracy,",
        ),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_mistakes_are_refused_before_any_trial(vary, changes, error, flags, calls, tmp_path, capsys):
    pairs = write_records(tmp_path / "pairs.jsonl", PAIRS)
    flags |= {name: pairs if value == "@pairs" else value for name, value in changes.items()}
    assert main(["sweep", *as_flags(flags), *as_words(vary)]) == 2
    assert error in capsys.readouterr().err and not flags["output_dir"].exists()


@pytest.mark.parametrize(
    ("vary", "changes"),
    [
        ("seed=1,2", {"eval_dataset": None, "val_size": 3, "data_seed": 1}),
        ("cutoff_len=400,500", {}),
        ("label_smoothing_factor=0,0.1", {"metric_for_best_model": "perplexity"}),
        ("system_prompt=Be brief.,Be kind.", {"metric": "text", "max_new_tokens": 2}),
        ('lora_target=["q_proj,v_proj", "all"]', {}),
    ],
)
def test_what_leaves_the_metric_comparable_may_vary(vary, changes, flags, calls):
    sweep = llmtune.sweep(vary=vary, num_trials=1, max_steps=1, prune=False, **flags | changes)
    assert sweep.metric in json.loads((sweep.winner.path / "eval_jackknife.json").read_text())


def test_a_run_is_not_taken_for_a_sweep(flags, sft_run):
    with pytest.raises(UsageError, match="is no sweep"):
        llmtune.sweep(vary="lora_rank=2,4", **flags | {"output_dir": sft_run})


def test_optuna_closes_in_on_the_best_value_and_repeats_none():
    def search(text, count, score):
        space, trials = Space.parse(text), []
        while len(trials) < count and (values := space.suggest(trials, count, greater_is_better=True)):
            trials.append(Trial(Path(), values, "finished", score=score(*values.values())))
        return [value for trial in trials for value in trial.values.values()]

    rates = search("learning_rate=1e-7..1e-1", 25, lambda rate: -abs(math.log10(rate) + 5))
    # At random, a sixth of them would be this near.
    assert sum(abs(math.log10(rate) + 5) < 0.5 for rate in rates[10:]) >= 7 and len(set(rates)) == 25
    assert sorted(search("lora_rank=1..4", 12, float)) == [1, 2, 3, 4]
    assert all(0 < dropout < 1 for dropout in search("lora_dropout=0..1", 3, float))


def test_the_jackknife_is_the_stock_loss_without_each_example(train, dump):
    result = train(eval_dataset=CHATS[:3], eval_jackknife=True, num_train_epochs=2)
    model = load_plain(result.output_dir)
    sequences = [(line["input_ids"], line["labels"]) for line in dump(CHATS[:3])]
    expected = [mean_loss(model, sequences[:index] + sequences[index + 1 :]).item() for index in range(3)]
    saved = json.loads((result.output_dir / "eval_jackknife.json").read_text())
    assert saved["eval_loss"] == pytest.approx(expected, abs=1e-5)
    assert result.metrics["eval_loss"] == pytest.approx(mean_loss(model, sequences).item(), abs=1e-5)


@pytest.mark.parametrize("stage", sweeps.sweep(["sft", "rm", "dpo", "distill"], quick=["distill"]))
def test_a_replicate_is_the_evaluation_without_that_example(stage, train, sft_run):
    records = PAIRS if stage in ("rm", "dpo") else CHATS
    flags = {"sft": {"label_smoothing_factor": 0.1}, "distill": {"teacher_model": sft_run}}.get(stage, {})
    flags |= {"stage": stage, "dataset": records, "max_steps": 2}
    run = train(eval_dataset=records[:4], eval_jackknife=True, **flags).output_dir
    expected = train(eval_dataset=records[:1] + records[2:4], **flags).metrics
    saved = json.loads((run / "eval_jackknife.json").read_text())
    assert "eval_loss" in saved
    for name, replicates in saved.items():
        assert replicates[1] == pytest.approx(expected[name], rel=1e-4, abs=1e-5)


def sweep_of(losses, folder):
    """Writes finished trials that have these losses on the held-out examples."""
    for number, values in enumerate(map(numpy.array, losses), 1):
        (run := folder / f"trial-{number}").mkdir(parents=True, exist_ok=True)
        (run / "llmtune.yaml").write_text("format_version: 3")
        (run / "train_results.json").write_text(json.dumps({"eval_loss": values.mean()}))
        without_each = (values.sum() - values) / (len(values) - 1)
        (run / "eval_jackknife.json").write_text(json.dumps({"eval_loss": without_each.tolist()}))
    trials = [TrialRecord(values={"seed": number}) for number in range(len(losses))]
    SweepRecord(metric="eval_loss", greater_is_better=False, baseline={}, identity={}, trials=trials).write(
        folder
    )
    return read_sweep(folder)


def test_the_lead_of_a_mean_is_judged_as_by_a_paired_t_test(tmp_path):
    noise = random.Random(0)
    difficulty = [noise.uniform(1, 9) for _ in range(20)]  # which would hide any lead from an unpaired test
    losses = [[value + noise.gauss(shift, 0.1) for value in difficulty] for shift in (0.3, 0, 0.03)]
    sweep = sweep_of(losses, tmp_path)
    winner, close, far = sweep.trials
    for trial in (close, far):
        test = stats.ttest_rel(losses[trial.values["seed"]], losses[winner.values["seed"]])
        assert trial.behind.interval == pytest.approx(test.confidence_interval(0.975))  # for two rivals
    assert (close.is_within_noise, far.is_within_noise) == (True, False)
    assert f"Its lead over {close.path.name} is within the noise" in verdict(sweep)
    assert "is beyond the noise" in verdict(sweep_of(losses[:2], tmp_path))


def wait_for(condition, sweeping):
    while not condition():
        assert sweeping.poll() is None, finish(sweeping)
        time.sleep(0.1)


@pytest.mark.slow
def test_trials_take_the_free_gpus_and_a_killed_sweep_leaves_none_and_resumes(
    flags, four_gpus, train, request, tmp_path, monkeypatch
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2,3")
    flags |= {
        "use_cpu": None,
        "max_steps": 12,
        "save_steps": 2,
        "logging_steps": 1,
        "stage": f"{tmp_path}/stage.py:Slow",
    }
    (tmp_path / "stage.py").write_text(
        "import os, time\nfrom llmtune.stages.sft import SFT\n\nclass Slow(SFT):\n"
        "    def after_step(self, means):\n"
        "        self.steps = getattr(self, 'steps', 0) + 1\n"
        "        time.sleep(300 * (self.steps == int(os.environ.get('HANG_AT', 0))))\n"
        "        return {}\n"
    )
    folder, vary = flags["output_dir"], "learning_rate=1e-3,1e-2"
    with monkeypatch.context() as patched:
        patched.setenv("HANG_AT", "3")
        sweeping = start("-m", "llmtune", "sweep", *as_flags(flags), "--vary", vary)
    with sweeping:
        try:
            wait_for(lambda: len(list(folder.glob("trial-*/checkpoint-2"))) == 2, sweeping)
            children = psutil.Process(sweeping.pid).children(recursive=True)
            trials = [child for child in children if child.cmdline()[0] == sys.executable]
            assert {trial.environ()["CUDA_VISIBLE_DEVICES"] for trial in trials} == {"2", "3"}
        finally:
            os.kill(sweeping.pid, signal.SIGKILL)
    _, alive = psutil.wait_procs(children, timeout=5)
    assert [child for child in alive if child.status() != psutil.STATUS_ZOMBIE] == []
    assert [trial.status for trial in read_sweep(folder).trials] == ["killed", "killed"]

    request.getfixturevalue("calls")
    began = (folder / "trial-2/checkpoint-2").stat().st_mtime
    winner = llmtune.sweep(vary=vary, **flags).winner
    unbroken = train(**flags | {"output_dir": tmp_path / "unbroken"})
    assert (folder / "trial-2/checkpoint-2").stat().st_mtime == began
    assert curve(read_records(winner.path / "metrics.jsonl")) == pytest.approx(curve(unbroken.history))
