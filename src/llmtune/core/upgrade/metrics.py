"""Upgrades the metrics in a run's logs, results and evaluations."""

import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from llmtune.core.config.yaml_files import read_mapping
from llmtune.core.file_names import MANIFEST
from llmtune.core.upgrade.settings import current_metric_name

_NUMBERED_REWARD = re.compile(r"(eval_(.+_)?)?reward_\d+")


def metrics_upgrade(folder: Path) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Returns a function that upgrades any mapping of metrics that this run or checkpoint stores."""
    run = read_mapping(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}
    if run.get("format_version") not in (1, 2):
        return dict
    current_name = functools.cache(functools.partial(current_metric_name, run=run))

    def upgrade(metrics: Mapping[str, Any]) -> dict[str, Any]:
        # Version 2 logged each of several rewards twice: by its number and by its name.
        has_names = any("rewards/" in name for name in metrics)
        return {
            current_name(name): value
            for name, value in metrics.items()
            if not (has_names and _NUMBERED_REWARD.fullmatch(name))
        }

    return upgrade
