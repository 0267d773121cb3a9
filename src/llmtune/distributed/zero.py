"""Trains under DeepSpeed ZeRO."""

from typing import Any

from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import Tensor

from llmtune.distributed import sharding
from llmtune.distributed.engine import Engine, Model, Workload
from llmtune.distributed.precision import cast


class ZeroEngine(Engine[Model]):
    is_sharded = True

    def step(self, loss: Tensor, norm: Any) -> None:
        """Does nothing, because DeepSpeed has clipped and updated in the last backward pass."""

    def _adopt(self, workload: Workload[Model]) -> Model:
        """Under ZeRO-3, returns a second module tree on the same weights.

        DeepSpeed's hooks need every rank to make the same calls. Evaluation and rollouts do not, and so they
        run on the first tree, which never gets those hooks.
        """
        model = workload.model
        cast(model.parameters(), workload.dtype)
        if not self.args.hf_deepspeed_config.is_zero3():
            return model
        from deepspeed import zero

        for frozen in workload.frozen:
            sharding.shard_outside_layers(frozen)
        twin = sharding.copy_tree(model, keep=[*model.parameters(), *model.buffers()])
        for weight in workload.external_weights:
            zero.register_external_parameter(twin, weight)
        for layer in twin.modules():
            is_dora = isinstance(layer, LoraLayer) and any(layer.use_dora.values())
            if is_dora or isinstance(layer, ParamWrapper):  # these read their weights without calling them
                for weight in layer.parameters():
                    zero.register_external_parameter(layer, weight)
        return twin

    def _prepare(self, workload: Workload[Model]) -> tuple[Any, Any, Any]:
        """Sections of the JSON may name an optimizer or a scheduler, which DeepSpeed then builds."""
        from deepspeed.utils import logger

        logger.setLevel(self.args.get_process_log_level())
        settings = self.accelerator.state.deepspeed_plugin.hf_ds_config
        settings.trainer_config_finalize(self.args, self.model, workload.steps)
        if "optimizer" in settings.config:
            optimizer = DummyOptim([weight for weight in self.model.parameters() if weight.requires_grad])
        else:
            settings.config["zero_allow_untested_optimizer"] = True
            if "scheduler" not in settings.config:
                return super()._prepare(workload)
            optimizer = workload.make_optimizer(self.model)
        make = None if "scheduler" in settings.config else workload.make_scheduler
        return self.accelerator.prepare(
            self.model, optimizer, DummyScheduler(optimizer, lr_scheduler_callable=make)
        )
