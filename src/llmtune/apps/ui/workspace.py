"""Knows the app's folder: what is in it, and that nothing outside it is read or written."""

import hashlib
import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmtune.apps.ui import jobs
from llmtune.apps.ui.drafts import Draft
from llmtune.apps.ui.reward_models import is_reward_model
from llmtune.apps.ui.run_state import Run, is_run_or_job, read_run
from llmtune.core.config.yaml_files import SAMPLES, read_mapping
from llmtune.core.file_names import EXPORT_RECORD, MANIFEST, SWEEP
from llmtune.data.images.decoding import as_png, decode
from llmtune.data.readers.file_names import is_data
from llmtune.errors import UsageError
from llmtune.runs.store import lock

DATA, REWARDS, RUNS, EXPORTS = "data", "rewards", "runs", "exports"
DATASET_INFO = f"{DATA}/dataset_info.json"  # where training looks for it
_LONGEST_NAME = 230  # of the 255 bytes that file systems allow, a staged copy's name needs the rest
_PATIENCE = 20  # a scan holds for this many times as long as it took, so that a huge folder costs little


@dataclass
class Contents:
    """Each list has names within the folder."""

    runs: list[str] = field(default_factory=list)
    data: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    reward_models: list[str] = field(default_factory=list)
    exports: list[str] = field(default_factory=list)
    sweeps: list[str] = field(default_factory=list)


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root, self._contents, self._holds_until = root.resolve(), Contents(), 0.0

    def inside(self, name: str | Path) -> Path:
        """Resolves a name, and refuses one that leads out of the folder, by `..` or by a link."""
        with suppress(OSError, ValueError, RuntimeError):
            if (path := (self.root / Path(name).expanduser()).resolve()).is_relative_to(self.root):
                return path
        raise UsageError(f"{name} is not inside the app's folder, {self.root}.")

    def contents(self) -> Contents:
        if (began := time.monotonic()) >= self._holds_until:
            self._contents = self._scan()
            self._holds_until = began + _PATIENCE * (time.monotonic() - began)
        return self._contents

    def forget(self) -> None:
        self._holds_until = 0.0

    def run(self, name: str) -> Run:
        path = self.inside(name)
        if not (run := read_run(path, path.relative_to(self.root).as_posix())):
            raise UsageError(f"There is no run {name} in {self.root}.")
        return run

    def runs(self) -> list[Run]:
        """Returns the runs, the newest first."""
        found = (read_run(self.root / name, name) for name in self.contents().runs)
        return sorted(filter(None, found), key=lambda run: -run.changed)

    def gives_scores(self, name: str) -> bool:
        return is_reward_model(list(filter(self._contains, (self.root / name).glob("*"))))

    def has_training_run(self) -> bool:
        return any(lock.is_held(self.root / name) for name in self.contents().runs)

    def unused(self, name: str) -> str:
        """Returns the name, with a number if it is taken."""
        path = Path(name)
        stem, dot, suffix = path.name.partition(".")
        numbered = (path.with_name(f"{stem}-{number}{dot}{suffix}") for number in itertools.count(2))
        candidates = itertools.chain([path], numbered)
        return next(path for path in candidates if not os.path.lexists(self.root / path)).as_posix()

    def output_folder(self, flag: str, name: str, is_earlier_result: Callable[[Path], bool]) -> Path:
        """Refuses to save where that would mix a result with other files."""
        path = self.inside(name)
        parts = path.relative_to(self.root).parts
        folders = [self.root.joinpath(*parts[: end + 1]) for end in range(len(parts))]
        if parts in ((), (RUNS,), (EXPORTS,)) or parts[0] in (DATA, REWARDS):
            problem = "is where the app keeps other things"
        elif any(part.startswith(".") for part in parts):
            problem = "is hidden, so the app would not list it"
        elif any(len(os.fsencode(part)) > _LONGEST_NAME for part in parts):
            problem = "is too long"
        elif any(folder.is_file() for folder in folders):
            problem = "is a file" if path.is_file() else "has a file in its path"
        elif any(is_run_or_job(folder) or is_export(folder) for folder in folders[:-1]):
            problem = "is inside a run or an export"
        elif any(path.glob("*")) and not is_earlier_result(path):
            problem = "holds other files"
        else:
            return path
        raise UsageError(f"--{flag} {name} {problem}. Name a new folder.")

    def named_data(self) -> dict[str, Any]:
        """Returns the entries of dataset_info.json. A check reports one that cannot be read."""
        with suppress(UsageError):
            return read_mapping(self.inside(DATASET_INFO))
        return {}

    def data_names(self) -> list[str]:
        return [*self.named_data(), *self.contents().data]

    def add_image(self, content: bytes, file_name: str) -> str:
        """Keeps an uploaded image, and returns its path from the data folder."""
        png = as_png(decode(content, file_name))
        name = f"images/{hashlib.sha256(png).hexdigest()[:16]}.png"
        (file := self.inside(f"{DATA}/{name}")).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(png)
        return name

    def add_samples(self) -> list[str]:
        """Copies the sample data in, but never over a file that is there."""
        names = {f"{DATA}/samples/{sample.name}": sample for sample in sorted(SAMPLES.iterdir())}
        self.inside(f"{DATA}/samples").mkdir(parents=True, exist_ok=True)
        for name, sample in names.items():
            if not self.inside(name).exists():
                shutil.copyfile(sample, self.inside(name))
        self.forget()
        return list(names)

    def draft(self, name: str = "draft") -> Draft:
        """By default, it is the form for a new run."""
        return Draft(self.inside(f".{jobs.FOLDER}/{name}.yaml"))

    def _scan(self) -> Contents:
        found = Contents()
        for folder, children, names in self._walk():
            name = folder.relative_to(self.root).as_posix()
            if (MANIFEST in names or jobs.FOLDER in children) and is_run_or_job(folder):
                found.runs.append(name)
                children[:] = [
                    child for child in children if not child.startswith(("checkpoint-", "llmtune_", "base"))
                ]
            elif SWEEP in names:
                found.sweeps.append(name)
            elif EXPORT_RECORD in names:
                found.exports.append(name)
            elif {"config.json", "adapter_config.json"} & {*names} and any(map(_is_weights, names)):
                (found.reward_models if self.gives_scores(name) else found.models).append(name)
            else:
                paths = (folder / file for file in sorted(names) if not file.startswith("."))
                data_files = filter(self._contains, filter(is_data, paths))
                found.data += [path.relative_to(self.root).as_posix() for path in data_files]
        return found

    def _contains(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self.root)

    def _walk(self) -> Iterator[tuple[Path, list[str], list[str]]]:
        for parent, children, names in os.walk(self.root):
            is_environment = "pyvenv.cfg" in names
            children[:] = [] if is_environment else sorted(child for child in children if child[0] != ".")
            yield Path(parent), children, names


def is_export(folder: Path) -> bool:
    return (folder / EXPORT_RECORD).exists()


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))
