"""Tells whether a model is still the one that a run started from, without reading all of it."""

import hashlib
from collections.abc import Iterator
from pathlib import Path

from llmtune.models.adapters import base_weights
from llmtune.models.source import Location, ModelSource

_FILES = ("config.json", "*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
# Training changes nearly every number in a tensor, so evenly spaced samples show it.
_SAMPLES, _SAMPLE_BYTES = 256, 4096


def fingerprint(source: ModelSource) -> str:
    digest = hashlib.sha256()
    if source.in_memory is not None:
        for weight in base_weights(source.in_memory).values():
            digest.update(str(weight.flatten()[:8].tolist()).encode())
        return digest.hexdigest()
    for location in filter(None, (source.base, source.adapter)):
        for sample in _samples(location):
            digest.update(sample)
    return digest.hexdigest()


def _samples(location: Location) -> Iterator[bytes]:
    if location.revision:
        yield location.revision.encode()
        return
    for path in (path for pattern in _FILES for path in sorted(Path(location.name).glob(pattern))):
        size = path.stat().st_size
        with path.open("rb") as file:
            for start in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(start)
                yield file.read(_SAMPLE_BYTES)
