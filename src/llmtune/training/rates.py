"""Gives the default learning rate for a model's size, by one rule for every stage and tuning method.

A wider and deeper model moves further in a step of Adam at the same rate. So the rate follows a power of the
size, through two points: one that was tried on small models, and the published one for 8B.
"""

import math
from typing import NamedTuple

from transformers import PreTrainedConfig

_SMALL, _LARGE = 50e6, 12 * 32 * 4096**2  # the second is Llama 3.1 8B


class Rate(NamedTuple):
    small: float  # at a size of 50M, and below
    large: float  # at 8B

    def at(self, size: float) -> float:
        position = max(math.log(size / _SMALL), 0) / math.log(_LARGE / _SMALL)
        return float(f"{self.small * (self.large / self.small) ** position:.2g}")


def layer_weights(config: PreTrainedConfig) -> int:
    """Estimates the weights in a model's layers. Of a mixture of experts, that is about those in use."""
    text = config.get_text_config()
    return 12 * getattr(text, "num_hidden_layers", 32) * getattr(text, "hidden_size", 1024) ** 2


# "projected" is a prefix behind a network. A plain prefix is an input, and so does not follow the size.
SUPERVISED = {
    "lora": Rate(2e-4, 1e-4),
    "full": Rate(2e-5, 5e-6),
    "freeze": Rate(1e-4, 2e-5),
    "prefix": Rate(1e-2, 1e-2),
    "projected": Rate(2e-4, 1e-4),
    "hypernet": Rate(1e-3, 1e-4),
}
FROM_SCRATCH = Rate(5e-4, 3e-4)
# These losses can be lowered by making all text less likely, so a rate that suits sft damages the model.
PREFERENCE = {
    "lora": Rate(2e-4, 1e-5),
    "full": Rate(1e-6, 5e-7),
    "freeze": Rate(1e-5, 2e-6),
    "prefix": Rate(1e-3, 1e-3),
    "projected": Rate(1e-5, 5e-6),
}
REINFORCEMENT = PREFERENCE | {"lora": Rate(5e-4, 1e-5), "full": Rate(2e-6, 1e-6)}
VALUE_HEAD = Rate(3e-4, 5e-5)  # a step moves its output in proportion to the model's width
