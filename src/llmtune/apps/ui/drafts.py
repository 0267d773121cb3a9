"""Keeps what has been typed into a form."""

from dataclasses import dataclass
from pathlib import Path

from llmtune.apps.field_types import takes_text
from llmtune.apps.ui.settings import Settings, as_yaml, with_edit, without_defaults
from llmtune.core import atomic
from llmtune.core.config import dialects
from llmtune.core.config.aliases import ALIASES, RENAMED
from llmtune.core.config.yaml_files import read_mapping, read_settings
from llmtune.errors import Refusals, UsageError


@dataclass(frozen=True)
class Draft:
    file: Path

    @property
    def previous(self) -> "Draft":
        """Returns the form as it was before it was last replaced."""
        return Draft(self.file.with_suffix(".previous.yaml"))

    @property
    def changed(self) -> int:
        return self.file.stat().st_mtime_ns if self.file.exists() else 0

    def read(self) -> Settings:
        return read_mapping(self.file) if self.file.exists() else {}

    def save(self, settings: Settings) -> None:
        atomic.write(self.file, as_yaml(settings))

    def update(self, settings: Settings, name: str) -> None:
        """Saves one of a form's settings. Another tab may have changed the others since it was opened."""
        self.save(with_edit(self.read() or settings, settings, name))

    def replace(self, settings: Settings) -> None:
        if (current := self.read()) and current != settings:
            self.previous.save(current)
        self.save(settings)


def read_recipe(path: Path) -> Settings:
    """Reads a YAML file as a form's values."""
    loaded = dialects.translate(dialects.with_format(read_settings(path, takes_text)), refusals := Refusals())
    refusals.raise_any()
    names = {key: str(key).replace("-", "_") for key in loaded if loaded[key] is not None}
    settings = {(ALIASES | RENAMED).get(name, name): loaded[key] for key, name in names.items()}
    if "hub_token" in settings:
        raise UsageError(f"{path} has a token, which is not kept in a form. Set HF_TOKEN instead.")
    if len(settings) < len(names):
        raise UsageError(f"{path} gives one setting under two names.")
    is_saved_run = path.read_bytes().startswith(b"format_version:")
    return without_defaults(settings) if is_saved_run else settings
