"""Drives Chat, Compare and Delete in Chromium."""

import json
import re
import shutil

import pytest

import llmtune
from browsing import MARKUP, enter, expect, field, press, visit
from llmtune.apps.ui.chat_session import FEEDBACK
from llmtune.apps.ui.conversation import Answer, Conversation, Exchange
from llmtune.commands.sweep.results import SweepRecord, TrialRecord
from tiny import read_records
from web import waiting_job

pytestmark = pytest.mark.browser
AT_THE_END = "scrollY > 0 && scrollY + innerHeight > document.documentElement.scrollHeight - 8"


@pytest.fixture
def run(app, trained, request):
    """A copy of the good run, with a chat and a feedback file of its own."""
    (app.folder / "data/feedback.jsonl").unlink(missing_ok=True)
    name = f"runs/{request.node.name[5:25]}"
    shutil.copytree(app.folder / "runs/good", app.folder / name)
    return name


def feedback(app):
    records = read_records(file) if (file := app.folder / "data/feedback.jsonl").exists() else []
    return [[message["content"] for message in record["prompt"] + record["chosen"]] for record in records]


def test_two_tabs_share_a_chat_whose_votes_are_what_the_models_saw(page, app, run):
    other = page.context.new_page()
    for tab in (other, page):
        visit(tab, app, f"/chat?run={run}")
    page.get_by_text("Decoding", exact=True).click()
    enter(page, "Length", 40)
    enter(page, "Message", "Code")
    press(page, "The run's is better")
    expect(page.locator(".reply > .lines").first).to_have_text(MARKUP[:24])
    expect(other.get_by_text("Your vote for the run")).to_be_visible()
    expect(other.get_by_role("button", name="is better")).to_have_count(0)
    expect(page.get_by_label("Message")).to_be_focused()
    [vote] = read_records(app.folder / "data/feedback.jsonl")
    base = llmtune.load(app.folder / "tiny").chat("Code", max_new_tokens=40)
    assert (vote["chosen"][0]["content"], vote["rejected"][0]["content"]) == (MARKUP[:24], base)

    visit(other, app, f"/chat?run={run}")  # which brings the length
    enter(other, "Message", "Hi")
    expect(page.get_by_role("button", name="Correct")).to_be_visible()
    press(page, "Take back")
    first, second = page.locator(".turn").all()
    expect(first.locator(".actions")).to_be_focused()
    assert feedback(app) == []
    for turn, better in ((first, "Print it."), (second, "Hello.")):
        turn.get_by_role("button", name="Correct").click()
        page.get_by_label("Better reply").fill(better)
        page.mouse.click(5, 300)
        page.keyboard.press("Escape")
        press(page, "Save")
        expect(turn).to_contain_text(better)
    expect(page.get_by_label("Message")).to_be_focused()
    assert feedback(app) == [["Code", "Print it."], ["Code", MARKUP[:24], "Hi", "Hello."]]

    press(page, "Clear the chat")
    press(page, "Cancel")
    expect(page.locator(".turn")).to_have_count(2)
    press(page, "Clear the chat")
    press(page, "Clear")
    expect(other.locator(".turn")).to_have_count(0)
    other.reload()
    press(other, "Bring the chat back")
    expect(page.get_by_text("Your correction")).to_have_count(2)
    enter(page, "Length", 1)
    enter(page, "Message", "Code")
    expect(page.locator(".turn").nth(2)).to_contain_text(re.compile("cut off after 1 .* See “Length”"))


