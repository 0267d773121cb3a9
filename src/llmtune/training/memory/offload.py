"""Moves the inputs of checkpointed layers to the host, on a second stream, while the device computes."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class Offloader:
    """Serves one model. A layer's input leaves while the layer runs, and returns one layer ahead."""

    def __init__(self, pin_memory: bool) -> None:
        self._pin_memory = pin_memory
        self._latest: Callable[[], _Offloaded | None] = lambda: None  # weak, so that it ends with its graph

    def __call__(self, checkpoint: Callable[..., Any], layer: Any, states: Tensor, *args: Any) -> Any:
        """Runs `checkpoint(layer, states, *args)`, which saves only its arguments."""
        shape = states.shape

        def pack(tensor: Tensor) -> "Tensor | _Offloaded":
            return self._offload(tensor) if tensor.shape == shape else tensor

        with saved_tensors_hooks(pack, lambda saved: saved if isinstance(saved, Tensor) else saved.fetch()):
            return checkpoint(layer, states, *args)

    def _offload(self, tensor: Tensor) -> "_Offloaded":
        if previous := self._latest():
            previous.release()
        offloaded = _Offloaded(tensor.detach(), previous, self._pin_memory)
        self._latest = weakref.ref(offloaded)
        return offloaded


class _Offloaded:
    """The compute stream allocates and frees all device memory, and first waits for any copy that uses it."""

    def __init__(self, tensor: Tensor, previous: "_Offloaded | None", pin_memory: bool) -> None:
        self._previous, self._device = previous, tensor.device
        self._streams = torch.get_device_module(tensor.device)
        self._copied: Any = None
        self._on_device: Tensor | None = tensor
        self._on_host = torch.empty_like(tensor, device="cpu", pin_memory=pin_memory)
        self._copy(self._on_host, tensor)

    def release(self) -> None:
        self._wait()
        self._on_device = None

    def fetch(self) -> Tensor:
        tensor = self.prefetch()
        self.release()
        if self._previous:
            self._previous.prefetch()
        return tensor

    def prefetch(self) -> Tensor:
        if self._on_device is None:
            self._on_device = torch.empty_like(self._on_host, device=self._device)
            self._copy(self._on_device, self._on_host)
        return self._on_device

    def _copy(self, destination: Tensor, source: Tensor) -> None:
        stream = _copy_stream(self._device)
        stream.wait_stream(self._streams.current_stream(self._device))
        with self._streams.stream(stream):
            destination.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied:
            self._streams.current_stream(self._device).wait_event(self._copied)
        self._copied = None

    def __del__(self) -> None:
        self._wait()  # a pass that failed may leave a copy under way


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)
