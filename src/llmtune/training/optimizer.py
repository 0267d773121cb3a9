"""Builds the optimizer and the scheduler that `TrainingArguments` name, and the engine that runs them."""

from collections.abc import Mapping
from functools import partial

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.trainer_pt_utils import get_parameter_names

from llmtune.distributed.engine import Engine, Workload
from llmtune.distributed.fsdp import FsdpEngine
from llmtune.distributed.sharding import as_trained
from llmtune.distributed.zero import ZeroEngine
from llmtune.models.modules import decoder_layers
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.stage import Stage

# As in transformers' Trainer, these weights get no decay.
_NO_DECAY = ["bias", "layernorm", "rmsnorm", r"(?:^|\.)norm(?:$|\.)", r"_norm(?:$|\.)"]


def start_engine(
    model: ModelWrapper, stage: Stage, args: TrainingArguments, steps: int
) -> Engine[ModelWrapper]:
    reads_head = model.paths.chunked_head and model.gives
    rates = stage.method.learning_rates(model, args.learning_rate) | stage.learning_rates
    trained = [model.lm, model.critic.lm] if model.critic else [model.lm]
    workload = Workload(
        model=model,
        frozen=stage.auxiliary_models,
        dtype=model.placement.precision.compute,
        fsdp=model.placement.fsdp,
        layers=[layer for lm in trained if args.fsdp for layer in decoder_layers(lm)],
        external_weights=list(model.lm.get_output_embeddings().parameters()) if reads_head else [],
        steps=steps,
        make_optimizer=partial(_make_optimizer, args, rates),
        make_scheduler=partial(_make_scheduler, args, steps),
    )
    return (ZeroEngine if args.deepspeed else FsdpEngine if args.fsdp else Engine)(args, workload)


def _make_optimizer(args: TrainingArguments, rates: Mapping[nn.Module, float], model: nn.Module) -> Optimizer:
    decayed = set(get_parameter_names(model, [nn.LayerNorm], _NO_DECAY))
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    groups = [
        {
            "params": [weight for name, weight in trained if name in decayed],
            "weight_decay": args.weight_decay,
        },
        {"params": [weight for name, weight in trained if name not in decayed], "weight_decay": 0.0},
    ]
    kind, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    if isinstance(kind, type) and issubclass(kind, Optimizer):
        optimizer = kind(options.pop("params", groups), **options)  # GaLore and its kin bring their groups
    else:
        optimizer = kind()(model, **options)  # a factory, which divides the weights itself
    if "bitsandbytes" in kind.__module__ and options.get("optim_bits") == 8:
        _keep_embeddings_in_32_bits(model)

    for module, rate in rates.items():
        module_weights = set(map(as_trained, module.parameters()))
        for group in list(optimizer.param_groups):
            if moved := [weight for weight in group["params"] if weight in module_weights]:
                group["params"] = [weight for weight in group["params"] if weight not in module_weights]
                optimizer.add_param_group(group | {"params": moved, "lr": rate})
    return optimizer


def _keep_embeddings_in_32_bits(model: nn.Module) -> None:
    """Keeps the embeddings' moments in 32 bits, because their gradients are too sparse for 8."""
    from bitsandbytes.optim import GlobalOptimManager

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})


def _make_scheduler(args: TrainingArguments, steps: int, optimizer: Optimizer) -> LRScheduler:
    warmup = args.get_warmup_steps(steps)
    return get_scheduler(args.lr_scheduler_type, optimizer, warmup, steps, args.lr_scheduler_kwargs)