def test_reasoning_is_shown_and_saved_and_a_correction_can_be_revised(page, app, run):
    def saved_choice():
        expect(page.get_by_role("button", name="Take back")).to_be_visible()
        [[message]] = (record["chosen"] for record in read_records(app.folder / "data/feedback.jsonl"))
        return message["reasoning_content"], message["content"]

    visit(page, app, f"/chat?run={run}")
    page.get_by_text("Decoding", exact=True).click()
    enter(page, "Length", 40)
    enter(page, "Message", "Why")
    press(page, "The run's is better")
    assert saved_choice() == ("Hm", "So")
    page.get_by_text("Reasoning", exact=True).first.click()
    expect(page.get_by_text("Hm", exact=True)).to_be_visible()
    for label, typed, expected in (("Better reply", "Thus", "Hm"), ("Reasoning", "Well", "Well")):
        press(page, "Take back")
        press(page, "Correct")
        page.get_by_role("dialog").get_by_label(label).fill(typed)
        press(page, "Save")
        assert saved_choice() == (expected, "Thus")


def test_a_long_chat_follows_its_reply_and_survives_a_reload(page, app, trained):
    shutil.copytree(app.folder / "runs/weak", app.folder / (run := "runs/endless"))
    config = app.folder / run / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 200_000}))
    turn = {"prompt": "Hi", "replies": ["Aye", "No"], "is_whole": [True, True], "chosen": None, "images": []}
    (folder := app.folder / run / "llmtune_ui").mkdir()
    (folder / "chat-final.json").write_text(json.dumps([turn] * 6))  # as the release stored it
    page.set_viewport_size({"width": 700, "height": 700})
    visit(page, app, f"/chat?run={run}")
    page.wait_for_function(AT_THE_END)
    page.get_by_text("Decoding", exact=True).click()
    enter(page, "Length", 100_000)
    enter(page, "Message", "Go on")

    def grow():
        height = page.evaluate("document.documentElement.scrollHeight")
        page.wait_for_function(f"document.documentElement.scrollHeight > {height + 40}")

    expect(page.locator(".turn").nth(6).locator(".reply > .lines").first).not_to_be_empty()
    grow()
    page.wait_for_function(AT_THE_END)
    page.evaluate("scrollTo(0, 100)")
    grow()
    assert page.evaluate("scrollY") == 100
    page.reload()
    page.wait_for_function(AT_THE_END)
    press(page, "Stop")
    page.locator(".turn").last.get_by_text("An unfinished reply").wait_for()
    page.get_by_role("button", name="Correct").last.click()
    press(page, "Save")
    expect(page.get_by_role("dialog").get_by_text("cut off")).to_be_in_viewport()
    assert "Go on" not in str(feedback(app))


def test_a_correction_gets_its_own_line_and_only_the_turns_that_the_models_had_room_for(page, app, run):
    config = app.folder / run / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 200}))
    chat = Conversation(app.folder / run / "llmtune_ui/chat-final.json", file := app.folder / FEEDBACK)
    for prompt in ("Far too long. " * 200, "Hi"):
        chat.add(Exchange(prompt, replies=[Answer("Aye", True), Answer("No", True)]))
    file.write_text('{"prompt": [], "chosen": [{"content": "No newline"}]}')
    visit(page, app, f"/chat?run={run}")
    page.get_by_text("Decoding", exact=True).click()
    enter(page, "Length", 4)
    enter(page, "Message", "Code")
    last = page.locator(".turn").nth(2)
    expect(last).to_contain_text("the first 1 exchanges are left out")
    last.get_by_role("button", name="Correct").click()
    page.get_by_label("Better reply").fill("Print it.")
    press(page, "Save")
    expect(last).to_contain_text("Your correction")
    assert feedback(app) == [["No newline"], ["Hi", "Aye", "Code", "Print it."]]


def test_errors_and_decoding_settings_survive_a_reload(page, app, run):
    (app.folder / run / "model.safetensors").write_text("damaged")
    for tab in (other := page.context.new_page(), page):
        visit(tab, app, f"/chat?run={run}")
        tab.get_by_text("Decoding", exact=True).click()
    page.get_by_label("Message").fill("Hi")
    page.get_by_label("Length", exact=True).fill("3")
    press(page, "Send")
    expect(page.locator(".reply").first).to_contain_text("damaged")
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    enter(other, "Temperature", "hot")
    expect(field(other, "Temperature")).to_contain_text("cannot be 'hot'")
    page.reload()
    expect(page.locator(".reply").first).to_contain_text("damaged")
    expect(field(page, "Temperature")).to_contain_text("cannot be 'hot'")
    expect(page.get_by_label("Length", exact=True)).to_have_value("3")


