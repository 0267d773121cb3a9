"""A run of the rm stage as the reward. It reads each answer as text, under its own template."""

import logging
from collections.abc import Sequence

from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.rendering import ChatRenderer
from llmtune.data.sequences import Example, TokenSequence
from llmtune.models.companions import can_share, on_base_of
from llmtune.models.loader import load_frozen
from llmtune.models.placement import Placement
from llmtune.models.prefix import has_prefix
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer
from llmtune.models.source import ModelSource
from llmtune.models.value_head import ValueHead, find_value_head
from llmtune.rl.rewards import Completion

logger = logging.getLogger(__name__)


class RewardModel:
    model: Scorer

    def __init__(self, name: str, source: ModelSource, config: Config) -> None:
        self._head_file = find_value_head(source, config)
        self.name, self.source, self._config = name, source, config
        self._renderer = ChatRenderer(
            source.tokenizer, source.stops, config.split_special_tokens, config.template_date
        )
        self._has_cut = False

    def load(self, placement: Placement, policy: Scorer, policy_source: ModelSource) -> str:
        """Returns where it is, in words."""
        self.model, shared = self.build(self.source, placement, policy, policy_source)
        self.model.requires_grad_(False)
        if policy_source.quantization and not self.source.is_quantized:
            logger.info(
                "%s was not trained quantized. --reward_model_quantization_bit saves memory.", self.name
            )
        return "on the policy's weights" if shared else f"a separate model {placement}{self.source.in_bits}"

    def build(
        self, source: ModelSource, placement: Placement, policy: Scorer, policy_source: ModelSource
    ) -> tuple[Scorer, bool]:
        """A new instance, and whether it shares the policy's base."""
        config = self._config
        shared = placement == policy.placement and can_share(source, policy.lm, policy_source, config)
        lm = on_base_of(policy.lm, source) if shared else load_frozen(source, config, placement)
        scorer = Scorer(lm, placement)
        pack = bool(policy.kernels) if shared else config.packing  # its fallback has been announced
        choose_paths(scorer, source.tokenizer.encode(self._renderer.sample), pack)
        scorer.value_head, scorer.values_only = ValueHead(lm), True
        scorer.value_head.load(self._head_file)
        return scorer, shared

    def __call__(self, completions: Sequence[Completion], state: TrainerState, budget: int) -> list[float]:
        examples = [
            Example(each.prompt.row, [TokenSequence.unlabelled(self._fit(self._renderer.ended(each.chat)))])
            for each in completions
        ]
        return [scores.end_values.item() for scores in self.model.infer(examples, budget)]

    def _fit(self, ids: list[int]) -> list[int]:
        taken = self.model.lm.active_peft_config.num_virtual_tokens if has_prefix(self.model.lm) else 0
        limit = self.source.positions - taken if self.source.positions else len(ids)
        if len(ids) > limit and not self._has_cut:
            self._has_cut = True
            logger.warning("%s reads %d tokens, so it sees only the end of longer chats.", self.name, limit)
        return ids[-limit:]
