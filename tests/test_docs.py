import re
import shlex

import pytest

from llmtune.cli.main import main
from llmtune.cli.reference import reference
from tiny import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples" / "README.md"])


def test_the_page_of_options_is_the_codes():
    assert (ROOT / "docs" / "options.md").read_text(encoding="utf-8") == reference() + "\n", "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def commands_in(page, model):
    text = (ROOT / page).read_text(encoding="utf-8")
    text = text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model)).replace("\\\n", " ")
    return [shlex.split(line)[1:] for line in text.splitlines() if re.match("llmtune (--|\\w+ --)", line)]


def test_the_first_commands_run_as_written_on_a_tiny_model(chat_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = commands_in("docs/getting-started.md", chat_model)
    in_readme = [words for words in commands_in("README.md", chat_model) if words[0] == "--stage"]
    assert len(in_readme) == 3 and all(words in commands for words in in_readme)
    for words in commands:
        short = ["--max_steps=1"] * (words[0] == "--stage") + ["--max_new_tokens=2"] * bool(
            {"ppo", "chat"} & {*words}
        )
        assert main([*words, *short]) == 0, capsys.readouterr().err
