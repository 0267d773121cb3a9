"""The `llmtune` command."""

import os
import sys
from collections.abc import Sequence
from importlib.metadata import version

from llmtune import api
from llmtune.cli import check
from llmtune.cli.arguments import read_arguments
from llmtune.cli.help import help_text
from llmtune.errors import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if not words or {"-h", "--help"} & set(words):
            print(help_text())
        elif words == ["--version"]:
            print(version("llmtune"))
        elif words[0] == "check":
            check.run(read_arguments(words[1:]))
        else:
            settings = read_arguments(words)
            if "callbacks" in settings:
                raise UsageError("There is no option --callbacks. They are given to llmtune.train in Python.")
            api.train(**settings)
    except UsageError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"llmtune: error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("llmtune: interrupted", file=sys.stderr)
        return 130
    return 0
