"""Chooses the chat template and puts it on the tokenizer, which is saved with the run."""

from pathlib import Path

from transformers import PreTrainedTokenizerBase

from llmtune.data.tokens import opening_ids
from llmtune.errors import UsageError, did_you_mean

FALLBACK = "default"

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the folder inside the package; a checkout has it at the top.
FOLDER = _PACKAGE / "templates" if (_PACKAGE / "templates").is_dir() else _PACKAGE.parents[1] / "templates"


def built_in_names() -> list[str]:
    return sorted(path.stem for path in FOLDER.glob("*.jinja"))


def install_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> str:
    """Returns the choice in words."""
    if choice is None and tokenizer.chat_template:
        return "the model's own"
    name, names = choice or FALLBACK, built_in_names()
    if name in names:
        # Servers add no special tokens to a rendered chat, so the template must write the model's BOS.
        opening = tokenizer.decode(opening_ids(tokenizer))
        tokenizer.chat_template = opening + (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
        return name if choice else f"{name}, because the model has none of its own"
    try:
        tokenizer.chat_template = Path(name).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise UsageError(
            f"--template {name} is neither a readable Jinja file nor one of: {', '.join(names)}."
            f"{did_you_mean(name, names)} Without the flag, the model's own template is used."
        ) from None
    return name
