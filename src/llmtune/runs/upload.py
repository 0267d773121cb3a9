"""Uploads a run or an export to the Hugging Face Hub."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi

from llmtune.config.model_options import HubOptions
from llmtune.config.yaml_files import EXPORT_RECORD, MANIFEST
from llmtune.errors import UsageError, first_line
from llmtune.models import value_head
from llmtune.models.loading.bases import KEPT_BASE

# These are deleted, or loaders would take the repository for the earlier upload. Its history keeps them.
_OF_AN_EARLIER_UPLOAD = [
    *("model*.safetensors*", "config.json", "adapter_model.*", "adapter_config.json", value_head.FILE),
    *(MANIFEST, EXPORT_RECORD, f"{KEPT_BASE}/*", "train_results.json", "trainer_state.json"),
]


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

    def send(self, names: Sequence[str]) -> str:
        """Sends these files and folders, and returns the repository's address."""
        patterns = [f"{name}/*" if (self._folder / name).is_dir() else name for name in names]
        with _blaming("The upload failed", f"All is saved in {self._folder}, which `hf upload` can send."):
            self._api.upload_folder(
                repo_id=self._repository.repo_id,
                folder_path=self._folder,
                revision=self._branch,
                allow_patterns=patterns,
                delete_patterns=_OF_AN_EARLIER_UPLOAD,
                commit_message="Upload from llmtune",
            )
        return str(self._repository)


@contextmanager
def _blaming(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client, its HTTP library and its storage layer each have their own
        raise UsageError(f"{what}: {first_line(error)}\n{remedy}") from None
