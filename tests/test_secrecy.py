import os

import pytest
import yaml

from llmtune import UsageError
from llmtune.apps.cli.main import main
from processes import as_flags, finish, start
from tiny import CHATS, PAIRS, ROOT, TEMPLATE, write_records

pytestmark = pytest.mark.report


@pytest.mark.slow
def test_no_token_reaches_the_output_the_run_or_a_tracker(settings, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "sesame-of-the-environment")
    flags = settings(hub_token="sesame-of-the-flag", report_to="wandb,tensorboard", cache_dir=tmp_path)
    done = finish(start("-m", "llmtune", *as_flags(flags)))
    assert done.returncode == 0 and "sesame" not in done.stdout + done.stderr
    files = [path for path in flags["output_dir"].rglob("*") if path.is_file()]
    assert [path for path in files if path.suffix == ".wandb"]
    assert not [path for path in files if b"sesame" in path.read_bytes()]


def test_an_error_that_quotes_a_key_hides_it(ppo, monkeypatch):
    def judge(completions):
        raise PermissionError("https://me:hunter2@judge.invalid refused sk-sesame-1234")

    monkeypatch.setenv("JUDGE_API_KEY", "sk-sesame-1234")
    with pytest.raises(UsageError, match=r"https://\*\*\*@judge\.invalid refused \*\*\* "):
        ppo(reward_function=judge)


def test_a_misplaced_hub_token_is_not_echoed(capsys):
    assert main(["hf_" + "x" * 34]) == 2
    assert "xxx" not in capsys.readouterr().err


def test_no_secret_reaches_a_runs_files_or_its_export(train, export, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := 'sesame"é-1234')
    flags = {"stage": "grpo", "max_new_tokens": 2, "reward_function": lambda prompts: range(len(prompts))}
    flags |= {"run_name": "https://me:sesame@host.invalid/a"}
    run = train(dataset=[{"prompt": f"Is it {secret}?"}], **flags).output_dir
    files = [path for folder in (run, export(run)) for path in folder.rglob("*") if path.is_file()]
    assert not [path for path in files if b"sesame" in path.read_bytes()]
    assert "Is it ***?" in (run / "rollouts.jsonl").read_text()


@pytest.mark.usefixtures("no_worker")
def test_a_card_names_no_local_folder(ppo, export, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "our client").mkdir()
    (folder / "chat.jinja").write_text(TEMPLATE)
    write_records(folder / "asks.jsonl", CHATS)
    flags = {
        "cache_dir": "./",
        "template": "our client/chat.jinja",
        "reward_function": f"{ROOT}/tests/first_token.py:reward",
    }
    run = ppo(
        dataset="./our client/asks.jsonl", eval_dataset=folder / "*.jsonl", max_steps=1, **flags
    ).output_dir
    for card in ((folder / "README.md").read_text() for folder in (run, export(run))):
        assert "asks.jsonl" in card and "first_token.py:reward" in card
        assert not [path for path in ("our client", tmp_path.parent, ROOT) if str(path) in card]


@pytest.mark.parametrize(("umask", "mode"), [(0o002, 0o664), (0o077, 0o600)])
def test_every_file_follows_the_umask(umask, mode, train, export):
    earlier = os.umask(umask)
    try:
        run = train(stage="rm", dataset=PAIRS).output_dir
        files = [path for folder in (run, export(run)) for path in folder.rglob("*") if path.is_file()]
    finally:
        os.umask(earlier)
    assert {path.stat().st_mode & 0o777 for path in files} == {mode}


def test_what_shapes_the_model_is_trained_and_saved_as_it_is(train, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    data = write_records(tmp_path / "postgres.jsonl", [{"q": "All users", "response": "SELECT 1"}])
    texts = {"prompt_jinja": "Write postgres SQL for: {{ q }}", "system_prompt": "ssh://git@example.com"}
    result = train(dataset=data, **texts)
    saved = yaml.safe_load((result.output_dir / "llmtune.yaml").read_text())
    assert saved.items() >= texts.items() and saved["dataset"] == [str(data)]
    assert texts["system_prompt"] in result.tokenizer.apply_chat_template(
        CHATS[0]["messages"], tokenize=False
    )
    assert "--system_prompt holds" in caplog.text
