"""Loads the model of a planned run, and has the stage load its own."""

from transformers import set_seed

from llmtune.core import collector
from llmtune.errors import UsageError
from llmtune.models.probe import choose_paths
from llmtune.models.router import router_weight
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.plan import Plan


@collector.paused()
def load_model(plan: Plan) -> ModelWrapper:
    """Returns the model to train."""
    config, placement, stage = plan.config, plan.launch.placement, plan.stage
    set_seed(plan.args.seed)  # new weights are random
    lm = plan.tuning.load(placement, plan.template_tokens)
    weight = router_weight(lm, config.moe_aux_loss_coef, stage.balances_router)
    paths = choose_paths(lm, placement, plan.data.first_text, plan.images)
    if config.shift_attn and not paths.kernels:
        raise UsageError("--shift_attn needs packing, which this model cannot take.")
    model = ModelWrapper(
        lm,
        placement,
        paths,
        router_weight=weight,
        pools_router_loss=config.moe_aux_loss_scope == "micro_batch",
        shifts_attention=config.shift_attn,
    )
    if not isinstance(model := stage.setup(model), ModelWrapper):
        raise UsageError("A stage's `setup` must return the model to train.")
    return model
