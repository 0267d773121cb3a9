"""Watches a run of llmtune for a fast path that fell back, and for a wait for the GPU inside a step."""

import logging
import re
import warnings
from collections.abc import Sequence

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import TrainerCallback

import llmtune
from harness.device import HAS_GPU

# llmtune warns of every fallback, so any other warning than these is a fault.
_HARMLESS_WARNINGS = (
    r"At step \d+, ",  # an alert about a metric, which random weights set off
    r"Using one of \d+ GPUs",
    "The critic starts from the policy",
)
# These are patterns for the `micro-batch` line of a run's summary.
_PATHS = {"packing": "^packed"}
_GPU_PATHS = {
    "a flash kernel in every layer": "with (flash-attn|torch's variable-length flash kernel);",
    **{f"Liger's {operator}": f"Liger's [^;]*{operator}" for operator in ("RMSNorm", "RoPE", "SwiGLU")},
}


class Watch(TrainerCallback, logging.Handler):
    """Looks for waits from the forward pass of `step` to the end of its update."""

    def __init__(self, step: int = 2) -> None:
        logging.Handler.__init__(self, logging.WARNING)
        self._step, self._events = step, set()
        self.faults, self.paths = [], ""

    def train(self, callbacks: Sequence[TrainerCallback], **flags: object) -> llmtune.TrainResult:
        """Runs `llmtune.train`, and fills in `faults` and `paths`."""
        logger = logging.getLogger("llmtune")
        logger.addHandler(self)
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.filterwarnings("always", ".*synchronizing CUDA operation")
                run = llmtune.train(callbacks=[*callbacks, self], **flags)
        finally:
            logger.removeHandler(self)
            _warn_of_waits(False)

        waits = {f"{wait.filename}:{wait.lineno}" for wait in caught if "called a sync" in str(wait.message)}
        self.faults += [f"The host waits for the GPU inside a step, at {line}." for line in sorted(waits)]
        if self._events != {"forward", "update"}:
            self.faults.append(f"The watch did not see the forward pass and the update of step {self._step}.")
        model_card = (run.output_dir / "README.md").read_text(encoding="utf-8")
        self.paths = re.search("^micro-batch: (.*)", model_card, re.MULTILINE)[1]
        for name, pattern in (_PATHS | _GPU_PATHS if HAS_GPU else _PATHS).items():
            if not re.search(pattern, self.paths):
                self.faults.append(f"The run did not use {name}.")
        return run

    def emit(self, record: logging.LogRecord) -> None:
        if not any(re.match(pattern, record.getMessage()) for pattern in _HARMLESS_WARNINGS):
            self.faults.append(record.getMessage())

    def on_step_begin(self, _: object, state, *__: object, model, **___: object) -> None:
        if state.global_step + 1 == self._step:
            self._hooks = [
                model.register_forward_pre_hook(self._before_forward),
                register_optimizer_step_post_hook(self._after_update),
            ]

    def on_step_end(self, _: object, state, *__: object, **___: object) -> None:
        if state.global_step == self._step:
            for hook in self._hooks:
                hook.remove()

    def _before_forward(self, *_: object) -> None:
        if torch.is_grad_enabled():  # a rollout and a reference's scores may wait
            self._events.add("forward")
        _warn_of_waits(torch.is_grad_enabled())

    def _after_update(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        _warn_of_waits(False)
        self._events.add("update")
        if not optimizer.defaults.get("fused"):
            self.faults.append("The run did not use the fused optimizer.")


def _warn_of_waits(is_on: bool) -> None:
    if HAS_GPU:
        torch.cuda.set_sync_debug_mode("warn" if is_on else "default")
