"""Tokenized data on disk, under a key of everything that it was made from."""

import hashlib
import itertools
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import datasets
import pyarrow
import transformers
from datasets.fingerprint import Hasher
from transformers import PreTrainedTokenizerBase

from llmtune.data.files import Record
from llmtune.data.report import Report
from llmtune.data.sequences import Encoder, Example, TokenSequence
from llmtune.data.sources import Source
from llmtune.errors import UsageError

SCHEMA = pyarrow.schema(
    {
        "row": pyarrow.int64(),
        "length": pyarrow.int64(),
        "ids": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "extras": pyarrow.large_string(),
    }
)
_EXAMPLES_PER_WRITE = 256


def to_examples(rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    return [
        Example(row["row"], list(map(TokenSequence, row["ids"], row["trained"])), json.loads(row["extras"]))
        for row in rows
    ]


class Cache:
    def __init__(
        self, encoder: Encoder, tokenizer: PreTrainedTokenizerBase, folder: str | None, refresh: bool
    ) -> None:
        self._encoder, self._refresh = encoder, refresh
        self._folder = Path(folder or datasets.config.HF_DATASETS_CACHE) / "llmtune"
        self._recipe = [type(encoder).__name__, encoder.settings, _describe(tokenizer), _code_version()]

    def load(self, source: Source, max_rows: int | None = None) -> tuple[datasets.Dataset, Report]:
        """The source's examples, mapped from disk; they are made first if the cache lacks them."""
        ingredients = json.dumps([*self._recipe, source.name, source.fingerprint(), max_rows])
        table = self._folder / f"{hashlib.sha256(ingredients.encode()).hexdigest()[:32]}.arrow"
        account = table.with_suffix(".json")
        if self._refresh or not (table.is_file() and account.is_file()):
            # Renamed only when whole, so that a killed or concurrent run never reads half a file.
            scratch = self._folder / f"{uuid.uuid4().hex}.partial"
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                report = self._write(source, max_rows, scratch)
                scratch.replace(table)
                scratch.write_text(report.model_dump_json(), encoding="utf-8")
                scratch.replace(account)
            except OSError as error:
                raise UsageError(f"Cannot write the data cache: {error}. Set --cache_dir.") from None
            finally:
                if scratch.exists():
                    scratch.unlink()
        return datasets.Dataset.from_file(str(table)), Report.model_validate_json(account.read_bytes())

    def _write(self, source: Source, max_rows: int | None, path: Path) -> Report:
        report = Report(name=source.name)

        def counted() -> Iterator[Record]:
            for record in itertools.islice(source.records(self._encoder.by_line), max_rows):
                report.rows += 1
                yield record

        examples = self._encoder.encode(counted(), report)
        with pyarrow.ipc.new_stream(str(path), SCHEMA) as writer:
            while batch := list(itertools.islice(examples, _EXAMPLES_PER_WRITE)):
                rows = [_tally(example, report) for example in batch]
                writer.write_batch(pyarrow.RecordBatch.from_pylist(rows, SCHEMA))
        if not report.examples:
            reason = f"Nothing is left of {source.name}." if report.rows else f"{source.name} has no rows."
            raise UsageError("\n".join([reason, *report.warnings()]))
        return report


def _tally(example: Example, report: Report) -> dict[str, Any]:
    report.examples += 1
    report.tokens += example.tokens
    report.targets += example.targets
    report.longest = max(report.longest, *(len(sequence.ids) for sequence in example.sequences))
    return {
        "row": example.row,
        "length": example.tokens,
        "ids": [sequence.ids for sequence in example.sequences],
        "trained": [sequence.trained for sequence in example.sequences],
        "extras": json.dumps(example.extras, default=str),
    }


def _describe(tokenizer: PreTrainedTokenizerBase) -> list[Any]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        # Truncation and padding are leftovers of the last call, and ours use neither.
        rules = {**json.loads(backend.to_str()), "truncation": None, "padding": None}
        vocabulary = hashlib.sha256(json.dumps(rules).encode()).hexdigest()
    else:
        vocabulary = Hasher.hash(tokenizer)
    switches = [
        getattr(tokenizer, name, None) for name in ("split_special_tokens", "sanitize_control_tokens")
    ]
    return [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map, switches]


def _code_version() -> list[str]:
    """A fix in the code that makes examples must not be hidden by examples made before it."""
    code = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
    return [hashlib.sha256(code).hexdigest(), transformers.__version__]
