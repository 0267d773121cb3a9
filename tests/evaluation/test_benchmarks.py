"""Multiple choice on model-written questions, against lm-evaluation-harness with its own prompts."""

import csv
import random
from pathlib import Path

import datasets
import lm_eval
import pytest
import torch
import yaml
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from reference import load_plain
from tiny import make_tokenizer, write_records

# Subject, split, the harness's file for it, and the header of the original CSV files.
EXAMS = {
    "mmlu": ("college_physics", "test", "mmlu/default/mmlu_college_physics.yaml", None),
    "ceval": ("logic", "val", "ceval/ceval-valid_logic.yaml", ["id", "question", *"ABCD", "answer"]),
    "cmmlu": ("agronomy", "test", "cmmlu/cmmlu_agronomy.yaml", ["", "Question", *"ABCD", "Answer"]),
}


def questions(split, count):
    generator = random.Random(split)
    words = ["None", "007", "a; b; c; d; e; f; g", 'say "hi", twice', "海", "two\nlines", " snow "]
    return [
        [f" Q{number}? ", *generator.sample(words, 4), generator.choice("ABCD")] for number in range(count)
    ]


def write_exam(folder, task):
    """Returns the harness's task for the same questions."""
    subject, split, file, header = EXAMS[task]
    files = {}
    for part, count in (("dev", 3), (split, 6)):
        (folder / task / part).mkdir(parents=True)
        name, rows = subject if task == "cmmlu" else f"{subject}_{part}", questions(part, count)
        with (folder / task / part / f"{name}.csv").open("w", encoding="utf-8", newline="") as out:
            csv.writer(out).writerows(
                [header, *([n, *row] for n, row in enumerate(rows))] if header else rows
            )
        documents = [
            dict(zip(header[1:], row, strict=True))
            if header
            else {"question": row[0], "choices": row[1:5], "answer": "ABCD".index(row[5])}
            for row in rows
        ]
        files[part] = str(write_records(folder / f"{part}.jsonl", documents))
    task_file = Path(lm_eval.__file__).parent / "tasks" / file
    settings = yaml.safe_load(task_file.read_bytes())
    settings = yaml.safe_load((task_file.parent / settings.pop("include")).read_bytes()) | settings
    local = {
        "task": "local",
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files},
    }
    (folder / "local.yaml").write_text(yaml.safe_dump(settings | local))
    return TaskManager(include_path=folder, include_defaults=False)


def by_harness(model, manager, **options):
    wrapped = HFLM(model, tokenizer=make_tokenizer())
    found = lm_eval.simple_evaluate(
        wrapped, tasks=["local"], task_manager=manager, num_fewshot=2, bootstrap_iters=0, **options
    )
    samples = sorted(found["samples"]["local"], key=lambda sample: sample["doc_id"])
    return found["results"]["local"]["acc,none"], [
        [response[0] for response in one["filtered_resps"]] for one in samples
    ]


@pytest.mark.parametrize(
    ("task", "flags"),
    [("mmlu", {}), ("ceval", {"packing": False}), ("cmmlu", {}), ("mmlu", {"apply_chat_template": True})],
    ids=str,
)
def test_every_item_agrees_with_the_harness(task, flags, evaluate, sft_run, tmp_path):
    manager = write_exam(tmp_path, task)
    as_chat = "apply_chat_template" in flags
    accuracy, logprobs = by_harness(load_plain(sft_run), manager, apply_chat_template=as_chat)
    found = evaluate(sft_run, task, tmp_path, n_shot=2, **flags)
    ours, theirs = torch.tensor([item["logprobs"] for item in found["items"]]), torch.tensor(logprobs)
    if as_chat:  # the harness counts the newline that ends the prompt with every choice
        ours, theirs = ours.log_softmax(1), theirs.log_softmax(1)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert [item["choice"] for item in found["items"]] == [
        "ABCD"[scores.index(max(scores))] for scores in logprobs
    ]
    assert found["metrics"] == {"accuracy": accuracy, f"{EXAMS[task][0]}/accuracy": accuracy}


def test_the_solved_examples_are_computed_once(evaluate, chat_model, tmp_path):
    write_exam(tmp_path, "mmlu")

    def tokens_read(shots, count):
        sizes = []
        with torch.nn.modules.module.register_module_forward_pre_hook(
            lambda module, args: (
                sizes.append(args[0].numel()) if isinstance(module, torch.nn.Embedding) else None
            )
        ):
            evaluate(chat_model, "mmlu", tmp_path, n_shot=shots, max_samples=count)
        return sum(sizes)

    assert tokens_read(3, 6) - tokens_read(0, 6) == tokens_read(3, 1) - tokens_read(0, 1) > 100


def test_any_other_task_goes_through_the_harness(evaluate, train, chat_model, tmp_path):
    manager, result = write_exam(tmp_path, "mmlu"), train(finetuning_type="prefix", pre_seq_len=4)
    found = evaluate(result.output_dir, "local", include_path=tmp_path, n_shot=2, compare="base")
    assert found["metrics"] == {"local/acc": by_harness(result.model, manager)[0]}
    assert found["compared"]["metrics"] == {"local/acc": by_harness(load_plain(chat_model), manager)[0]}
    assert len(found["differences"]["local/acc"]["interval"]) == 2


def test_a_repository_in_the_hubs_layout(evaluate, chat_model, tmp_path):
    write_exam(tmp_path, "mmlu")
    repository, subject = tmp_path / "repository", EXAMS["mmlu"][0]
    files = [{"split": split, "path": f"{subject}/{split}.parquet"} for split in ("dev", "test")]
    for file in files:
        datasets.Dataset.from_json(str(tmp_path / f"{file['split']}.jsonl")).to_parquet(
            repository / file["path"]
        )
    configs = [{"config_name": name, "data_files": files} for name in ("all", subject)]
    (repository / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    from_hub, from_folder = (
        evaluate(chat_model, "mmlu", source, n_shot=1) for source in (repository, tmp_path)
    )
    assert from_hub == from_folder


def test_examples_that_do_not_fit_are_left_out_aloud(evaluate, chat_model, tmp_path, caplog):
    write_exam(tmp_path, "mmlu")
    assert evaluate(chat_model, "mmlu", tmp_path, n_shot=3, cutoff_len=200)["count"] == 6
    assert "6 of 6 questions get fewer solved examples" in caplog.text


def test_mistakes(command, chat_model, tmp_path):
    write_exam(tmp_path, "mmlu")
    valid = {"model": chat_model, "task": "mmlu", "dataset": tmp_path, "n_shot": 1}
    for error, flags in {
        "Did you mean college_physics?": {"subjects": "colege_physics"},
        "Lower --n_shot from 5": {"n_shot": None},
        "--split may be: dev, test": {"split": "val"},
        "without --apply_chat_template": {"template": "chatml"},
        "alone has over 20 tokens": {"cutoff_len": 20},
    }.items():
        command("eval", error, **valid | flags)
    (tmp_path / "mmlu" / "test" / "college_physics_test.csv").write_text("Q,a,b,c,d,A\nQ,a,b,c,d,E\n")
    command("eval", "line 2: the answer must be one of A, B, C, D", **valid)
