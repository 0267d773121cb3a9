"""Traces stock transformers with peft and Liger, under the meter that llmtune traces itself with.

It gets FlashAttention-2 without padding, Liger's fused loss, no widening of LoRA's inputs, and checkpointing
only where nothing else fits.
"""

import torch
from liger_kernel.transformers import _apply_liger_kernel_to_instance
from peft import LoraConfig, get_peft_model
from peft.helpers import disable_input_dtype_casting
from transformers import AttentionInterface, AutoModelForCausalLM

from harness import synthetic
from llmtune.core.compat import fake_tensor_mode
from llmtune.data.batches import AttentionPlan
from llmtune.training.memory import fake_gpu
from llmtune.training.memory.layer_sampler import LayerSampler
from llmtune.training.memory.meter import Meter, Usage, storage_id


class StockModel:
    def __init__(self, shape: dict, flags: dict) -> None:
        self._mode, config = fake_tensor_mode(), synthetic.model_config(shape)
        AttentionInterface.register("traced", self._attend)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation="traced"
            )
            _apply_liger_kernel_to_instance(model)
            frozen = {
                name for name, weight in model.named_parameters() if "layers." in name and weight.ndim > 1
            }
            if flags.get("finetuning_type") != "full":
                model = get_peft_model(model, self._lora(model))
        trained_type = torch.bfloat16 if flags.get("fsdp") else torch.float32
        self._model, self._packed = model.train(), set()
        with self._mode:
            for path, module in model.named_modules():
                for name, tensor in (
                    *module.named_parameters(recurse=False),
                    *module.named_buffers(recurse=False),
                ):
                    fake = torch.empty(
                        tensor.shape, dtype=trained_type if tensor.requires_grad else tensor.dtype
                    )
                    if isinstance(tensor, torch.nn.Parameter):
                        fake = torch.nn.Parameter(fake, tensor.requires_grad)
                        fake.grad = torch.empty_like(fake) if fake.requires_grad else None
                    setattr(module, name, fake)
                    original = f"{path}.{name}".removeprefix("base_model.model.").replace(".base_layer", "")
                    if flags.get("quantization_bit") and original in frozen:
                        self._packed.add(storage_id(fake))

    def trace(self, sequences: int, length: int, checkpoints: bool) -> Usage:
        model, self._meter = self._model, Meter()
        self._meter.packed, self._plan = self._packed, AttentionPlan.of(*[[length] * sequences] * 2)
        if checkpoints:
            model.activation_checkpointing_enable()
        ids, positions = torch.full((1, sequences * length), 9), torch.arange(length).repeat(sequences)[None]
        with (
            fake_gpu.launching_nothing(self._meter),
            disable_input_dtype_casting(model),
            self._mode,
            LayerSampler(model).sampling(self._meter),
            self._meter,
        ):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(input_ids=ids, position_ids=positions, labels=ids, use_cache=False).loss
            loss.backward()
            return self._meter.total()

    def _attend(self, module, query, key, value, attention_mask, sliding_window=None, **_):
        states = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
        pairs = fake_gpu.visible_pairs(self._plan, sliding_window)
        return fake_gpu.FlashAttention.apply(*states, self._meter, pairs)[None], None

    @staticmethod
    def _lora(model: torch.nn.Module) -> LoraConfig:
        """Adapts what llmtune does, at its ranks."""
        linear = {
            name.rpartition(".")[2]
            for name, module in model.named_modules()
            if isinstance(module, torch.nn.Linear) and name != "lm_head"
        }
        if not (top_k := getattr(model.config, "num_experts_per_tok", 0)):
            return LoraConfig(r=8, target_modules=linear)
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        ranks = dict.fromkeys(experts, max(8 // top_k, 1))
        return LoraConfig(r=8, target_modules=linear, target_parameters=experts, rank_pattern=ranks)
