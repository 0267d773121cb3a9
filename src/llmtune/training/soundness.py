"""Refuses to save weights that an update has ruined. The loop would notice only at the next step."""

import torch

from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed import mesh
from llmtune.distributed.sharding import own_shard
from llmtune.errors import UsageError
from llmtune.training.plan import Plan
from llmtune.training.runtime import Runtime

_TOKENS_READ = 16


def require_sound(plan: Plan, runtime: Runtime) -> None:
    """Every rank must call this. Weights can all be finite, and still so large that the outputs are not."""
    example = Example(0, [TokenSequence.labelled(plan.data.first_text[:_TOKENS_READ])])
    was_training, (scores,) = runtime.scorer.training, runtime.score(runtime.scorer, [example])
    runtime.scorer.train(was_training)
    tensors = [own_shard(each) for each in runtime.scorer.parameters() if each.requires_grad]
    with torch.no_grad():
        is_finite = all(
            each.isfinite().all() for each in (scores.logprobs, scores.values, scores.end_values, *tensors)
        )
    if not mesh.lowest(is_finite):
        raise UsageError(
            f"The model's weights or outputs are not finite after step {runtime.state.global_step}, so they "
            "are not saved. The run stops, and its checkpoints stay as they are. Lower --learning_rate."
        )
