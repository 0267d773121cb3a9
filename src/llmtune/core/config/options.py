"""Joins all the options of a training run, and hands each component its own part of them."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import NonNegativeFloat, PositiveInt

from llmtune.core.config.data_options import ChatOptions, DataConfig, DataOptions
from llmtune.core.config.declaration import Methods, Options, Resume, Saved, Use
from llmtune.core.config.model_options import (
    HardwareConfig,
    HubOptions,
    ImageOptions,
    LoaderConfig,
    ModelOptions,
)
from llmtune.core.config.stage_options import (
    DistillOptions,
    GenerationOptions,
    LabelOptions,
    MetricOptions,
    NextTokenOptions,
    PairOptions,
    PtOptions,
    ReferenceOptions,
    RewardOptions,
    RolloutOptions,
    SftOptions,
    ToolOptions,
    VllmOptions,
)
from llmtune.core.config.tuning_options import (
    FreezeOptions,
    HypernetOptions,
    LoraOptions,
    OftOptions,
    PrefixOptions,
    TuningConfig,
    TuningOptions,
    VisionOptions,
)
from llmtune.core.config.types import Location, Names
from llmtune.core.config.yaml_files import is_run
from llmtune.core.file_names import RESULTS


class RunOptions(Options):
    """Run"""

    stage: str = "sft"
    """pt (pretraining), sft (chats), rm (a reward model), dpo, kto, ppo, grpo, distill, or FILE.py:NAME."""
    output_dir: Annotated[Location | None, Resume.FREE] = None
    """Where the run is saved."""
    overwrite_output_dir: Annotated[bool, Resume.FREE, Saved.NEVER] = False
    """Replace the run that the output directory holds."""
    num_processes: Annotated[PositiveInt | None, Resume.FREE, Saved.NEVER] = None
    """Start this many processes on this machine through torchrun, one for each GPU."""
    save_minutes: Annotated[NonNegativeFloat | None, Resume.FREE] = None
    """Also save a checkpoint after this many minutes without one. 0 turns that off. Default: 15."""
    early_stopping_steps: Annotated[PositiveInt | None, Resume.ADJUSTABLE] = None
    """End the run after this many evaluations in a row without a new best. It keeps the best model."""
    eval_jackknife: Annotated[bool, Saved.IF_GIVEN] = False
    """Also save the held-out metrics with each part of the set left out, from which sweeps judge noise."""
    per_device_train_batch_tokens: Annotated[PositiveInt | None, Resume.FREE, Saved.NEVER] = None
    """Choose the batch size that gives each process this many tokens in an average step."""
    micro_batch_tokens: Annotated[PositiveInt | None, Resume.FREE, Use.INFERENCE] = None
    """Tokens in one forward pass. It affects memory, never the result. Default: chosen for the hardware."""
    packing: Annotated[bool, Resume.FREE, Use.INFERENCE] = True
    """Pack the sequences of a micro-batch end to end. With false they are padded."""
    activation_offloading: Annotated[bool | None, Resume.FREE] = None
    """Keep the inputs of checkpointed layers in the host's memory. Default: when an example needs it."""
    tiled_mlp: Annotated[bool | None, Resume.FREE] = None
    """Compute each MLP a tile of tokens at a time. Default: when an example needs it."""
    sequence_parallel_size: Annotated[PositiveInt, Resume.FREE] = 1
    """Split each micro-batch among this many processes, for long contexts. It never affects the result."""
    logging_dir: Annotated[Location | None, Resume.FREE] = None
    """Where TensorBoard's files go. Default: runs/ in the output directory."""
    plot_loss: Annotated[bool, Resume.FREE] = False
    """Also save the loss curves as training_loss.png."""
    wandb_tags: Annotated[Names, Resume.FREE] = []
    """Tags of the Weights & Biases run, which also takes --project and --run_name."""


class CommonOptions(
    RunOptions,
    ModelOptions,
    TuningOptions,
    LoraOptions,
    OftOptions,
    FreezeOptions,
    PrefixOptions,
    HypernetOptions,
    DataOptions,
    ImageOptions,
    VisionOptions,
    HubOptions,
):
    """Every stage takes these."""


