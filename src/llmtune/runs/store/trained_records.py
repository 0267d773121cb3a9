"""Keeps hashes of each record that a model was trained on, so that `eval` needs no training file."""

from array import array
from collections.abc import Iterable
from pathlib import Path

import numpy
from numpy.typing import NDArray

from llmtune.core.file_names import EXPORT_RECORD, MANIFEST, TRAINED_RECORDS
from llmtune.data.examples import Example
from llmtune.errors import UsageError, first_line
from llmtune.models.loading.locations import find_file
from llmtune.models.loading.source import ModelSource


class TrainedRecords:
    def __init__(self) -> None:
        self._keys = array("Q")  # a record's, and then its prompt's
        self.is_complete = True  # otherwise a count would be too low, so none is saved or shown

    def __bool__(self) -> bool:
        return bool(self._keys)

    def add(self, examples: Iterable[Example]) -> None:
        for example in examples:
            for key, prompt_key, key_without_system in example.record_keys:
                self._keys.extend([key, prompt_key])
                if key_without_system != key:  # evaluation data often lacks the system prompt
                    self._keys.extend([key_without_system, 0])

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
        """A checkpoint's account also covers the runs before it."""
        self.is_complete = (checkpoint / TRAINED_RECORDS).is_file()
        self.add_saved(checkpoint)

    def add_model(self, source: ModelSource) -> None:
        """Exports, uploads, runs of earlier releases and models in memory have no account."""
        self.is_complete &= source.in_memory is None
        for location in filter(None, (source.origin, *(adapter.at for adapter in source.adapters))):
            if Path(location.name, TRAINED_RECORDS).is_file():
                self.add_saved(Path(location.name))
            elif any(find_file(location, name, source.options) for name in (MANIFEST, EXPORT_RECORD)):
                self.is_complete = False

    def distinct(self) -> NDArray[numpy.uint64]:
        """Returns each pair of keys once, as [pairs, 2]."""
        keys = numpy.array(self._keys, numpy.uint64).reshape(-1, 2)
        return numpy.unique(keys, axis=0)

    def save(self, folder: Path) -> None:
        keys = self.distinct()
        if self.is_complete:
            numpy.save(folder / TRAINED_RECORDS, keys)
        self._keys = array("Q", keys.tobytes())
