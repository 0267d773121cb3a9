"""Tells data files by their names."""

import re
from pathlib import Path

KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "table"),
    **dict.fromkeys((".txt", ".md"), "text"),
    ".xlsx": "workbook",
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_NOT_DATA = re.compile(r"(readme|licen[sc]e)(\..*)?|(dataset_infos?|configuration)\.json", re.IGNORECASE)


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_data(path: Path) -> bool:
    return suffix_of(path) in KINDS and not _NOT_DATA.fullmatch(path.name)
