"""Uploads a run or an export to the Hugging Face Hub."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi

from llmtune.core.config.model_options import HubOptions
from llmtune.core.config.yaml_files import as_manifest, read_mapping
from llmtune.core.file_names import DIGESTS, EXPORT_RECORD, KEPT_BASE, MANIFEST, TRAINER_STATE, VALUE_HEAD
from llmtune.core.redaction import shapes_text
from llmtune.errors import UsageError, first_line

# These are deleted, or loaders would take the repository for the earlier upload. Its history keeps them.
_OF_AN_EARLIER_UPLOAD = [
    *("model*.safetensors*", "config.json", "adapter_model.*", "adapter_config.json", VALUE_HEAD),
    *(MANIFEST, EXPORT_RECORD, f"{KEPT_BASE}/*", "train_results.json", TRAINER_STATE),
]
_WITH_PATHS = (MANIFEST, "adapter_config.json", TRAINER_STATE, DIGESTS, EXPORT_RECORD)
_OF_ONE_MACHINE = ("output_dir", "cache_dir", "logging_dir", "dataset_dir")


class Upload:
    """The repository is made at once, so that a wrong token shows before the work and not after it."""

    def __init__(self, folder: Path, options: HubOptions, token: str | None) -> None:
        self._folder, self._api, self._branch = folder, HfApi(token=token), options.hub_revision
        name = options.hub_model_id or folder.name
        with _blaming(
            f"Cannot create {name} on the Hub", "Check --hub_model_id, and that HF_TOKEN may write."
        ):
            self._repository = self._api.create_repo(name, private=options.hub_private_repo, exist_ok=True)
            if self._branch:
                self._api.create_branch(self._repository.repo_id, branch=self._branch, exist_ok=True)

    def send(self, paths: Sequence[Path]) -> str:
        """Sends these files and folders, and returns the repository's address."""
        remedy = f"All is saved in {self._folder}, which `hf upload` can send."
        with without_local_paths(paths) as folder, _blaming("The upload failed", remedy):
            self._api.upload_folder(
                repo_id=self._repository.repo_id,
                folder_path=folder,
                revision=self._branch,
                delete_patterns=_OF_AN_EARLIER_UPLOAD,
                commit_message="Upload from llmtune",
            )
        return str(self._repository)


@contextmanager
def without_local_paths(paths: Sequence[Path]) -> Iterator[Path]:
    """Yields a folder of links to these files and folders. A file that names local paths is rewritten."""
    with tempfile.TemporaryDirectory(prefix="llmtune-upload-") as folder:
        for path in paths:
            for file in sorted(path.glob("*")) if path.is_dir() else [path]:
                target = Path(folder, file.relative_to(path.parent))
                target.parent.mkdir(exist_ok=True)
                if file.name not in _WITH_PATHS:
                    target.symlink_to(file)
                elif file.name == MANIFEST:
                    target.write_text(as_manifest(_public(read_mapping(file))), encoding="utf-8")
                else:
                    target.write_text(json.dumps(_public(json.loads(file.read_bytes())), indent=2))
        yield Path(folder)


def _public(value: Any) -> Any:
    """Leaves only the last name of a path. With ./ before it, no loader takes that for a model of the Hub."""
    if isinstance(value, dict):
        return {
            key: item if shapes_text(key) else _public(item)
            for key, item in value.items()
            if key not in _OF_ONE_MACHINE
        }
    if isinstance(value, list):
        return list(map(_public, value))
    return f"./{Path(value).name}" if isinstance(value, str) and Path(value).is_absolute() else value


@contextmanager
def _blaming(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and its storage layer each have their own
        raise UsageError(f"{what}: {first_line(error)}\n{remedy}") from None
