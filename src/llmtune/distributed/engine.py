"""Runs the backward pass and the update through accelerate, on one device or under DDP."""

import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import GradientAccumulationPlugin
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from transformers import TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config
from transformers.optimization import GreedyLR

from llmtune.distributed.fsdp_weights import FsdpLayout
from llmtune.errors import UsageError

Model = TypeVar("Model", bound=nn.Module)

_DDP_FLAGS = ("find_unused_parameters", "bucket_cap_mb", "broadcast_buffers", "static_graph")
_DDP_DEFAULTS = {
    "find_unused_parameters": True,  # a rank's micro-batches may leave an expert or the lm_head unused
    "gradient_as_bucket_view": True,  # or every gradient would be held twice
}


@dataclass(frozen=True)
class Workload(Generic[Model]):
    """Describes what an engine trains."""

    model: Model
    frozen: Sequence[nn.Module]  # the models that run beside it
    dtype: torch.dtype  # that they compute in
    fsdp: FsdpLayout | None
    layers: Sequence[nn.Module]  # FSDP's units
    external_weights: Sequence[nn.Parameter]  # read outside their own module, which ZeRO-3 must be told
    steps: int
    make_optimizer: Callable[[nn.Module], Optimizer]
    make_scheduler: Callable[[Optimizer], LRScheduler]


class Engine(Generic[Model]):
    """`wrapped` is `model` inside whatever exchanges the gradients. Subclasses shard the training state."""

    is_sharded: ClassVar = False

    def __init__(self, args: TrainingArguments, workload: Workload[Model]) -> None:
        self.args, self._overflow = args, torch.tensor(False)
        self.model = self._adopt(workload)
        self.accelerator = _start_accelerator(args)
        self.wrapped, self.optimizer, self.scheduler = self._prepare(workload)
        # A gradient must stay in DDP's bucket to save memory. An expert that no token reaches must have none.
        is_ddp = isinstance(self.wrapped, DistributedDataParallel)
        self._trained = {
            weight: is_ddp and not re.search(r"experts\.\d", name)
            for name, weight in self.wrapped.named_parameters()
            if weight.requires_grad
        }

    @property
    def learning_rate(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def has_skipped(self) -> bool:
        """Tells whether the last update was left out, as fp16 does when it overflows."""
        return bool(self._overflow) or self.accelerator.optimizer_step_was_skipped

    def set_mode(self, training: bool) -> None:
        self.wrapped.train(training)
        # A schedule-free optimizer keeps one set of weights to train, and another to evaluate.
        if callable(switch := getattr(self.optimizer, "train" if training else "eval", None)):
            switch()

    def module_for(self, is_last: bool) -> nn.Module:
        """Returns what to call for a micro-batch. DDP exchanges the gradients only in a step's last.

        A sharded engine does so in each, because holding gradients back would hold them unsharded.
        """
        return self.wrapped if is_last or self.is_sharded else self.model

    def backward(self, loss: Tensor, is_last: bool) -> None:
        self.accelerator.sync_gradients = is_last  # DeepSpeed then also updates the weights
        self.accelerator.backward(loss)

    def clip(self) -> Tensor | float | None:
        """Clips the gradient, and returns the norm that it had."""
        limit = self.args.max_grad_norm if self.args.max_grad_norm > 0 else math.inf
        return self.accelerator.clip_grad_norm_(list(self._trained), limit)

    def step(self, loss: Tensor, norm: Any) -> None:
        """Steps the optimizer, unless the loss or the gradient's norm is not finite."""
        if self.args.fp16:  # its scaler does the same
            self.optimizer.step()
            # accelerate cannot see that a fused optimizer left the weights alone.
            self._overflow = ~norm.isfinite()
        elif self.args.optim == "adamw_torch_fused" and not self.is_sharded:
            # A fused optimizer reads this flag on the device, so the host need not wait.
            self.optimizer.optimizer.found_inf = (~(loss + norm).isfinite()).float()
            self.optimizer.step()
        elif math.isfinite(loss) and math.isfinite(norm):
            self.optimizer.step()

    def end_step(self) -> None:
        if not (self.has_skipped or self._follows_metric):
            self.scheduler.step()
        for weight, is_in_bucket in self._trained.items():
            weight.grad = weight.grad.zero_() if is_in_bucket and weight.grad is not None else None

    def note_evaluation(self, metric: float) -> None:
        if self._follows_metric:
            self.scheduler.step(metric)

    @property
    def _follows_metric(self) -> bool:
        return isinstance(self.scheduler, ReduceLROnPlateau | GreedyLR)

    def _adopt(self, workload: Workload[Model]) -> Model:
        return workload.model

    def _prepare(self, workload: Workload[Model]) -> tuple[Any, Any, Any]:
        wrapped, optimizer = self.accelerator.prepare(self.model, workload.make_optimizer(self.model))
        return wrapped, optimizer, workload.make_scheduler(optimizer)


def _start_accelerator(args: TrainingArguments) -> Accelerator:
    ddp = {name: value for name in _DDP_FLAGS if (value := getattr(args, f"ddp_{name}")) is not None}
    os.environ.pop("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", None)  # it is in the step's size by now
    accelerator = Accelerator(
        mixed_precision=args.mixed_precision,
        deepspeed_plugin=args.deepspeed_plugin,
        kwargs_handlers=[DistributedDataParallelKwargs(**_DDP_DEFAULTS | ddp)],
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # the trainer weights each pass
    )
    unset_hf_deepspeed_config()  # the loader says which models are sharded
    if bool(args.deepspeed) != bool(accelerator.state.deepspeed_plugin):
        raise UsageError("accelerate did not start the engine that was asked for. Check its settings.")
    return accelerator