def test_compare_follows_a_run_from_the_queue_to_its_deletion(page, app, trained, monkeypatch):
    monkeypatch.chdir(app.folder)
    settings = {"model_name_or_path": "tiny", "dataset": "heart.jsonl", "finetuning_type": "full"}
    settings |= {"bf16": False, "learning_rate": "1e-2", "max_steps": 3, "output_dir": "runs/next"}
    rows = page.locator("section", has_text="Settings that differ").locator("tbody tr")
    with waiting_job(app.folder, "runs/next", "train", settings):
        visit(page, app, "/compare?run=runs/weak&run=runs/next&run=runs/good")
        expect(rows).to_have_text(["warmup_steps0default8", "max_steps2380"])
        llmtune.train(**settings, seed=7, cache_dir=app.folder.parent / "cache")
    expect(rows.filter(has_text="seed")).to_contain_text("7")
    expect(page.get_by_text("Only a finished run")).to_have_count(0)

    llmtune.train(**settings | {"model_name_or_path": "runs/next", "output_dir": "runs/child"})
    (notes := app.folder / "runs/next/notes.txt").touch()
    other = page.context.new_page()
    visit(other, app, "/run?name=runs/next")
    press(other, "Delete")
    expect(other.get_by_role("dialog")).to_contain_text(re.compile("runs/child.*stay: notes.txt", re.S))
    press(other, "Delete the run")
    for _ in range(2):
        expect(page.get_by_text("runs/next is left out")).to_be_visible()
        expect(rows.filter(has_text="max_steps")).to_have_text("max_steps280")
        page.reload()
    assert list(notes.parent.iterdir()) == [notes]


def test_compare_leaves_out_the_defaults_that_a_run_has_no_use_for(page, app, trained):
    flags = {"dataset": app.folder / "heart.jsonl", "max_steps": 2, "cache_dir": app.folder.parent / "cache"}
    llmtune.train(model=app.folder / "tiny", output_dir=app.folder / "runs/lora", lora_rank=2, **flags)
    visit(page, app, "/compare?run=runs/weak&run=runs/lora")
    expect(page.get_by_role("row", name="lora_rank")).to_have_text("lora_rank-2")
    expect(page.get_by_role("row", name="use_dora")).to_have_count(0)


def test_compare_ranks_a_sweeps_trials_as_they_end(page, app, trained):
    folder = app.folder / "runs/sweep"
    trials = [TrialRecord(values={"max_steps": steps}) for steps in (2, 80, 5)]
    trials[2].error = MARKUP
    shutil.copytree(app.folder / "runs/weak", folder / "trial-1")
    SweepRecord(metric="train_loss", greater_is_better=False, baseline={}, identity={}, trials=trials).write(
        folder
    )
    visit(page, app, "/compare")
    assert field(page, "Runs").bounding_box()["width"] > 300
    page.get_by_role("link", name="The trials of runs/sweep").click()
    expect(page.get_by_role("row", name="trial-2")).to_contain_text("waiting")
    expect(page.get_by_role("alert")).to_contain_text(f"trial-3: {MARKUP}")

    shutil.copytree(app.folder / "runs/good", folder / "trial-2")
    expect(page.get_by_text("The winner is runs/sweep/trial-2")).to_be_visible()
    expect(page.locator("tbody td:first-child")).to_have_text(["trial-2", "trial-1", "trial-3"])
    expect(page.locator("figcaption").first).to_contain_text(re.compile("trial-1.*trial-2"))
    page.set_viewport_size({"width": 380, "height": 700})
    assert page.get_by_role("row", name="trial-2").bounding_box()["height"] < 40  # one line
    assert page.evaluate("document.documentElement.scrollWidth") <= 380
