"""Prints the manual's page of options, from the same descriptions as `llmtune --help`."""

import textwrap
from collections import defaultdict

from llmtune.apps.cli.help import USES, option_groups
from llmtune.core.config.aliases import ALIASES, CONVERTED, RENAMED
from llmtune.core.config.requests import INFERENCE_ALIASES

_OPENING = """\
# Options

```sh
llmtune --stage dpo --help
llmtune export --help
```

`--help` shows the options of one stage or command, and this page lists them all. `make docs` writes it from
the code. Training also takes the flags of `transformers.TrainingArguments`. An option that would have no
effect is refused."""


def reference() -> str:
    sections, training = [_OPENING], option_groups("train")
    for heading, options in training.items():
        lines = [f"| `--{name}` | {text} |" for name, text in options.items()]
        sections.append("\n".join([f"## {heading}\n\n| option | effect |\n|---|---|", *lines]))
    described = {option for options in training.values() for option in options.items()}
    for command in USES:
        taken = [option for options in option_groups(command).values() for option in options.items()]
        lines = [f"| `--{name}` | {text} |" for name, text in taken if (name, text) not in described]
        shared = ", ".join(f"`--{name}`" for name, text in taken if (name, text) in described)
        sections.append("\n".join([f"## llmtune {command}\n\n| option | effect |\n|---|---|", *lines]))
        sections.append(
            textwrap.fill(f"It also takes these options of training: {shared}.", 110, break_on_hyphens=False)
        )
    for heading, aliases in {
        "Other spellings": ALIASES | RENAMED | CONVERTED,
        "Other spellings in chat, predict and eval": INFERENCE_ALIASES,
    }.items():
        others = defaultdict(list)
        for other, name in aliases.items():
            others[name].append(f"`{other}`")
        rows = [f"| `--{name}` | {', '.join(others[name])} |" for name in sorted(others)]
        sections.append("\n".join([f"## {heading}\n\n| option | also |\n|---|---|", *rows]))
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(reference())
