"""Keeps the files that users upload: data, a dataset_info.json that names data, and rewards in Python."""

import ast
from contextlib import suppress
from pathlib import Path

from llmtune.apps.ui.workspace import DATA, DATASET_INFO, REWARDS, Workspace
from llmtune.core import atomic
from llmtune.core.config.types import METRIC_NAMES
from llmtune.core.config.yaml_files import read_mapping
from llmtune.data.readers.file_names import KINDS, is_data
from llmtune.errors import UsageError


def name_for(file_name: str) -> str:
    """Returns where in the app's folder an upload belongs."""
    if not (folder := _folder_for(Path(file_name))):
        raise UsageError(
            f"{file_name} is no data file, dataset_info.json or reward file. "
            f"Its name must end in one of {', '.join(KINDS)} or .py."
        )
    return f"{folder}/{file_name}"


def listed(workspace: Workspace) -> list[str]:
    files = (
        (folder, path) for folder in (REWARDS, DATA) for path in sorted((workspace.root / folder).glob("*"))
    )
    return [
        f"{folder}/{path.name}" for folder, path in files if _folder_for(path) == folder and path.is_file()
    ]


def keep(workspace: Workspace, received: Path, name: str) -> None:
    """Moves a file to its name in one step. One that cannot be parsed replaces nothing."""
    if (target := _path(workspace, name)).is_dir():
        raise UsageError(f"{name} is a folder, which an upload does not replace. Rename one of them.")
    if name == DATASET_INFO:
        read_mapping(received)
    elif is_code(name):
        _functions_in(received)
    atomic.publish(received, target)
    workspace.forget()


def remove(workspace: Workspace, name: str) -> None:
    _path(workspace, name).unlink(missing_ok=True)
    workspace.forget()


def readers(workspace: Workspace, name: str) -> list[str]:
    """Lists the unfinished runs that name the file, or its entry in dataset_info.json."""
    entries = workspace.named_data().items()
    aliases = [repr(key) for key, entry in entries if name == DATASET_INFO or Path(name).name in str(entry)]
    return [
        run.name
        for run in workspace.runs()
        if run.status != "finished"
        and any(word in str(run.submitted_settings()) for word in (name, *aliases))
    ]


def is_code(name: str) -> bool:
    return name.endswith(".py")


def functions_in(workspace: Workspace, name: str) -> list[str]:
    """Lists a reward file's functions as FILE.py:NAME, without running it."""
    with suppress(UsageError, OSError):
        return [f"{name}:{function}" for function in _functions_in(workspace.inside(name))]
    return []


def reward_functions(workspace: Workspace) -> list[str]:
    files = filter(is_code, listed(workspace))
    return [*(function for name in files for function in functions_in(workspace, name)), *METRIC_NAMES]


def _functions_in(file: Path) -> list[str]:
    try:
        statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{file} is not valid Python: {error}.".replace("<unknown>, ", "")) from None
    functions = (node for node in statements if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return [function.name for function in functions if not function.name.startswith("_")]


def _folder_for(path: Path) -> str | None:
    if path.name.startswith("."):
        return None
    if is_code(path.name):
        return REWARDS
    return DATA if is_data(path) or path.name == Path(DATASET_INFO).name else None


def _path(workspace: Workspace, name: str) -> Path:
    """A link is itself replaced or removed, and not the file that it leads to."""
    return workspace.inside(Path(name).parent) / Path(name).name
