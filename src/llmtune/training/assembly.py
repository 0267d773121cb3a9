"""The second half of a run's start: loads the weights, and builds the trainer around them."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from transformers import set_seed

from llmtune.callbacks import ParameterCounts
from llmtune.errors import UsageError
from llmtune.kernels import liger
from llmtune.models.modules import count_parameters
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer, router_weight
from llmtune.runs.checkpoints import Checkpoint
from llmtune.training.activations import paths_of
from llmtune.training.budget import Memory
from llmtune.training.events import Events
from llmtune.training.plan import Plan
from llmtune.training.runtime import Runtime
from llmtune.training.trainer import StageTrainer

_LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS = 50, 10


@dataclass(frozen=True)
class Assembly:
    trainer: StageTrainer
    facts: dict[str, str]  # the summary to show
    chosen: dict[str, Any]  # the settings that were decided on the way


def assemble(plan: Plan, checkpoint: Checkpoint | None, events: Events) -> Assembly:
    args, flags = plan.args, plan.launch.flags
    facts, checkpointing = equip(plan, checkpoint, events)
    chosen = {"logging_steps": _logging_steps(plan), **flags, "activation_checkpointing": checkpointing}
    chosen |= {"micro_batch_tokens": plan.stage.runtime.budget, "cutoff_len": plan.stage.cutoff_len}
    if args.eval_strategy == "steps":  # left out, it would follow the `logging_steps` that is saved
        chosen.setdefault("eval_steps", args.eval_steps)
    args.activation_checkpointing = checkpointing
    args.logging_steps = args.logging_steps if "logging_steps" in flags else chosen["logging_steps"]
    events.status("training")
    return Assembly(StageTrainer(plan, events.trainer_callbacks), facts, chosen)


def equip(plan: Plan, checkpoint: Checkpoint | None, events: Events) -> tuple[dict[str, str], bool]:
    """Gives the stage its runtime. Returns the summary, and whether to checkpoint activations."""
    config, args, stage = plan.config, plan.args, plan.stage
    set_seed(args.seed)  # new weights are random
    model = stage.tuning.load(plan.launch.placement, stage.template_tokens)
    scorer = Scorer(model, plan.launch.placement, router_weight(model, config.moe_aux_loss_coef))
    path = choose_paths(scorer, plan.data.train[0]["ids"][0], config.packing)
    if config.shift_attn and not scorer.kernels:
        raise UsageError("--shift_attn needs packed rows, which this model cannot take.")
    scorer.shifts_attention = config.shift_attn
    frozen = stage.equip(scorer)
    for trained in filter(None, (scorer, scorer.critic)):
        trained.compiler = plan.launch.compiler
    counts = ParameterCounts(*count_parameters(scorer))
    events.parameters(counts)

    shares = plan.launch.shares
    has_liger = {liger.NORM, liger.SWIGLU} <= set(scorer.liger)
    paths = paths_of(model, config, scorer.kernels, has_liger, shares.weights == 1 and scorer.fuses)
    memory = Memory.of(scorer, frozen, plan.longest, shares, paths)
    budget, checkpointed = plan.fit(memory)
    scorer.checkpointed_share = Fraction(checkpointed, memory.layers)
    if checkpoint and plan.launch.may_lower_budget:
        budget = min(budget, checkpoint.progress["budget"])
    stage.runtime = Runtime(scorer, frozen, budget, args)

    facts = plan.facts()
    facts["tuning"] = f"{stage.tuning.describe(model)}; {counts.trainable:,} of {counts.total:,} parameters"
    facts["hardware"] = str(plan.launch)
    path = path if scorer.kernels or "padded" in path else "padded"  # a critic that cannot pack pads both
    path += ", shifted in training" * config.shift_attn
    facts["rows"] = f"{path}; up to {budget:,} tokens"
    if checkpointed:
        facts["rows"] += f"; activation checkpointing in {checkpointed} of {memory.layers} layers"
    return facts, checkpointed > 0


def _logging_steps(plan: Plan) -> int:
    """Whole draws, where the run has any, so that each log of an online stage has a new rollout."""
    steps = min(plan.steps // _LOGS_WANTED, _MOST_STEPS_BETWEEN_LOGS)
    draw = min(plan.stage.pace.steps_per_draw, plan.steps)
    return max(steps // draw, 1) * draw
