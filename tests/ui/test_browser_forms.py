"""Uses the forms as someone in a hurry does."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect
from transformers import AutoModelForCausalLM

import llmtune
from browsing import (
    REWARD,
    choose,
    enter,
    field,
    has_status,
    is_checked,
    load_form,
    pick,
    press,
    text_field,
    unfold,
    upload,
    visit,
)
from llmtune.core.atomic import SCRATCH
from web import eventually, waiting_job

pytestmark = pytest.mark.browser

TICKETS = "Body text;Team, assigned\n" + "".join(f"Ticket {number};Billing\n" for number in range(30))


def type_in(page, label, text):
    """Unlike `enter`, it leaves the field unconfirmed."""
    text_field(page, label).fill(text)


def holds(page, label, text):
    expect(text_field(page, label)).to_have_value(text)


def test_a_grpo_form_survives_a_look_at_data_another_stage_and_a_reset(page, app):
    for tab in (other := page.context.new_page(), page):
        visit(tab, app, "/new")
    enter(page, "Model", "tiny")
    page.get_by_role("radio", name="grpo").click()
    expect(field(page, "Reward function")).to_be_visible()
    upload(page, "Upload", "score.py", f"{REWARD}\npathlib.Path('imported').touch()\n")
    expect(page.get_by_text("Choosing it runs its code.")).to_be_visible()
    type_in(page, "Learning rate", "fast")
    press(page, "Start")
    for label in ("Data", "Learning rate"):
        expect(field(page, label)).to_contain_class("q-field--error")
    assert not (app.folder / "imported").exists()
    pick(page, "Reward function", "rewards/score.py:length")
    type_in(page, "Learning rate", "3e-5")
    enter(other, "Epochs", 2)  # in a tab that has seen none of that
    expect(other.locator(".code").first).to_contain_text("--num_train_epochs 2")
    other.close()
    page.get_by_role("link", name="Look at the data first").click()
    form = (draft := app.folder / ".llmtune_ui/draft.yaml").read_text()
    press(page, "Try the sample data")
    holds(page, "Data", "data/samples/keeper_chats.jsonl")
    enter(page, "Data", "data/samples/sums.jsonl")
    expect(page.get_by_role("heading", name="Prompts and completions")).to_be_visible()
    expect(field(page, "Read as")).to_contain_text("Prompts")
    assert draft.read_text() == form

    press(page, "Train on this")
    is_checked(page)
    assert (app.folder / "imported").exists()
    command = page.locator(".code").first
    expect(command).to_contain_text(re.compile("grpo.*sums.jsonl.*3e-05.*score.py:length", re.S))
    page.get_by_role("radio", name="sft").click()
    expect(page.locator(".notice.info")).to_contain_text("“Reward function”")
    is_checked(page)
    expect(command).not_to_contain_text("score.py")
    holds(page, "Epochs", "2")
    page.get_by_role("radio", name="grpo").click()
    expect(command).to_contain_text("score.py")
    press(page, "Reset")
    expect(field(page, "Reward function")).to_have_count(0)
    press(page, "Previous form")
    holds(page, "Reward function", "rewards/score.py:length")


def test_every_mistake_is_marked_and_start_takes_what_was_just_typed_and_asks_before_replacing(page, app):
    flags = {"model": app.folder / "tiny", "bf16": False, "cache_dir": app.folder.parent / "cache"}
    llmtune.train(
        **flags, dataset=app.folder / "chats.jsonl", max_steps=1, output_dir=app.folder / "runs/old"
    )
    recipe = {"model_name_or_path": "tiny", "dataset": "chats.jsonl", "max_steps": 2, "bf16": False}
    load_form(page, app, recipe | {"output_dir": "runs/old", "overwrite_output_dir": True})
    expect(page.locator(".notice.warning")).to_contain_text("replaces the finished run runs/old")
    expect(page.locator(".notice.good")).to_have_count(0)

    wrong = {"Model": "./absent", "Save as": "data", "Learning rate": "true", "Epochs": "null"}
    for label, text in wrong.items():
        type_in(page, label, text)
    press(page, "Start")
    expect(page.locator(".q-field--error .q-field__label")).to_have_text(list(wrong))
    expect(field(page, "Model")).to_contain_text("is not a folder here, and is no Hub name.")
    press(page, "Empty the marked settings")
    holds(page, "Epochs", "")

    for label, text in {"Model": "tiny", "Save as": "runs/old", "Learning rate": "0.003"}.items():
        type_in(page, label, text)
    page.get_by_role("button", name="Start").click(click_count=2, delay=100)
    expect(page.get_by_role("heading", name="Replace runs/old?")).to_be_visible()
    assert not (app.folder / "runs/old/llmtune_ui").exists()
    with waiting_job(app.folder, "runs/old", "export", {}):
        press(page, "Replace the run")
        expect(page.locator(".q-notification")).to_contain_text("runs/old is in use")
    press(page, "Close")
    press(page, "Start")
    (obstacle := app.folder / "runs/old" / SCRATCH).touch()
    press(page, "Replace the run")
    cause = re.compile("Cannot write to .*runs/old: .*File exists.*was to replace is still here", re.S)
    expect(page.get_by_role("alert")).to_contain_text(cause)
    expect(page.get_by_role("alert")).not_to_contain_text(re.compile("disk|room"))
    obstacle.unlink()
    with waiting_job(app.folder, "runs/old", "eval", {}):
        press(page, "Resume")
        expect(page.locator(".q-notification")).to_contain_text("runs/old is in use")
    page.get_by_role("button", name="Resume").dblclick()
    has_status(page, "finished")
    [run] = llmtune.list_runs(app.folder / "runs/old")
    assert (run.step, run.settings["learning_rate"]) == (2, 0.003)


def test_uploads_get_their_columns_and_are_named_replaced_and_removed(page, app):
    visit(page, app, "/new")
    with page.expect_navigation():
        press(page, "Reset")
    visit(page, app, "/data")
    enter(page, "Data", "")  # or the encoding would be taken for an earlier test's file
    enter(page, "Model", "tiny")
    type_in(page, "Encoding", "cp1252")
    upload(page, "Upload", "tickets.csv", TICKETS)
    expect(page.locator(".notice.error .lines")).to_have_text("Choose “Prompt column” and “Response column”.")
    expect(field(page, "Response column")).to_be_in_viewport()
    choose(page, "Prompt column", "Body text")
    choose(page, "Response column", "Team, assigned")
    expect(page.locator(".sample mark")).to_have_text("Billing<|im_end|>")

    upload(page, "Upload", "tickets.csv", TICKETS.replace("Billing", "Sales"))
    press(page, "Replace")
    expect(page.locator(".sample mark")).to_have_text("Sales<|im_end|>")
    holds(page, "Encoding", "cp1252")
    enter(page, "Data", "chats.jsonl")  # which has other columns
    expect(page.get_by_text("“Encoding” cp1252 was for the earlier data")).to_be_visible()
    holds(page, "Encoding", "")
    press(page, "Close")
    expect(page.get_by_role("heading", name="Chat messages")).to_be_visible()

    entry = {"file_name": "tickets.csv", "columns": {"prompt": "Team, assigned", "response": "Body text"}}
    upload(page, "Upload", "dataset_info.json", json.dumps({"reversed": entry}))
    pick(page, "Data", "reversed")
    expect(page.locator(".sample mark")).to_have_text("Ticket 0<|im_end|>")

    (shard := app.folder / "data/shards.jsonl/1.jsonl").parent.mkdir()
    shard.touch()
    upload(page, "Upload", "shards.jsonl", "{}")
    expect(page.get_by_text("data/shards.jsonl is a folder")).to_be_visible()
    assert shard.exists()
    press(page, "Close")

    page.get_by_text("Uploaded files").click()
    press(page, "Remove data/tickets.csv")
    press(page, "Remove the file")
    expect(page.locator(".notice.error")).to_contain_text("There is no data file data/tickets.csv")


def test_data_lists_duplicates_and_leaks_by_their_lines(page, app):
    header, rows = "prompt,completion\n", ["Name a tree.,Oak", "Add 2 and 3.,5", "NAME A TREE,oak"]
    visit(page, app, "/data")
    enter(page, "Model", "tiny")
    upload(page, "Upload", "train.csv", header + "\n".join(rows))
    expect(page.locator(".matches td")).to_have_text(
        ["data/train.csv, line 4", "the same", "data/train.csv, line 2", re.compile("NAME A TREE")]
    )
    upload(page, "Upload test data", "test.csv", f"{header}Name a fish.,Cod\nAdd 2 and 3.,Five")
    expect(page.locator(".matches", has_text="1 leak").locator("td")).to_have_text(
        ["data/test.csv, line 3", "the same prompt", "data/train.csv, line 3", re.compile("Add 2 and 3")]
    )
    expect(page.locator(".tiles")).to_contain_text("Duplicates1Leaks1")
    choose(page, "Deduplicate", "true")
    expect(page.locator(".pager")).to_contain_text("of 1")
    press(page, "Train on this")
    is_checked(page)
    expect(page.locator(".tiles")).to_contain_text("Examples1Tokens")

    other = page.context.new_page()
    visit(other, app, "/data")
    enter(other, "Data", "chats.jsonl")
    expect(other.get_by_role("heading", name="Chat messages")).to_be_visible()
    for label, text, shown in (("Epochs", "7", "chats.jsonl"), ("Data", "data/test.csv", "data/test.csv")):
        enter(page, label, text)
        expect(page.locator(".code").first).to_contain_text(re.compile(f"(epochs|--dataset) {text}"))
        visit(other, app, "/data")
        holds(other, "Data", shown)
    press(other, "Previous form")
    holds(other, "Data", "chats.jsonl")


def test_an_evaluation_asks_for_columns_and_draws_the_fields_that_its_errors_name(page, app, trained):
    visit(page, app, "/run?name=runs/good")
    unfold(page, "Evaluate")
    expect(field(page, "Test data")).to_be_in_viewport()
    upload(page, "Upload", "test, final.csv", TICKETS)
    holds(page, "Test data", "data/test, final.csv")
    enter(page, "Metric", "judge")
    expect(field(page, "Judge url")).to_be_visible()
    enter(page, "Metric", "text")
    type_in(page, "Completion length", "2")
    expect(page.locator(".q-field--error .q-field__label")).to_have_text(["Prompt column", "Response column"])
    choose(page, "Prompt column", "Body text")
    choose(page, "Response column", "Team, assigned")
    type_in(page, "Records", "3")
    press(page, "Start the evaluation")
    expect(page.get_by_text("3 items. A bar is")).to_be_visible()


def test_an_export_takes_the_typed_name_starts_once_and_can_be_stopped(page, app, trained):
    visit(page, app, "/export?run=runs/good")
    type_in(page, "Save as", "chats.jsonl")
    page.get_by_role("button", name="Export").dispatch_event("click")  # as a tap, it leaves the focus
    expect(field(page, "Save as")).to_contain_text("“Save as” chats.jsonl is a file")
    type_in(page, "Save as", "runs")
    press(page, "Export")
    expect(field(page, "Save as")).to_contain_text("runs is where the app keeps other things")
    type_in(page, "Save as", "data/")
    composing = {"text": "出力", "selectionStart": 2, "selectionEnd": 2}
    page.context.new_cdp_session(page).send("Input.imeSetComposition", composing)
    press(page, "Export")
    expect(field(page, "Save as")).to_contain_text("data/出力 is where the app keeps other things")
    type_in(page, "Save as", "exports/typed")
    page.get_by_role("button", name="Export").dblclick()
    expect(page.locator(".notice").first).to_contain_text("That is fine")
    expect(page.locator(".code").first).to_contain_text("llmtune serve --model_name_or_path exports/typed")
    assert (app.folder / "runs/good/llmtune_ui/export/log.txt").read_text().count("Saved in") == 1
    weights = [
        AutoModelForCausalLM.from_pretrained(app.folder / name).state_dict()
        for name in ("exports/typed", "runs/good")
    ]
    torch.testing.assert_close(*weights)

    press(page, "Export")
    press(page, "Replace the export")
    expect(page.get_by_text("Exporting and checking")).to_be_visible()
    press(page, "Stop")
    expect(page.get_by_text("It was stopped before its end.")).to_be_visible()
    assert [path.name for path in (app.folder / "exports").iterdir()] == ["typed"]


def test_text_that_is_typed_before_the_page_has_connected_is_kept(page, app):
    load_form(page, app, {"model_name_or_path": "tiny", "dataset": "chats.jsonl", "num_train_epochs": 2})
    sockets = []
    (slow := page.context.new_page()).route_web_socket(re.compile(""), lambda socket: sockets.append(socket))
    slow.goto(f"{app.url}/new")
    type_in(slow, "Epochs", "")
    text_field(slow, "Epochs").press_sequentially("7.0123456789", delay=3)
    eventually(lambda: slow.title() and sockets)[-1].connect_to_server()
    is_checked(slow)
    holds(slow, "Epochs", "7.0123456789")
    expect(slow.locator(".code").first).to_contain_text("epochs 7.0123456789")
