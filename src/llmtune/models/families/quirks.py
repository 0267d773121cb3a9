"""Says in which ways an architecture differs from Llama's, for loading, kernels, training and export."""

from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from llmtune.core.config.model_options import ModelOptions

RECURRENT_LAYER_TYPES = {"linear_attention", "conv", "hybrid"}


class Quirks:
    """The defaults read the names that transformers' configs share, so they also suit a model's own code.

    A subclass in this package overrides them for its `model_type`.
    """

    model_type: ClassVar[str]
    takes_ptuning: ClassVar = False  # a checkpoint of ChatGLM's own scripts
    card_imports: ClassVar[tuple[str, ...]] = ()  # the lines without which transformers cannot load a run
    export_usage: ClassVar[str | None] = None  # the code on an export's card, if it is not transformers' own

    def __init__(self, config: PreTrainedConfig) -> None:
        self.config = config

    @property
    def logit_scale(self) -> float:
        """Returns the factor on lm_head's output. The names are Cohere's, Falcon-H1's and Granite's."""
        scale = self._get("logit_scale") or self._get("lm_head_multiplier") or 1.0
        return scale / (self._get("logits_scaling") or 1.0)

    @property
    def logit_softcap(self) -> float | None:
        return self._get("final_logit_softcapping")

    @property
    def has_alibi(self) -> bool:
        return bool(self._get("alibi"))

    @property
    def has_sliding_window(self) -> bool:
        if layer_types := self._get("layer_types"):
            return "sliding_attention" in layer_types
        return bool(self._get("sliding_window"))

    @property
    def other_layer_types(self) -> set[str]:
        """Returns the types of layer that are not ordinary attention, such as convolutions."""
        return set(self._get("layer_types") or ()) - {"full_attention", "sliding_attention"}

    @property
    def has_recurrent_layers(self) -> bool:
        """Tells whether some layers pass a state along: linear attention, state spaces or convolutions."""
        return bool(self.other_layer_types & RECURRENT_LAYER_TYPES)

    @property
    def router_loss_weight(self) -> float | None:
        return self._get("router_aux_loss_coef", self._get("aux_loss_coef"))

    @property
    def has_draft_layers(self) -> bool:
        """Tells whether the files have layers that only speed up decoding, and are not loaded."""
        return bool(getattr(self.config, "num_nextn_predict_layers", 0))

    def check_loss_on_prompts(self) -> None:
        """Refuses to train on the tokens of a prompt, if the model cannot."""

    def adjust_ptuning_keys(self, keys: Tensor) -> None:
        """Changes a P-tuning checkpoint's keys [positions, layers, heads, dim] in place, to suit peft."""

    def finish_export(self, folder: Path, tokenizer: PreTrainedTokenizerBase, options: ModelOptions) -> None:
        """Changes the files of an export after they are verified."""

    def _get(self, name: str, default: Any = None) -> Any:
        return getattr(self.config.get_text_config(), name, default)
