import json
import re
import shlex

import pytest

import llmtune
from llmtune.apps.cli.main import main
from llmtune.apps.cli.options_page import reference
from tiny import ROOT

PAGES = sorted(
    [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md", ROOT / "evaluation/README.md"]
)


def test_the_page_of_options_is_the_codes():
    assert (ROOT / "docs" / "options.md").read_text(encoding="utf-8") == reference() + "\n", "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks_in(text, languages):
    """Returns the language and the content of each code block."""
    return re.findall(rf"^```({languages})\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def commands_in(page, model):
    text = read_page(page).replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).replace("\\\n", " ")
    return [shlex.split(line)[1:] for line in text.splitlines() if re.match("llmtune (--|\\w+ --)", line)]


def shortened(words):
    """Limits a command to one step, and to two tokens unless it sets a length itself."""
    flags = ["--max_steps=1"] if words[0] == "--stage" and "--max_steps" not in words else []
    if {"ppo", "chat"} & {*words} and "--max_new_tokens" not in words:
        flags.append("--max_new_tokens=2")
    return [*words, *flags]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """The working directory has the examples, as the top of a clone does."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


def test_the_readme_trains_as_getting_started_does():
    in_readme = [words for words in commands_in("README.md", "model") if words[0] == "--stage"]
    commands = commands_in("docs/getting-started.md", "model")
    assert len(in_readme) == 3 and all(words in commands for words in in_readme)


@pytest.mark.parametrize(
    "guide", ["getting-started", "tickets", "preference-tuning", "reward-functions", "tools"]
)
@pytest.mark.slow
def test_a_guides_commands_run_as_written_on_a_tiny_model(guide, chat_model, clone, capsys):
    commands = commands_in(f"docs/{guide}.md", chat_model)
    assert len(commands) >= 2
    if guide == "preference-tuning":  # it starts from the first run of Getting started
        commands.insert(0, commands_in("docs/getting-started.md", chat_model)[0])
    for words in commands:
        if words[0] != "serve" and "gguf" not in words:  # the notebook's tests run those steps
            assert main(shortened(words)) == 0, capsys.readouterr().err


def test_the_guide_quotes_the_examples_reward_function():
    [(_, code)] = blocks_in(read_page("docs/reward-functions.md"), "python")
    assert code in read_page("examples/rewards.py")


def test_the_files_that_the_architecture_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.py)`", read_page("docs/architecture.md"))
    assert len(paths) > 15 and [path for path in paths if not (ROOT / "src/llmtune" / path).exists()] == []


STAGES_OF_SECTION = {
    "Data": ["sft"],
    "Chats": ["sft"],
    "Preferences": ["rm", "dpo"],
    "Thumbs up and down": ["kto"],
    "Prompts": ["ppo", "grpo"],
    "Documents": ["pt"],
    "The loss mask": ["sft"],
}
SUFFIXES = {"json": "json", "jsonl": "jsonl", "csv": "csv", "text": "txt"}


def data_samples():
    for section in re.split(r"^##? ", read_page("docs/data.md"), flags=re.MULTILINE):
        heading = section.partition("\n")[0]
        for number, (language, sample) in enumerate(blocks_in(section, "|".join(SUFFIXES))):
            for stage in STAGES_OF_SECTION[heading]:
                yield pytest.param(stage, SUFFIXES[language], sample, id=f"{heading}-{number}-{stage}")


@pytest.mark.parametrize(("stage", "suffix", "sample"), list(data_samples()))
@pytest.mark.usefixtures("no_worker")
def test_each_sample_on_the_data_page_passes_check(stage, suffix, sample, chat_model, clone, command):
    (clone / f"sample.{suffix}").write_text(sample, encoding="utf-8")
    flags = {"reward_function": "examples/rewards.py:brevity"} if stage in ("ppo", "grpo") else {}
    if '"tools"' in sample:
        flags["template"] = "chatml"
    printed = command("check", stage=stage, model=chat_model, dataset=f"sample.{suffix}", json=True, **flags)
    [report] = json.loads(printed.out)["data"]
    assert report["kept"] > 0 and report["dropped"] == 0 and not report["notes"]


def test_the_stages_of_the_manual_are_the_examples_and_run(chat_model, clone, capsys):
    quoted = [code for _, code in blocks_in(read_page("docs/adding-a-stage.md"), "python")]
    for name in ("focal_loss", "hinge_loss", "rloo"):
        assert read_page(f"examples/{name}.py").partition('"""\n')[2].lstrip() in quoted
    commands = commands_in("docs/adding-a-stage.md", chat_model)
    assert len(commands) == 3
    for words in commands:
        assert main(shortened(words)) == 0, capsys.readouterr().err


def test_the_python_pages_code_runs(chat_model, clone):
    names = {}
    for _, code in blocks_in(read_page("docs/python.md"), "python"):
        exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model)), names)
    assert names["run"].steps == 3 and isinstance(names["reply"], llmtune.Reply)
