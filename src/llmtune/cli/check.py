"""`llmtune check`: takes its own flags out of a training command's."""

import json
import sys
from contextlib import nullcontext, redirect_stdout
from typing import Any

from llmtune.config.values import convert
from llmtune.errors import UsageError


def run(settings: dict[str, Any]) -> None:
    # Imported late, so that `llmtune --help` does not wait for torch.
    from llmtune.checking import workflow
    from llmtune.config.parse import parse_settings
    from llmtune.engine import terminal
    from llmtune.stages import find_stage

    dump = settings.pop("dump", None)
    if not isinstance(dump, str | None):
        raise UsageError("--dump takes one file name.")
    as_json, with_trial = (convert(name, settings.pop(name, False), bool) for name in ("json", "trial"))
    with redirect_stdout(sys.stderr) if as_json else nullcontext(), terminal.showing_notices():
        config = parse_settings(settings)
        found = workflow.run(find_stage(config.stage), config, dump, with_trial)
    if as_json:
        print(json.dumps(found, indent=2))
