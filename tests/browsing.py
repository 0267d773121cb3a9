"""Does what a user of the web app does in a browser."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='ran'\"> ${1+1} {{ 7*7 }} `</script>"
# It holds a run back for as long as the file `slow` is there.
REWARD = """\
import pathlib, time

def length(completions, trainer_state, **_):
    if pathlib.Path("broken").exists() and trainer_state.global_step:
        raise KeyError("no such answer")
    time.sleep(3 * (trainer_state.global_step > 1 and pathlib.Path("slow").exists()))
    return [len(str(each)) for each in completions]
"""
GRPO = {
    "stage": "grpo",
    "model_name_or_path": "tiny",
    "dataset": "chats.jsonl",
    "reward_function": "reward.py:length",
}
GRPO |= {
    "max_steps": 40,
    "max_new_tokens": 4,
    "num_generations": 2,
    "per_device_train_batch_size": 2,
    "bf16": False,
}


def visit(page, app, path):
    page.goto(app.url + path)
    page.wait_for_function("window.did_handshake")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def text_field(page, label):
    return page.get_by_label(label, exact=True).and_(page.locator("input, textarea"))


def enter(page, label, value):
    text_field(page, label).fill(str(value))
    text_field(page, label).press("Enter")


def field(page, label):
    return page.locator(".q-field", has=page.get_by_text(label, exact=True))


def choose(page, label, option):
    field(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()
    menus_are_closed(page)


def pick(page, label, suggestion):
    press(page, f"Choose the {label.lower()}")
    page.locator(".q-menu").get_by_text(suggestion, exact=True).click()
    menus_are_closed(page)


def menus_are_closed(page):
    """A menu fades out, and meanwhile its items would be found beside the next menu's."""
    expect(page.locator(".q-menu")).to_have_count(0)


def unfold(page, title):
    press(page, f'Expand "{title}"')


def upload(page, button, name, text):
    with page.expect_file_chooser() as chooser:
        press(page, button)
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": text.encode()})


def load_form(page, app, settings):
    visit(page, app, "/new")
    with page.expect_navigation():
        upload(
            page, "Load YAML", "form.yaml", "".join(f"{name}: {value}\n" for name, value in settings.items())
        )
    is_checked(page)


def is_checked(page):
    expect(page.get_by_text("What llmtune has chosen")).to_be_visible()


def has_status(page, word):
    expect(page.locator(".titled .pill")).to_have_text(word)
