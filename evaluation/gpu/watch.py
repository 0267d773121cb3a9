"""Watches a run of llmtune for a fast path that fell back, and for a wait for the GPU inside a step."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import TrainerCallback

from gpu.job import HAS_GPU
from llmtune.kernels import liger
from llmtune.kernels.attention import FLASH_ATTN, TORCH_FLASH
from llmtune.models.modules import decoder_layers

# Every fallback is announced by one of these.
_ANNOUNCERS = ("models.probe", "kernels.comparison", "generation.generator", "training.accumulation")


class Watch(TrainerCallback, logging.Handler):
    """Waits are sought from the forward pass of `step` to the end of its update."""

    def __init__(self, step: int = 2) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self.step, self.faults, self.paths = step, [], {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith(_ANNOUNCERS):
            self.faults.append(record.getMessage())

    @contextmanager
    def watching(self) -> Iterator[None]:
        root = logging.getLogger()
        root.addHandler(self)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", ".*synchronizing CUDA operation")
                yield
        finally:
            root.removeHandler(self)
            self._seek_waits(False)
        waits = {f"{each.filename}:{each.lineno}" for each in caught if "called a sync" in str(each.message)}
        self.faults += [f"The host waits for the GPU inside a step, at {place}." for place in sorted(waits)]

    def on_step_begin(self, _: object, state, *__: object, model, optimizer, **___: object) -> None:
        if state.global_step + 1 == self.step:
            self._hooks = [
                model.register_forward_pre_hook(lambda *_: self._seek_waits(torch.is_grad_enabled())),
                optimizer.optimizer.register_step_post_hook(lambda *_: self._seek_waits(False)),
            ]

    def on_step_end(self, _: object, state, *__: object, **___: object) -> None:
        if state.global_step == self.step:
            for hook in self._hooks:
                hook.remove()

    def on_train_end(self, *_: object, model, optimizer, **__: object) -> None:
        self.paths = {
            "attention": list(model.paths.kernels_used),
            "liger": list(model.paths.liger),
            "checkpointed_layers": sum(each.gradient_checkpointing for each in decoder_layers(model.lm)),
        }
        is_fast = {
            "packing": bool(model.paths.kernels),
            "the chunked head": bool(model.paths.chunked_head),
            "the fused optimizer": optimizer.defaults.get("fused"),
        }
        if HAS_GPU:
            is_fast["a flash kernel"] = set(model.paths.kernels_used) <= {FLASH_ATTN.name, TORCH_FLASH.name}
            is_fast["all of Liger's operators"] = set(model.paths.liger) == {
                liger.NORM,
                liger.ROPE,
                liger.SWIGLU,
            }
        self.faults += [f"The run did not use {path}." for path, is_used in is_fast.items() if not is_used]

    def _seek_waits(self, is_on: bool) -> None:
        if HAS_GPU:
            torch.cuda.set_sync_debug_mode("warn" if is_on else "default")
