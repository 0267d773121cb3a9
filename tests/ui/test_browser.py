"""Drives the app in Chromium, with real tiny runs."""

import re
import shlex
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

import llmtune
from browsing import (
    GRPO,
    MARKUP,
    choose,
    enter,
    expect,
    field,
    has_status,
    load_form,
    press,
    unfold,
    upload,
    visit,
)
from llmtune.apps.cli.main import main
from llmtune.runs.store import lock
from processes import as_flags, finish, start
from tiny import write_records
from tiny_vision import RECORDS, picture, with_files
from web import eventually

pytestmark = pytest.mark.browser


def test_a_newcomer_goes_from_an_upload_to_a_finished_run(page, app):
    assert "token" not in page.url
    press(page, "Choose data")
    enter(page, "Model", "tiny")
    press(page, "Try the sample data")
    expect(page.get_by_role("heading", name="Chat messages")).to_be_visible()

    rows = [{"ticket": f"Ticket {number}", "reply": f"Reply {number}"} for number in range(1, 1201)]
    rows[1]["reply"] = MARKUP
    lines = write_records(app.folder.parent / "tickets.jsonl", rows).read_text().splitlines()
    upload(page, "Upload", "tickets.jsonl", "\n".join([*lines[:1100], "{broken", *lines[1100:]]))
    expect(page.locator(".notice.error")).to_contain_text("Choose “Prompt column” and “Response column”.")
    choose(page, "Prompt column", "ticket")
    choose(page, "Response column", "reply")
    expect(page.locator(".card.bad")).to_contain_text("data/tickets.jsonl, line 1101")
    expect(page.locator(".sample mark")).to_have_text("Reply 1<|im_end|>")
    press(page, "Next example")
    expect(page.locator(".sample mark")).to_have_text(f"{MARKUP}<|im_end|>")
    enter(page, "Example", 1200)
    expect(page.locator(".sample mark")).to_have_text("Reply 1200<|im_end|>")
    enter(page, "Cutoff, in tokens", 64)
    expect(page.locator(".notice.warning")).to_contain_text("“Cutoff, in tokens” 64")
    expect(page.locator("svg").get_by_text("cutoff 64")).to_be_visible()

    press(page, "Train on this")
    enter(page, "Learning rate", "fast")
    expect(field(page, "Learning rate")).to_contain_text("“Learning rate” cannot be 'fast'")
    enter(page, "Learning rate", "1e-2")
    page.get_by_label("Search the settings").fill("val size")
    expect(page.get_by_text("--val_size is among the main settings, as Held out.")).to_be_visible()
    page.get_by_label("Search the settings").fill("max steps")
    enter(page, "--max_steps", 3)
    expect(page.locator(".code").first).to_contain_text("--max_steps 3")
    page.reload()  # which loses nothing
    expect(page.get_by_label("--max_steps")).to_have_value("3")
    enter(page, "Estimate for other GPUs", "8xH100")
    expect(page.get_by_text(re.compile(r"GB of the 84.9 GB on each GPU of 8xH100"))).to_be_visible()
    expect(page.get_by_text("calculated, not measured")).to_be_visible()
    enter(page, "Estimate for other GPUs", "")
    enter(page, "Processes", "two")
    expect(field(page, "Processes")).to_contain_text("must be a whole number")
    enter(page, "Processes", 2)
    expect(page.locator(".code").first).to_contain_text("--num_processes 2")
    page.reload()
    expect(page.locator(".code").first).to_contain_text("--num_processes 2")
    expect(page.get_by_text(re.compile(r"about [\d.]+ GB of the [\d.]+ GB here"))).to_be_visible()
    press(page, "Start")
    has_status(page, "finished")
    expect(page.locator(".notice.warning").first).to_contain_text("records")
    page.get_by_role("tab", name="Log").click()
    expect(page.get_by_role("log")).to_contain_text("2 x cpu")
    [run] = llmtune.list_runs(app.folder / "runs/sft-tickets")
    assert (run.step, run.settings["learning_rate"], run.settings["response_column"]) == (3, 0.01, "reply")

    press(page, "Delete")
    press(page, "Cancel")
    assert run.path.exists()
    press(page, "Delete")
    press(page, "Delete the run")
    expect(page.get_by_role("heading", name="Runs", exact=True)).to_be_visible()
    assert not run.path.exists()


def test_a_run_outlives_the_app_holds_up_the_next_and_resumes_to_the_commands_weights(page, app, monkeypatch):
    (app.folder / "slow").touch()
    load_form(page, app, GRPO | {"output_dir": "runs/long"})
    command = shlex.split(page.locator(".code pre").first.inner_text().replace("\\\n", ""))
    press(page, "Start")
    has_status(page, "training")
    expect(page.locator(".tiles")).to_contain_text(re.compile(r"Time left.*Memory[\d.]+ GB"))
    expect(page.locator(".exchange").first).to_contain_text("reward")
    expect(page.locator("figure svg").first).to_be_visible()

    press(page, "Clone")
    expect(page.get_by_label("Reward function", exact=True)).to_have_value("reward.py:length")
    press(page, "Start")
    has_status(page, "queued")

    app.kill()
    steps = llmtune.list_runs(app.folder / "runs/long")[0].step
    page.goto("about:blank")
    page.goto(app.start().link)
    expect(page.get_by_role("row", name="runs/long")).to_contain_text("training")
    expect(page.get_by_role("row", name="runs/grpo-chats")).to_contain_text("queued")
    eventually(lambda: llmtune.list_runs(app.folder / "runs/long")[0].step > steps)

    page.get_by_role("link", name="runs/long").click()
    press(page, "Stop")
    has_status(page, "stopped")
    (app.folder / "broken").touch()
    expect(page.get_by_text("Resume goes on from checkpoint-")).to_be_visible()

    visit(page, app, "/run?name=runs/grpo-chats")
    has_status(page, "failed")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("no such answer.*Resume", re.S))
    for name in ("slow", "broken"):
        (app.folder / name).unlink()

    visit(page, app, "/run?name=runs/long")
    page.get_by_role("button", name="Resume").dblclick()
    monkeypatch.chdir(app.folder)
    assert main([word.replace("runs/long", "runs/typed") for word in command[1:]]) == 0
    has_status(page, "finished")
    assert (app.folder / "runs/long/llmtune_ui/train/log.txt").read_text().count("Resuming from") == 1
    weights = [load_file(f"runs/{name}/adapter_model.safetensors") for name in ("long", "typed")]
    torch.testing.assert_close(*weights)


