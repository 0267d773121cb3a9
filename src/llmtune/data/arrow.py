"""Examples as the rows of an Arrow table, and back."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import datasets
import pyarrow

from llmtune.data.sequences import Example, TokenSequence

SCHEMA = pyarrow.schema(
    {
        "row": pyarrow.int64(),
        "length": pyarrow.int64(),
        "ids": pyarrow.list_(pyarrow.list_(pyarrow.int32())),
        "trained": pyarrow.list_(pyarrow.list_(pyarrow.bool_())),
        "extras": pyarrow.large_string(),
    }
)


def to_examples(rows: Sequence[Mapping[str, Any]]) -> list[Example]:
    return [
        Example(row["row"], list(map(TokenSequence, row["ids"], row["trained"])), json.loads(row["extras"]))
        for row in rows
    ]


def to_dataset(examples: Sequence[Example]) -> datasets.Dataset:
    return datasets.Dataset(pyarrow.Table.from_batches([to_batch(examples)]))


def to_batch(examples: Sequence[Example]) -> pyarrow.RecordBatch:
    rows = [
        {
            "row": example.row,
            "length": example.tokens,
            "ids": [sequence.ids for sequence in example.sequences],
            "trained": [sequence.trained for sequence in example.sequences],
            "extras": json.dumps(example.extras, default=str),
        }
        for example in examples
    ]
    return pyarrow.RecordBatch.from_pylist(rows, SCHEMA)
