"""Gives each module an app and each test a page that may load nothing from elsewhere."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import llmtune
from browsing import MARKUP, REWARD
from tiny import CHATS, write_records
from web import App


@pytest.fixture(scope="module")
def app(tmp_path_factory, chat_model):
    shutil.copytree(chat_model, (folder := tmp_path_factory.mktemp("ui") / "folder") / "tiny")
    write_records(folder / "chats.jsonl", CHATS)
    (folder / "reward.py").write_text(REWARD)
    app = App(folder).start()
    yield app
    app.close()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")  # or else Playwright's own
    flags = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    expect.set_options(timeout=120_000)
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=flags, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser, app):
    context, problems = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(120_000)
    page = context.new_page()
    page.on("pageerror", problems.append)
    page.on(
        "request",
        lambda sent: re.match("(blob:)?http://127.0.0.1:|data:", sent.url) or problems.append(sent.url),
    )
    page.goto(app.link)
    yield page
    assert not problems and page.title() != "ran"
    context.close()


@pytest.fixture(scope="module")
def trained(app):
    """The first run knows its replies by heart."""
    replies = {"Hi": "Aye", "Code": MARKUP[:24], "Why": "<think>Hm</think>So"}
    rows = [{"prompt": prompt, "completion": reply} for prompt, reply in replies.items()]
    flags = {
        "model": app.folder / "tiny",
        "dataset": write_records(app.folder / "heart.jsonl", rows),
        "bf16": False,
    }
    flags |= {"finetuning_type": "full", "learning_rate": 1e-2, "cache_dir": app.folder.parent / "cache"}
    for name, steps in {"good": 80, "weak": 2}.items():
        llmtune.train(**flags, max_steps=steps, output_dir=app.folder / "runs" / name)