def test_a_run_from_a_terminal_is_shown_stopped_and_resumed(page, app, monkeypatch):
    monkeypatch.chdir(app.folder)
    (app.folder / "slow").touch()
    process = start(
        "-m", "llmtune", *as_flags(GRPO | {"output_dir": "runs/terminal", "cache_dir": "../cache"})
    )
    page.get_by_role("link", name="runs/terminal").click()
    expect(page.locator(".tiles")).to_contain_text(re.compile("Time left.*Memory"))
    press(page, "Stop")
    assert finish(process).returncode == 128 + signal.SIGTERM
    press(page, "Resume")
    has_status(page, "training")
    lock.holder(app.folder / "runs/terminal").kill()
    has_status(page, "failed")
    expect(page.get_by_role("alert")).to_contain_text("killed")
    (app.folder / "slow").unlink()


def test_runs_are_compared_and_evaluated(page, app, trained):
    for name in ("weak", "good"):
        page.get_by_role("checkbox", name=f"Select runs/{name}").press("Space")
    press(page, "Compare")
    expect(page.locator("figcaption").first).to_contain_text(re.compile("loss.*runs/weak.*runs/good"))
    expect(page.get_by_role("row", name="max_steps")).to_have_text("max_steps280")
    unfold(page, "Evaluate")
    press(page, "Start the evaluation")
    expect(field(page, "Test data")).to_contain_text("“Test data” is required")
    for label, value in {"Test data": "heart.jsonl", "Metric": "text", "Completion length": 40}.items():
        enter(page, label, value)
    press(page, "Start the evaluation")
    expect(page.locator(".intervals").first).to_contain_text(
        re.compile(r"runs/weak0 \(0 to 0\)runs/good100 \(100 to 100\).*tiny")
    )
    unfold(page, "Failing examples")
    expect(page.locator(".exchange", has_text="Code")).to_contain_text(f"runs/good{MARKUP[:24]}")
    with page.expect_popup() as report:
        page.get_by_role("link", name="Open the full report").click()
    expect(report.value.get_by_text("runs/good").first).to_be_visible()
    visit(page, app, "/compare?run=runs/good&run=runs/weak")
    expect(page.locator(".intervals").first).to_contain_text(re.compile("runs/weak.*runs/good"))


def test_every_page_fits_a_narrow_window_and_the_keyboard_switches_the_theme(page, app, trained):
    page.set_viewport_size({"width": 380, "height": 700})
    page.get_by_role("button", name="Switch between light and dark").press("Enter")
    for path in (
        "/",
        "/run?name=runs/good",
        "/data",
        "/new",
        "/compare?run=runs/good&run=runs/weak",
        "/chat",
        "/export",
    ):
        visit(page, app, path)
        expect(page.locator("body")).to_have_class(re.compile("body--dark"))
        expect(page.get_by_text("Reading the run")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 380, path


def test_images_are_shown_with_their_examples_and_go_into_a_chat_and_its_votes(page, app, vision_model):
    shutil.copytree(vision_model(), app.folder / "seeing")
    data = write_records(app.folder / "seen.jsonl", with_files(RECORDS, app.folder))
    visit(page, app, "/data")
    enter(page, "Model", "seeing")
    enter(page, "Data", "seen.jsonl")
    expect(page.locator(".sample")).to_contain_text("[4 image tokens]")
    expect(page.get_by_role("img", name="Image 1")).to_have_js_property("naturalWidth", 24)

    flags = {"model": app.folder / "seeing", "bf16": False, "cache_dir": app.folder.parent / "cache"}
    llmtune.train(**flags, dataset=data, max_steps=1, output_dir=app.folder / "runs/seeing")
    visit(page, app, "/chat?run=runs/seeing")
    page.get_by_text("Decoding", exact=True).click()
    enter(page, "Length", 4)
    picture(9).save(app.folder.parent / "photo.png")
    with page.expect_file_chooser() as chooser:
        press(page, "Add an image")
    chooser.value.set_files(app.folder.parent / "photo.png")
    expect(page.get_by_role("img", name="Image 1")).to_be_visible()
    enter(page, "Message", "What is it?")
    press(page, "Correct")
    question = [{"role": "user", "content": "What is it?", "images": [picture(9)]}]
    reply = llmtune.load(app.folder / "runs/seeing").chat(question, max_new_tokens=4)
    assert page.get_by_label("Better reply").input_value() == reply
    page.get_by_label("Better reply").fill("Noise.")
    press(page, "Save")
    expect(page.get_by_text("Your correction")).to_be_visible()
    checked = llmtune.check(**flags, stage="dpo", dataset=app.folder / "data/feedback.jsonl")
    assert checked.example(checked.examples - 1)[0].images[0].tobytes() == picture(9).tobytes()