class Config(
    CommonOptions,
    ChatOptions,
    LabelOptions,
    NextTokenOptions,
    SftOptions,
    MetricOptions,
    PtOptions,
    PairOptions,
    DistillOptions,
    ReferenceOptions,
    RewardOptions,
    RolloutOptions,
    VllmOptions,
    ToolOptions,
    GenerationOptions,
):
    """Holds every setting of a run. A subclass adds the options that only its stage reads."""

    stage_options: tuple[type[Options], ...] = ()
    """The options that the stage takes, besides the common ones."""
    trainer: dict[str, Any] = {}
    """The flags of `transformers.TrainingArguments` that the user gave."""
    inherited_columns: list[str] = []
    """The usual names, such as prompt, whose columns were named by the model's run rather than by a flag."""

    @classmethod
    def groups(cls) -> list[type[Options]]:
        """Lists the groups of options, each of which has a heading in `--help`."""
        parents = (parent for parent in cls.__mro__ if issubclass(parent, Options) and parent is not Config)
        return [group for group in parents if group.declared_names()]

    @classmethod
    def option_names(cls) -> set[str]:
        return {name for group in cls.groups() for name in group.declared_names()}

    @classmethod
    def added_names(cls) -> set[str]:
        """Names the options that a user's stage adds."""
        return {name for group in cls.groups() if not group.is_built_in() for name in group.declared_names()}

    def stage_option_names(self) -> set[str]:
        return set(CommonOptions.model_fields).union(
            *(options.model_fields for options in self.stage_options)
        )

    def for_tuning(self) -> TuningConfig:
        return self.part(TuningConfig)

    def for_loader(self, has_value_head: bool = False) -> LoaderConfig:
        return self.part(
            LoaderConfig,
            trains_adapter=self.finetuning_type not in ("full", "freeze"),
            has_value_head=has_value_head,
            trains_experts_by=self.trains_experts_by,
            has_4_bit_auxiliary=4
            in (
                self.ref_model_quantization_bit,
                self.reward_model_quantization_bit,
                self.teacher_model_quantization_bit,
            ),
            resumed_run=self.resumed_run(),
        )

    def for_data(self) -> DataConfig:
        def ending_in(suffix: str) -> dict[str, str]:
            return {
                name.removesuffix(suffix): value for name, value in self if name.endswith(suffix) and value
            }

        return self.part(
            DataConfig,
            columns=ending_in("_column"),
            jinja=ending_in("_jinja"),
            reads_documents=self.stage_has(PtOptions),
            reads_only_prompts=self.samples,
            keeps_order=self.trainer.get("train_sampling_strategy") == "sequential",
        )

    def for_hardware(self) -> HardwareConfig:
        flags = {name: value for name, value in self.trainer.items() if name in HardwareConfig.model_fields}
        return self.part(HardwareConfig, has_deepspeed=bool(self.trainer.get("deepspeed")), **flags)

    def stage_has(self, group: type[Options]) -> bool:
        return any(issubclass(options, group) for options in self.stage_options)

    @property
    def samples(self) -> bool:
        """Tells whether the model trains on its own completions."""
        return self.stage_has(RolloutOptions) or self.distill_on == "samples"

    @property
    def generates(self) -> bool:
        return self.samples or self.predict_with_generate

    def in_effect(self) -> dict[str, Any]:
        """Returns the options that apply to this stage and tuning method, with their values."""
        methods, of_stage = self.marked(Methods), self.stage_option_names()
        return {
            name: getattr(self, name)
            for group in self.groups()
            if group is not GenerationOptions or self.generates
            for name in group.declared_names()
            if name in of_stage and (name not in methods or self.finetuning_type in methods[name].names)
        }

    def resumed_run(self) -> Path | None:
        """Finds the run that would be resumed. Its checkpoint is chosen only once the model is open."""
        if not self.output_dir:
            return None
        requested = self.trainer.get("resume_from_checkpoint")
        folder = Path(requested if isinstance(requested, str) else self.output_dir)
        is_unfinished = any(folder.glob("checkpoint-*")) and not (folder / RESULTS).exists()
        return folder if (requested or (requested is None and is_unfinished)) and is_run(folder) else None
