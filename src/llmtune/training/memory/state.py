"""Counts the bytes that stay on a device between steps: weights, gradients and the optimizer's state."""

import re
from dataclasses import dataclass

import torch
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from llmtune.distributed.fsdp_weights import SHARDS_4_BITS
from llmtune.models.loading.source import ModelSource
from llmtune.models.modules import decoder_layers
from llmtune.training.memory.deployment import Deployment, Sharding
from llmtune.training.memory.weightless import frozen_model, packed_weights, weight_sizes
from llmtune.training.plan import Plan

# Each pattern has the bytes of state for a trained number. Any other optimizer keeps Adam's two moments.
_STATE_BYTES = {"^sgd|lomo|adafactor": 0, "4bit|lion.*8bit": 1, "8bit|bnb": 2, "lion|rmsprop|adagrad": 4}
VLLM_SPARE_SHARE = 0.1  # of a GPU that it shares: for the trainer's program, and a layer on its way
_SLEEPING_VLLM = 3_000_000_000  # an allowance for its CUDA context, graphs and communication buffers


@dataclass(frozen=True)
class State:
    weights: int  # with those that are gathered for a pass
    optimizer: int  # with the gradients
    auxiliary_models: int
    sleeping_vllm: int
    vllm_weights: int  # of a server on the same device, while it is awake
    on_host: int  # what the engine offloads, for this one process
    model: int  # all of the trained model's weights, on any device
    gathered_model: int  # the same, in the type that a pass computes in
    # These count numbers, and not bytes.
    trained: int
    parameters: int
    auxiliary_parameters: int  # of the frozen models that read each example, whether or not they are shared

    @property
    def on_device(self) -> int:
        return self.weights + self.optimizer + self.auxiliary_models + self.sleeping_vllm


def state_of(plan: Plan, lm: PreTrainedModel | PeftModel, deployment: Deployment) -> State:
    """`lm` is the model without weights."""
    precision, sharding, models = deployment.precision, deployment.sharding, plan.stage.trained_models
    sizes = weight_sizes(lm, deployment.source, precision.compute, precision.master)
    trained = sum(weight.numel() for weight in sizes if weight.requires_grad)
    trained_bytes, model = trained * precision.master.itemsize, sum(sizes.values())

    parameters = sum(weight.numel() for weight in sizes)
    separate_bytes, auxiliary_parameters = _auxiliary_models(plan, deployment)
    copies_policy = plan.stage.copies_policy and not plan.config.ref_model

    # A reference and a critic have the policy's frozen weights, and their own copy of the others.
    weights = _on_device(lm, deployment.source, sizes, sharding) + (
        models - 1
    ) * trained_bytes * sharding.share(3)
    copy_type = precision.compute if sharding.engine == "FSDP" else precision.master
    auxiliary = separate_bytes + copies_policy * trained * copy_type.itemsize * sharding.share(3)
    gradients = models * trained_bytes * sharding.share(2)
    optimizer = models * trained * optimizer_bytes(plan, deployment) * sharding.share(1)

    on_host = 0.0
    if sharding.offloads_weights:
        on_host, weights, auxiliary = weights + auxiliary, 0, 0
    if sharding.offloads_optimizer:
        on_host, optimizer = on_host + optimizer + gradients, 0
        gradients *= sharding.stage < 2
    if sharding.gathers:
        gathered, their_gradients = _gathered(lm, deployment)
        weights, gradients = weights + gathered, gradients + their_gradients
    vllm_weights = 0
    if plan.config.vllm_shares_gpus and deployment.device.type == "cuda":  # it does not quantize
        vllm_weights = parameters * precision.compute.itemsize // plan.config.vllm_tensor_parallel_size
    return State(
        weights=int(weights),
        optimizer=int(gradients + optimizer),
        auxiliary_models=int(auxiliary),
        sleeping_vllm=_SLEEPING_VLLM if vllm_weights else 0,
        vllm_weights=vllm_weights,
        on_host=int(on_host + vllm_weights),
        model=int(model),
        gathered_model=int(model - trained_bytes + trained * precision.compute.itemsize),
        trained=models * trained,
        parameters=parameters,
        auxiliary_parameters=auxiliary_parameters + copies_policy * parameters,
    )


def optimizer_bytes(plan: Plan, deployment: Deployment) -> int:
    """Returns the state for one trained number. Beside 16-bit weights, ZeRO keeps fp32 ones too."""
    precision = deployment.precision
    is_widened = deployment.sharding.engine == "ZeRO" and precision.compute != torch.float32
    moments = 8 if is_widened else 2 * precision.master.itemsize
    name = plan.args.optim.value
    size = next((size for pattern, size in _STATE_BYTES.items() if re.search(pattern, name)), moments)
    return size + 4 * is_widened


def _on_device(
    lm: PreTrainedModel | PeftModel, source: ModelSource, sizes: dict[nn.Parameter, float], sharding: Sharding
) -> float:
    """Of quantized weights, FSDP shards only the 4 bits of bitsandbytes, without their scales."""
    packed = packed_weights(lm, source) if sharding.engine == "FSDP" else set()
    sharded_size = 0.5 if source.bits == 4 and source.is_of_bitsandbytes and SHARDS_4_BITS else 0
    undivided = sum(sizes[weight] - sharded_size * weight.numel() for weight in packed)
    return undivided + (sum(sizes.values()) - undivided) * sharding.share(3)


def _gathered(lm: PreTrainedModel | PeftModel, deployment: Deployment) -> tuple[float, float]:
    """Returns the bytes of the units that are whole at one time, and of their gradients before the exchange.

    They are the rest of the model, the running layer, and the next one with the buffer that it arrives in.
    """
    compute = deployment.precision.compute
    sizes = weight_sizes(lm, deployment.source, compute, compute)
    layers: list[set[nn.Parameter]] = [set(layer.parameters()) for layer in decoder_layers(lm)]
    largest = sorted(layers, key=lambda weights: sum(map(sizes.__getitem__, weights)))[-3:]
    weights = set(sizes).difference(*layers).union(*largest)
    trained = sum(weight.numel() for weight in weights if weight.requires_grad)
    gathered = weights if deployment.sharding.reshards else sizes
    return sum(map(sizes.__getitem__, gathered)), trained * deployment.precision.master.itemsize


def _auxiliary_models(plan: Plan, deployment: Deployment) -> tuple[float, int]:
    """Returns the bytes that the models of other flags add to a device, and the parameters of them all."""
    dtype, added, parameters = deployment.precision.compute, 0.0, 0
    for flag, source in plan.stage.auxiliary_sources:
        sizes = weight_sizes(model := frozen_model(source), source, dtype, dtype)
        parameters += sum(weight.numel() for weight in sizes)
        if not (getattr(plan.config, f"{flag}_device", None) or _shares_base(flag, source, plan, deployment)):
            added += _on_device(model, source, sizes, deployment.sharding)
    return added, parameters


def _shares_base(flag: str, source: ModelSource, plan: Plan, deployment: Deployment) -> bool:
    """A reward model that is an adapter on the policy's base takes almost no memory."""
    policy, method = deployment.source, plan.tuning.method
    is_alike = (source.base, source.quantization) == (policy.base, policy.quantization)
    is_intact = method.trains_adapter and not plan.tuning.changes_base
    return flag == "reward_model" and bool(source.adapters) and is_alike and is_intact
