"""Chooses and loads the frozen policy that KL is measured against."""

from llmtune.core.config.stage_options import ReferenceOptions
from llmtune.errors import UsageError
from llmtune.models.auxiliary import frozen_copy
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.opening import open_other
from llmtune.models.loading.quantization import Quantization
from llmtune.models.placement import check_device
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.vision.inputs import reader_of
from llmtune.models.wrapper import ModelWrapper
from llmtune.training.stage import Stage


class ReferenceModel:
    """By default it is the policy as it starts, with any earlier adapter, and not the base under that."""

    def __init__(self, stage: Stage) -> None:
        """Checks the flags, and tells the stage which model it will load."""
        options, source = stage.config, stage.source
        bits, self._stage = options.ref_model_quantization_bit, stage
        check_device("ref_model_device", options.ref_model_device)
        if options.shift_attn:
            raise UsageError("--shift_attn cannot go with a reference, which has full attention.")
        if options.ref_model:
            source = open_other(options.ref_model, source.options, bits)
            if source.gives_scores:
                raise UsageError(f"--ref_model {options.ref_model} is a reward model, and not a policy.")
            if not source.reads_ids_of(stage.source):
                raise UsageError(f"--ref_model {options.ref_model} has another vocabulary than the policy.")
        elif bits and bits != getattr(source.quantization, "bits", None):
            if source.in_memory is not None or source.stays_as_stored:
                raise UsageError("This model cannot be quantized as its own reference. Add --ref_model.")
            source = source.quantized(Quantization(bits))
        self._source, stage.copies_policy = source, True
        stage.auxiliary_sources += [("ref_model", source)] if options.ref_model else []

    @classmethod
    def if_needed(cls, stage: Stage, unless: str | None) -> "ReferenceModel | None":
        """Returns a reference, or None if `unless` names a setting under which the loss needs none."""
        if unless and (
            flags := [name for name in ReferenceOptions.model_fields if getattr(stage.config, name)]
        ):
            raise UsageError(f"--{flags[0]} has no effect with {unless}, which needs no reference.")
        return None if unless else cls(stage)

    def load(self, policy: ModelWrapper) -> ModelWrapper:
        """Returns the model, and adds it to the stage's auxiliary models and to its summary."""
        source, placement = self._source, policy.placement.moved(self._stage.config.ref_model_device)
        name = self._stage.config.ref_model or "the starting policy"
        description = f"{name}, a separate model {placement}{source.in_bits}"
        if source is self._stage.source and placement == policy.placement:
            lm, paths = frozen_copy(policy.lm), policy.paths  # a copy needs no comparison of its own
            if not self._stage.method.trains_all_weights:
                description = "the starting policy, on the same weights"
        elif source.in_memory is not None:
            raise UsageError(
                "A model in memory cannot be its own reference on another device. Add --ref_model."
            )
        else:
            lm = load_frozen(source, placement)
            paths = choose_paths(lm, placement, source.tokenizer.encode(PROBE_TEXT), reader_of(policy.paths))
        model = ModelWrapper(lm, placement, paths, temperature=policy.temperature)
        self._stage.auxiliary_models.append(model)
        self._stage.summary["reference"] = description
        return model
