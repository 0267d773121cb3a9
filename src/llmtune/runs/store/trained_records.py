"""Keeps two hashes of each record that a model was trained on, so that `eval` needs no training file."""

from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy
from numpy.typing import NDArray

from llmtune.core.file_names import TRAINED_RECORDS
from llmtune.data.examples import Example
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.source import ModelSource


class TrainedRecords:
    def __init__(self) -> None:
        self._keys = array("Q")  # a record's, and then its prompt's
        self._is_complete = True

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, examples: Iterable[Example]) -> None:
        self._keys.extend(key for example in examples for keys in example.record_keys for key in keys)

    def add_saved(self, folder: Path) -> None:
        """Adds the records of a run or a checkpoint. Any other model has none."""
        if (file := folder / TRAINED_RECORDS).is_file():
            try:
                self._keys.frombytes(numpy.load(file).astype(numpy.uint64).tobytes())
            except (OSError, ValueError, EOFError) as error:
                raise UsageError(
                    f"{file} is damaged: {first_line(error)}. Restore it, or delete it."
                ) from None

    def resume(self, checkpoint: Path) -> None:
        """If the checkpoint has no account of the earlier steps, none is saved, as it would count too few."""
        self._is_complete = (checkpoint / TRAINED_RECORDS).is_file()
        self.add_saved(checkpoint)

    def add_model(self, source: ModelSource) -> None:
        for location in filter(None, (source.origin, *(adapter.at for adapter in source.adapters))):
            self.add_saved(Path(location.name))

    def distinct(self) -> NDArray[numpy.uint64]:
        """Returns the keys of each record once, as [records, 2]."""
        keys = numpy.array(self._keys, numpy.uint64).reshape(-1, 2)
        return keys[numpy.unique(keys[:, 0], return_index=True)[1]]

    def save(self, folder: Path) -> None:
        keys = self.distinct()
        if self._is_complete:
            numpy.save(folder / TRAINED_RECORDS, keys)
        self._keys = array("Q", keys.tobytes())
