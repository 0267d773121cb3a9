"""`llmtune check`: takes its own flags out of a training command's."""

from typing import Any

from llmtune.cli.printing import run_and_print
from llmtune.config.values import convert
from llmtune.errors import UsageError


def run(settings: dict[str, Any]) -> None:
    # Imported late, so that `llmtune --help` does not wait for torch.
    from llmtune.checking import check as workflow
    from llmtune.config.parse import parse_settings
    from llmtune.stages import find_stage

    dump = settings.pop("dump", None)
    if not isinstance(dump, str | None):
        raise UsageError("--dump takes one file name.")
    as_json, with_trial = (convert(name, settings.pop(name, False), bool) for name in ("json", "trial"))

    def work() -> dict[str, Any]:
        config = parse_settings(settings)
        return workflow.run(find_stage(config.stage), config, dump, with_trial)

    run_and_print(work, as_json)
