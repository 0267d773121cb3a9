import pytest

from llmtune import UsageError
from llmtune.cli.main import main
from processes import as_flags, finish, start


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
