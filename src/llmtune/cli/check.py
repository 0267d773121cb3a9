"""`llmtune check`: what a training command would train on, without loading weights."""

import json
from pathlib import Path
from typing import Any

from llmtune.errors import UsageError


def run(settings: dict[str, Any]) -> None:
    # Imported late, so that `llmtune --help` does not wait for torch.
    from llmtune.config.parse import parse_settings
    from llmtune.data.cache import to_examples
    from llmtune.engine import terminal
    from llmtune.engine.events import Events
    from llmtune.engine.launch import launch
    from llmtune.engine.plan import make_plan
    from llmtune.stages import find_stage

    dump = settings.pop("dump", None)
    if not isinstance(dump, str | None):
        raise UsageError("--dump takes one file name.")
    with terminal.showing_notices():
        config = parse_settings(settings)
        stage = find_stage(config.stage)
        plan = make_plan(stage, launch(stage, config, dry=True), Events([]))
    terminal.say(plan.samples())
    terminal.show_facts(plan.facts())
    if dump is None:
        return
    inputs = [Path(spec).resolve() for spec in (*config.dataset, *config.eval_dataset.values())]
    if Path(dump).resolve() in inputs:
        raise UsageError(f"--dump {dump} would overwrite the data. Choose another file.")
    try:
        with Path(dump).open("w", encoding="utf-8") as file:
            cached = (example for row in plan.data.train for example in to_examples([row]))
            for example in plan.data.stream.first_pass() if plan.data.stream else cached:
                for sequence in example.sequences:
                    line = {"row": example.row, "input_ids": sequence.ids, "labels": sequence.labels}
                    print(json.dumps(line), file=file)
    except OSError as error:
        raise UsageError(f"Cannot write --dump {dump}: {error.strerror}.") from None
