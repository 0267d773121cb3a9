"""The models that stand beside the trained one: a reference, a reward model, a critic.

Each is a module tree of its own that holds the same tensors for the weights that it has in common with the
policy. So memory is shared, and there is no active adapter to switch or to forget to switch back.
"""

import filecmp
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import PreTrainedModel

from llmtune.config.options import Config
from llmtune.models.loader import load_adapter, load_pretrained, switch_off_dropout
from llmtune.models.placement import Placement
from llmtune.models.sharding import copy_tree
from llmtune.models.source import Location, ModelSource, hub_access
from llmtune.models.vocabulary import fit_vocabulary


def frozen_copy(lm: PreTrainedModel | PeftModel) -> PreTrainedModel | PeftModel:
    """The model as it is now. Only the weights that training will change are copied."""
    shared = [weight for weight in lm.parameters() if not weight.requires_grad]
    return copy_tree(lm, keep=shared).requires_grad_(False).eval()


def can_share(
    source: ModelSource, policy: PreTrainedModel, policy_source: ModelSource, config: Config
) -> bool:
    """Whether `source` is an adapter that gives its own outputs on the policy's copy of the base."""
    if not (isinstance(policy, PeftModel) and source.adapter and source.base and policy_source.base):
        return False
    lora = PeftConfig.from_pretrained(
        source.adapter.name, revision=source.adapter.revision, **hub_access(config)
    )
    # The policy may have written token rows into the base. They are harmless where the adapter has its own.
    return (
        _token_ids(policy.active_peft_config) <= _token_ids(lora)
        and len(source.tokenizer) == len(policy_source.tokenizer)
        and _same_weights(source.base, policy_source.base)
    )


def load_frozen(
    source: ModelSource, config: Config, placement: Placement, sharing: PeftModel | None = None
) -> PreTrainedModel | PeftModel:
    """With `sharing`, the base is not loaded but taken from under that model's adapter."""
    if sharing is None:
        assert source.base is not None
        model = load_pretrained(source.base, config, placement)
        fit_vocabulary(model, source.tokenizer)
    else:
        model = frozen_copy(sharing).unload()
    if source.adapter:
        model = load_adapter(model, source.adapter, config)
    switch_off_dropout(model)
    return model.requires_grad_(False).eval()


def _token_ids(lora: PeftConfig) -> set[int]:
    indices = getattr(lora, "trainable_token_indices", None) or []
    return set().union(*indices.values()) if isinstance(indices, dict) else set(indices)


def _same_weights(one: Location, other: Location) -> bool:
    """A run's kept base is another folder with the same files."""
    names = [file.name for file in Path(one.name).glob("*.safetensors")]
    if one == other or not names:
        return one == other
    _, different, unreadable = filecmp.cmpfiles(one.name, other.name, [*names, "config.json"], shallow=False)
    return not different and not unreadable
