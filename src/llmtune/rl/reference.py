"""The frozen policy that KL is measured against."""

from llmtune.config.options import Config
from llmtune.config.stage_options import ReferenceOptions
from llmtune.errors import UsageError
from llmtune.models.companions import frozen_copy
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.quantization import Quantization
from llmtune.models.loading.source import ModelSource, open_other
from llmtune.models.placement import check_device
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.scorer import Scorer


class Reference:
    """By default the policy as it starts, with any earlier adapter: not the base under it."""

    model: Scorer

    def __init__(self, config: Config, policy_source: ModelSource) -> None:
        check_device("ref_model_device", config.ref_model_device)
        self._config, self.source, bits = config, policy_source, config.ref_model_quantization_bit
        if config.ref_model:
            self.source = open_other(config.ref_model, config, bits)
            if not self.source.reads_ids_of(policy_source):
                raise UsageError(f"--ref_model {config.ref_model} has another vocabulary than the policy.")
        elif bits and bits != getattr(policy_source.quantization, "bits", None):
            if policy_source.in_memory is not None or policy_source.stays_as_stored:
                raise UsageError("This model cannot be quantized as its own reference. Add --ref_model.")
            self.source = policy_source.quantized(Quantization(bits), config)
        self._is_policy = self.source is policy_source
        self.sources = {"ref_model": self.source} if config.ref_model else {}

    @classmethod
    def if_needed(cls, config: Config, policy_source: ModelSource, unless: str | None) -> "Reference | None":
        """`unless` is the setting under which the loss has no use for one."""
        if unless and (given := [name for name in ReferenceOptions.model_fields if getattr(config, name)]):
            raise UsageError(f"--{given[0]} has no effect with {unless}, which needs no reference.")
        return None if unless else cls(config, policy_source)

    def load(self, policy: Scorer) -> str:
        """Returns what it is, in words."""
        config = self._config
        placement = policy.placement.moved(config.ref_model_device)
        is_copy = self._is_policy and placement == policy.placement
        if not is_copy and self.source.in_memory is not None:
            raise UsageError(
                "A model in memory cannot be its own reference on another device. Add --ref_model."
            )
        lm = frozen_copy(policy.lm) if is_copy else load_frozen(self.source, config, placement)
        self.model = Scorer(lm, placement)
        if is_copy:
            self.model.take_paths_of(policy)
        else:
            choose_paths(self.model, self.source.tokenizer.encode(PROBE_TEXT), config.packing)
        self.model.temperature = policy.temperature
        if is_copy and config.finetuning_type != "full":
            return "the starting policy, on the same weights"
        return (
            f"{config.ref_model or 'the starting policy'}, a separate model {placement}{self.source.in_bits}"
        )
