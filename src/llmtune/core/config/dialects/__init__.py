"""Reads the settings of tools whose defaults, and some of whose keys, mean something else than llmtune's."""

import logging
from collections.abc import Mapping
from typing import Any

from llmtune.core.config.dialects import axolotl, open_r1, swift
from llmtune.core.config.dialects.recipe import Recipe
from llmtune.core.config.recipes import without
from llmtune.errors import Refusals, UsageError

logger = logging.getLogger(__name__)

FORMAT = "recipe_format"
_DIALECTS = {"axolotl": axolotl, "ms-swift": swift, "open-r1": open_r1}
# In these tools' files, this deletes nothing. As a flag, it keeps its meaning.
_INERT = {"overwrite_output_dir": "the same command resumes. To replace the run, give it as a flag"}


def with_format(settings: Mapping[str, Any], named: str | None = None) -> dict[str, Any]:
    """Names the tool that a file is for. Call it before flags replace the keys that tell."""
    recognised = (name for name, dialect in _DIALECTS.items() if dialect.recognises(settings))
    tool = named or settings.get(FORMAT) or next(recognised, None)
    return without({**settings, FORMAT: tool}, _INERT) if tool else dict(settings)


def translate(settings: Mapping[str, Any], refusals: Refusals) -> dict[str, Any]:
    """Returns flags that give the same training. Keys that every tool shares are left as they are."""
    settings = dict(settings) if FORMAT in settings else with_format(settings)
    if (tool := settings.pop(FORMAT, None)) is None:
        return settings
    if str(tool) not in _DIALECTS:
        raise UsageError(f"--{FORMAT} cannot be {tool!r}. Choose from: {', '.join(_DIALECTS)}.")
    recipe = Recipe(settings, refusals)
    _DIALECTS[tool].read(recipe)
    recipe.drop_idle_schedules()
    implied = recipe.implied_flags()
    lines = "".join(f"\n  --{name} {value!r:.100}" for name, value in implied.items())
    logger.info("Reading the settings as those of %s. Its keys and defaults give:%s", tool, lines)
    return implied | recipe.keys
