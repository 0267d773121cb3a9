"""What `--json` does."""

import json
import sys
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout


def run_and_print(work: Callable[[], object], as_json: bool) -> None:
    """With `as_json`, the work's result is all that goes to the standard output."""
    from llmtune.distributed import ranks
    from llmtune.training import terminal

    with redirect_stdout(sys.stderr) if as_json else nullcontext(), terminal.showing_notices():
        result = work()
    if as_json and ranks.index() == 0:
        print(json.dumps(result, indent=2))
