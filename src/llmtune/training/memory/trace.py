"""Runs a micro-batch's forward and backward pass on fake tensors, to learn its memory and its work."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from llmtune.core import collector, compat, console
from llmtune.data.examples import Example
from llmtune.errors import first_line
from llmtune.models.families import quirks_of
from llmtune.models.kernels.fusing import liger_operators
from llmtune.models.kernels.logprobs import ChunkedHead
from llmtune.models.modules import decoder_layers, without_peft
from llmtune.models.placement import Placement
from llmtune.models.probe import packing_obstacle
from llmtune.models.value_head import ValueHead
from llmtune.models.wrapper import FastPaths, ModelWrapper
from llmtune.training.memory import fake_gpu
from llmtune.training.memory.deployment import Deployment
from llmtune.training.memory.layer_sampler import LayerSampler
from llmtune.training.memory.meter import Meter, Usage, storage_id
from llmtune.training.memory.savings import Savings, checkpointing_options
from llmtune.training.memory.weightless import packed_weights, trained_model
from llmtune.training.plan import Plan

logger = logging.getLogger(__name__)


class Trace(NamedTuple):
    """Describes one micro-batch on one process. Weights and gradients are there before it starts."""

    tokens: int
    forward: Usage
    total: Usage


class Tracer:
    """`paths` are those that the loaded model has proven. Without them, all that could apply are taken."""

    def __init__(self, plan: Plan, paths: FastPaths | None = None) -> None:
        self.plan, self.lm, self._paths = plan, trained_model(plan), paths
        self._sampler, self._mode = LayerSampler(self.lm), compat.fake_tensor_mode()
        self.layers, self.has_failed = len(decoder_layers(self.lm)), False
        compat.set_attention_implementation(self.lm.config.get_text_config(), self._stock_attention())

    @property
    def packs(self) -> bool:
        if self._paths:
            return bool(self._paths.kernels)
        may_pack = self.plan.config.packing and not self.plan.tuning.method.prefix_length
        return may_pack and not packing_obstacle(self.lm)

    @property
    def most_sequence_ranks(self) -> int:
        """More ranks than heads would be idle, and only packed attention can be split."""
        config, plan = self.lm.config.get_text_config(), self.plan
        is_plain = not (plan.config.shift_attn or plan.images or plan.tuning.method.contexts)
        can_split = self.packs and is_plain and not quirks_of(self.lm.config).other_layer_types
        return config.num_attention_heads if can_split else 1

    def trace(self, examples: Sequence[Example], deployment: Deployment, savings: Savings) -> Trace:
        """A model whose code depends on its tensors' values may fail here, and still train."""
        if not self.has_failed:
            try:
                return self._trace(examples, deployment, savings)
            except Exception as error:
                self.has_failed, cause = True, first_line(error)
                logger.warning("This model cannot be traced, so its activations are not counted: %s", cause)
        return Trace(sum(example.tokens for example in examples), Usage(), Usage())

    @collector.paused()
    @console.quiet()
    def _trace(self, examples: Sequence[Example], deployment: Deployment, savings: Savings) -> Trace:
        meter = Meter()
        with ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings(action="ignore"))
            stack.enter_context(fake_gpu.exchanging_nothing(meter, deployment.sequence_size))
            if deployment.device.type == "cuda":
                stack.enter_context(fake_gpu.launching_nothing(meter))
            stack.enter_context(self._with_fake_weights(deployment, meter))
            model = self._wrapped(deployment, savings, meter)
            batch = model.collate(examples)

            for context in (self._mode, model.fast_paths(), self._sampler.sampling(meter), meter):
                stack.enter_context(context)
            output = model(batch, with_logprobs=True)
            # A loss sees only these vectors and chunks of logits, so all take about the same memory.
            loss = output.logprobs.sum() + output.values.sum() + output.end_values.sum()
            del output
            forward = meter.total()
            loss.backward()
            return Trace(batch.input_ids.numel(), forward, meter.total())

    def _wrapped(self, deployment: Deployment, savings: Savings, meter: Meter) -> ModelWrapper:
        lm, config, stage, device = self.lm, self.plan.config, self.plan.stage, deployment.device
        kernels = fake_gpu.attention_kernels(device, config.flash_attn) if self.packs else ()
        uses_liger = fake_gpu.has_liger(device) and config.for_hardware().use_liger_kernel is not False
        head = ChunkedHead.of(lm.get_output_embeddings(), lm.config)
        paths = self._paths or FastPaths(kernels, liger_operators(lm) if uses_liger else (), head)
        paths = FastPaths(
            [fake_gpu.metered(kernel, device, meter) for kernel in paths.kernels],
            paths.liger,
            paths.chunked_head and replace(paths.chunked_head, device_type=device.type),
            splits_sequences=deployment.sequence_size > 1,
        )
        sharding = deployment.sharding
        is_fetched = sharding.stage == 3 and sharding.engine != "FSDP"  # so that no layers are fused
        placement = Placement(torch.device("cpu"), deployment.precision, over_devices=is_fetched)
        model = ModelWrapper(lm, placement, paths, shifts_attention=config.shift_attn)
        with self._mode:
            scorer = model.variant(value_head=ValueHead(lm), gives=None)
        if stage.gives_scores:
            model = scorer
        elif stage.trained_models > 1:
            model = model.variant(critic=scorer)
        savings.apply(model, (), device, checkpointing_options(self.plan.launch.flags))
        return model.train()

    @contextmanager
    def _with_fake_weights(self, deployment: Deployment, meter: Meter) -> Iterator[None]:
        """Gives them to the modules that will run, in the types in which this deployment computes."""
        lm, precision = self.lm, deployment.precision
        trained = precision.compute if deployment.sharding.engine == "FSDP" else precision.master
        skipped = set(decoder_layers(lm)).difference(self._sampler.sampled)
        packed, fakes, replaced = (
            packed_weights(lm, deployment.source),
            dict[torch.Tensor, torch.Tensor](),
            [],
        )
        with self._mode:
            for module in _modules_outside(lm, skipped):
                for name, tensor in (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                ):
                    if tensor not in fakes:
                        fakes[tensor] = _fake(tensor, trained if tensor.requires_grad else precision.compute)
                    setattr(module, name, fakes[tensor])
                    replaced.append((module, name, tensor))
        meter.packed = {storage_id(fakes[weight]) for weight in packed & fakes.keys()}
        try:
            yield
        finally:
            for module, name, tensor in replaced:
                setattr(module, name, tensor)
            for layer in decoder_layers(lm):
                layer.gradient_checkpointing = False  # type: ignore[assignment]

    def _stock_attention(self) -> str:
        has_sdpa = compat.supports_sdpa(without_peft(self.lm)) and self.plan.config.flash_attn != "disabled"
        return "sdpa" if has_sdpa else "eager"


def _modules_outside(module: nn.Module, skipped: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in skipped:
        yield module
        for child in module.children():
            yield from _modules_outside(child, skipped)


def _fake(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not isinstance(tensor, nn.Parameter):
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    weight = nn.Parameter(torch.empty(tensor.shape, dtype=dtype), tensor.requires_grad)
    weight.grad = torch.empty_like(weight) if weight.requires_grad else None  # of an earlier micro-batch
    return weight
