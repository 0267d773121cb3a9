"""Builds the models that stand beside the trained one: a reference, a reward model, a critic.

Each is a module tree of its own that holds the same tensors for the weights that it has in common with the
policy. So memory is shared, and there is no active adapter to switch or to forget to switch back.
"""

import filecmp
from dataclasses import dataclass
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel

from llmtune.distributed.sharding import copy_tree
from llmtune.models.loading.adapters import load_all
from llmtune.models.loading.loader import frozen
from llmtune.models.loading.locations import Location
from llmtune.models.loading.rope import rope_of
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.stacking import rewrites_base, token_ids
from llmtune.models.modules import has_prefix
from llmtune.models.wrapper import ModelWrapper


@dataclass(frozen=True)
class Policy:
    """Holds the loaded model, with what auxiliary models must know to share its weights."""

    model: ModelWrapper
    source: ModelSource
    has_merged: bool  # an earlier adapter has been merged into its base


def frozen_copy(lm: PreTrainedModel | PeftModel) -> PreTrainedModel | PeftModel:
    """Returns the model as it is now. Only the weights that training will change are copied."""
    shared = [weight for weight in lm.parameters() if not weight.requires_grad]
    return copy_tree(lm, keep=shared).requires_grad_(False).eval()


def can_share(source: ModelSource, policy: Policy) -> bool:
    """Tells whether `source` is an adapter that gives its own outputs on the policy's copy of the base."""
    lm, policy_source = policy.model.lm, policy.source
    if not (isinstance(lm, PeftModel) and source.adapters and source.base and policy_source.base):
        return False
    trained, other = lm.active_peft_config, source.adapters[-1].config
    return (
        not policy.has_merged
        and not any(adapter.embedding_rows for adapter in source.adapters)
        and not any(
            rewrites_base(config) or getattr(config, "bias", "none") != "none" for config in (trained, other)
        )
        # What the policy has changed in the base is harmless where the adapter brings its own.
        and _replaced(trained) <= _replaced(other)
        and len(source.tokenizer) == len(policy_source.tokenizer)
        and (source.quantization, rope_of(source.config))
        == (policy_source.quantization, rope_of(policy_source.config))
        and _same_weights(source.base, policy_source.base)
    )


def on_base_of(policy: PeftModel, source: ModelSource) -> PeftModel:
    """Loads the source's adapter, frozen, onto the policy's base."""
    twin = frozen_copy(policy)
    return frozen(load_all(twin.get_base_model() if has_prefix(twin) else twin.unload(), source.adapters))


def _replaced(adapter: PeftConfig) -> set[int | str]:
    """Returns the token ids and the whole modules whose weights an adapter replaces."""
    return {*token_ids(adapter), *(getattr(adapter, "modules_to_save", None) or ())}


def _same_weights(one: Location, other: Location) -> bool:
    """Compares two bases by their files, because a run's kept base is a copy in another folder."""
    files = [(file, Path(other.name, file.name)) for file in Path(one.name).glob("*.safetensors")]
    if one == other or not files:
        return one == other
    return all(
        twin.is_file() and (file.samefile(twin) or filecmp.cmp(file, twin, shallow=False))
        for file, twin in files
    )
