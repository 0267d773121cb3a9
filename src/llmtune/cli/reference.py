"""Prints the manual's page of options, from the same descriptions as `llmtune --help`."""

from collections import defaultdict

from llmtune.cli.help import option_groups
from llmtune.config.requests import SPELLINGS
from llmtune.config.spellings import ALIASES, CONVERTED, RENAMED

_OPENING = """\
# Options

`make docs` writes this page from the code. Training also takes the flags of `transformers.TrainingArguments`.
An option that would have no effect is refused."""


def reference() -> str:
    sections = [_OPENING]
    for heading, options in option_groups().items():
        rows = [f"| `--{name}` | {text} |" for name, text in options.items()]
        sections.append("\n".join([f"## {heading}\n\n| option | effect |\n|---|---|", *rows]))
    for heading, spellings in {
        "Other spellings": ALIASES | RENAMED | CONVERTED,
        "Other spellings in chat, predict and eval": SPELLINGS,
    }.items():
        others = defaultdict(list)
        for other, name in spellings.items():
            others[name].append(f"`{other}`")
        rows = [f"| `--{name}` | {', '.join(others[name])} |" for name in sorted(others)]
        sections.append("\n".join([f"## {heading}\n\n| option | also |\n|---|---|", *rows]))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(reference())
