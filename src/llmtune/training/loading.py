"""Loads the weights of a planned run, has the stage set up its objective, and fits the run to memory."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from transformers import TrainerState, set_seed

from llmtune.callbacks import ParameterCounts
from llmtune.core import collector
from llmtune.core.file_names import TRAINER_STATE
from llmtune.distributed.sharding import runnable
from llmtune.errors import UsageError
from llmtune.models.auxiliary import Policy
from llmtune.models.kernels import liger
from llmtune.models.modules import count_parameters
from llmtune.models.probe import choose_paths, refuse_custom_loss
from llmtune.models.router import router_weight
from llmtune.models.wrapper import Scorer
from llmtune.runs.store.checkpoints import Checkpoint
from llmtune.training.memory.activations import footprint_of
from llmtune.training.memory.budget import Memory
from llmtune.training.monitor.events import Events
from llmtune.training.plan import Plan
from llmtune.training.runtime import Runtime
from llmtune.training.stage import Setup

_LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS = 50, 10


@dataclass(frozen=True)
class Assembly:
    setup: Setup
    runtime: Runtime
    may_checkpoint_more: bool  # layers, if memory runs out
    facts: dict[str, str]  # the summary to show
    chosen: dict[str, Any]  # the settings that were decided on the way


@collector.paused()
def assemble(plan: Plan, checkpoint: Checkpoint | None, events: Events) -> Assembly:
    args, flags, method, shares = plan.args, plan.launch.flags, plan.tuning.method, plan.launch.shares
    set_seed(args.seed)  # new weights are random
    setup = plan.stage.setup(_load_policy(plan))
    scorer, lm = setup.scorer, setup.scorer.lm
    setup = replace(
        setup, learning_rates={**method.learning_rates(scorer, args.learning_rate), **setup.learning_rates}
    )
    counts = ParameterCounts(*count_parameters(scorer))
    events.parameters(counts)

    has_liger = {liger.NORM, liger.SWIGLU} <= set(scorer.paths.liger)
    is_whole = shares.weights == 1 and scorer.placement.allows_fusing
    footprint = footprint_of(lm, method, scorer.paths.kernels, has_liger, is_whole, args.device)
    memory = Memory.of(scorer, setup.frozen, plan.longest, shares, footprint)
    budget, checkpointed = plan.fit(memory)
    if checkpoint and plan.launch.may_lower_budget:
        budget = min(budget, checkpoint.progress["budget"])
    layout = scorer.paths.describe(lm) + (", shifted in training" if scorer.shifts_attention else "")
    layout += f"; up to {budget:,} tokens"
    if checkpointed:
        options = flags.get("activation_checkpointing_kwargs") or {}
        scorer.checkpoint_layers(Fraction(checkpointed, memory.layers), options)
        layout += f"; activation checkpointing in {checkpointed} of {memory.layers} layers"
    may_checkpoint = plan.asked_checkpointing is None and lm.supports_gradient_checkpointing

    chosen = {"logging_steps": _logging_steps(plan), **flags, "activation_checkpointing": checkpointed > 0}
    chosen |= {"micro_batch_tokens": budget, "cutoff_len": plan.stage.context.cutoff_len}
    if args.eval_strategy == "steps":  # left out, it would follow the `logging_steps` that is saved
        chosen.setdefault("eval_steps", args.eval_steps)
    args.logging_steps = args.logging_steps if "logging_steps" in flags else chosen["logging_steps"]
    args.activation_checkpointing = checkpointed > 0  # for callbacks and trackers
    facts = {
        **plan.facts(),
        **setup.facts,
        "tuning": f"{method.describe(lm)}; {counts.trainable:,} of {counts.total:,} parameters",
        **({"router loss": f"weighted by {scorer.router_weight:g}"} if scorer.router_weight else {}),
        "hardware": str(plan.launch),
        "micro-batch": layout,
    }
    runtime = Runtime(scorer, setup.frozen, budget, args, _starting_state(plan, checkpoint))
    return Assembly(setup, runtime, may_checkpoint and checkpointed < memory.layers, facts, chosen)


def _load_policy(plan: Plan) -> Policy:
    placement, config = plan.launch.placement, plan.tuning.method.config
    lm = plan.tuning.load(placement, plan.template_tokens)
    if plan.stage.balances_router and (plan.source.in_memory is not None or plan.config.trust_remote_code):
        with runnable(lm), placement.precision.autocast(placement.device):
            refuse_custom_loss(lm, plan.data.first_text)
    weight = router_weight(lm, config.moe_aux_loss_coef, plan.stage.balances_router)
    paths = choose_paths(lm, placement, plan.data.first_text, plan.images)
    if config.shift_attn and not paths.kernels:
        raise UsageError("--shift_attn needs packing, which this model cannot take.")
    scorer = Scorer(lm, placement, paths, router_weight=weight, shifts_attention=config.shift_attn)
    return Policy(scorer, plan.source, has_merged=plan.tuning.start.changes_base)


def _logging_steps(plan: Plan) -> int:
    """Chooses whole draws, where the run has any, so that each log of an online stage has a new rollout."""
    steps = min(plan.max_steps // _LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS)
    draw = min(plan.stage.schedule.steps_per_draw, plan.max_steps)
    return max(steps // draw, 1) * draw


def _starting_state(plan: Plan, checkpoint: Checkpoint | None) -> TrainerState:
    """A resumed state keeps its history, but takes its length and its intervals from today's flags."""
    args = plan.args
    state = TrainerState.load_from_json(checkpoint.path / TRAINER_STATE) if checkpoint else TrainerState()
    state.max_steps, state.train_batch_size = plan.max_steps, args.per_device_train_batch_size
    state.num_train_epochs = math.ceil(plan.max_steps / plan.steps.per_epoch)
    state.is_local_process_zero = args.local_process_index == 0
    state.is_world_process_zero = args.process_index == 0
    state.compute_steps(args, plan.max_steps)
    return state
