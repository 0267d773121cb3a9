"""Installed copies train from outside the checkout. They borrow this environment's dependencies."""

import os
import shutil
import subprocess
import sys

import pytest

from processes import as_flags, finish, start
from tiny import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that changes are tested before they are committed."""
    shutil.copytree(
        ROOT, folder, ignore=shutil.ignore_patterns(".git", ".venv", "build", ".*_cache", "*.safetensors")
    )
    for words in (["init"], ["add", "."], ["-c", "user.name=t", "-c", "user.email=t@t", "commit", "-m", "t"]):
        run("git", *words, cwd=folder)
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("build", [wheel, git_url])
@pytest.mark.slow
def test_an_installed_copy_trains_with_its_templates(build, base_model, chats, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--target", site, build(tmp_path / "built"))
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    assert run(sys.executable, "-c", "import llmtune; print(llmtune.__file__)", **outside).startswith(
        str(site)
    )
    flags = [
        "--model_name_or_path",
        base_model,
        "--dataset",
        chats,
        "--template",
        "chatml",
        "--cache_dir",
        "cache",
    ]
    run(site / "bin" / "llmtune", *flags, "--output_dir", "run", **outside)
    assert "<tools>" in (tmp_path / "run" / "chat_template.jinja").read_text()


@pytest.mark.slow
def test_training_needs_none_of_the_extras(settings):
    hidden = "deepspeed", "bitsandbytes", "wandb", "tensorboard", "lm_eval", "nicegui", "openai"
    program = f"import sys; sys.modules.update(dict.fromkeys({hidden}))\n"
    program += "from llmtune.apps.cli.main import run; run()"
    done = finish(start("-c", program, *as_flags(settings(max_steps=1))))
    assert done.returncode == 0, done.stderr
