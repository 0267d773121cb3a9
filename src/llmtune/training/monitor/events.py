"""Tells the user's callbacks what happens, and carries their cancellation back to the loop."""

from collections.abc import Callable, Sequence
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llmtune.callbacks import Callback, Cancel, ParameterCounts, Status
from llmtune.distributed.mesh import mesh
from llmtune.errors import UsageError


class Events(TrainerCallback):
    def __init__(self, callbacks: Sequence[Callback | TrainerCallback]) -> None:
        for callback in callbacks:
            if not isinstance(callback, Callback | TrainerCallback):
                raise UsageError(
                    f"A callback must be an llmtune.Callback or a TrainerCallback object, not {callback!r}."
                )
        self._callbacks = [callback for callback in callbacks if isinstance(callback, Callback)]
        self.trainer_callbacks = [self, *(other for other in callbacks if not isinstance(other, Callback))]
        self.cancelled = False

    def status(self, status: Status) -> None:
        if self._tell(lambda callback: callback.on_status(status)):
            raise Cancel

    def parameters(self, counts: ParameterCounts) -> None:
        if self._tell(lambda callback: callback.on_parameters(counts)):
            raise Cancel

    def on_log(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **_: Any,
    ) -> None:
        metrics = {**logs, "step": state.global_step, "max_steps": state.max_steps}
        if "train_loss" in logs or not self._tell(lambda callback: callback.on_log(metrics)):
            return
        if state.global_step == 0:
            raise Cancel
        if state.global_step < state.max_steps:
            self.cancelled = control.should_training_stop = True
            control.should_save = args.save_strategy != "no"

    def _tell(self, call: Callable[[Callback], None]) -> bool:
        """Returns whether a callback cancelled on any rank, since all must stop together."""
        cancelled = False
        for callback in self._callbacks:
            try:
                call(callback)
            except Cancel:
                cancelled = True
        return bool(mesh.all_reduce_max(int(cancelled))) if self._callbacks else False
