"""A run of the rm stage as the reward. It reads each answer as text, under its own template."""

import logging
from collections.abc import Sequence

from transformers import TrainerState

from llmtune.config.options import Config
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.models.companions import can_share, on_base_of
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.prefix import has_prefix
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.scorer import Scorer
from llmtune.models.value_head import ValueHead, find_value_head
from llmtune.rl.rewards.base import Completion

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

    def load(
        self, placement: Placement, policy: Scorer | None = None, policy_source: ModelSource | None = None
    ) -> str:
        """Returns where it is, in words."""
        self.model, shared = self.build(self.source, placement, policy, policy_source)
        self.model.requires_grad_(False)
        if policy_source and policy_source.quantization and not self.source.is_quantized:
            logger.info(
                "%s was not trained quantized. --reward_model_quantization_bit saves memory.", self.name
            )
        return "on the policy's weights" if shared else f"a separate model {placement}{self.source.in_bits}"

    def build(
        self,
        source: ModelSource,
        placement: Placement,
        policy: Scorer | None,
        policy_source: ModelSource | None,
    ) -> tuple[Scorer, bool]:
        """A new instance, and whether it shares the policy's base."""
        config = self._config
        if (
            policy
            and policy_source
            and placement == policy.placement
            and can_share(source, policy.lm, policy_source, config)
        ):
            scorer, shared = Scorer(on_base_of(policy.lm, source), placement), True
            scorer.take_paths_of(policy)  # probed on that very base
            scorer.kernels = () if has_prefix(scorer.lm) else scorer.kernels
        else:
            scorer, shared = Scorer(load_frozen(source, config, placement), placement), False
            choose_paths(scorer, source.tokenizer.encode(self._renderer.sample), config.packing)
        scorer.value_head, scorer.values_only = ValueHead(scorer.lm), True
        scorer.value_head.load(self._head_file)
        return scorer, shared

    def __call__(self, completions: Sequence[Completion], state: TrainerState, budget: int) -> list[float]:
        return self.score([self.encode(each.chat) for each in completions], budget)

    def score(self, rows: Sequence[list[int]], budget: int) -> list[float]:
        examples = [Example(0, [TokenSequence.unlabelled(ids)]) for ids in rows]
        return [scores.end_values.item() for scores in self.model.infer(examples, budget)]

    def encode(self, chat: Chat) -> list[int]:
        ids = self._renderer.ended(chat)
        limit = self.source.text_positions or len(ids)
        if len(ids) > limit and not self._has_cut:
            self._has_cut = True
            logger.warning("%s reads %d tokens, so it sees only the end of longer chats.", self.name, limit)
        return ids[-limit:]
