"""Uses a language model with a value head as the reward. It reads completions as text, under its template."""

import logging
from collections.abc import Sequence
from functools import partial

from llmtune.core.config.data_options import ChatConfig
from llmtune.data.chat.preprocessing import open_preprocessor
from llmtune.data.chat.templates import install_template
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.data.images.ids import start_at_least
from llmtune.models.auxiliary import Policy, can_share, on_base_of
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.source import ModelSource
from llmtune.models.modules import has_prefix
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.value_head import ValueHead, find_value_head
from llmtune.models.vision.inputs import vision_of
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.base import LoadedRewardModel

logger = logging.getLogger(__name__)


class RewardModel:
    def __init__(self, name: str, source: ModelSource, chat: ChatConfig) -> None:
        if not source.tokenizer.chat_template:
            logger.warning("%s has no chat template, so it reads the messages as plain text.", name)
            install_template(source.tokenizer, "plain")
        self.name, self.source, self._head = name, source, find_value_head(source)
        self.preprocessor = open_preprocessor(source.tokenizer, source.stops, chat, images=source.images)
        self._renderer = self.preprocessor.renderer
        self._has_cut = False

    def load(
        self, placement: Placement, policy: Policy | None = None, with_images: bool = False
    ) -> LoadedRewardModel:
        model, is_shared = self.build(self.source, placement, policy, with_images)
        assert model.value_head is not None
        if policy and policy.source.quantization and not self.source.is_quantized:
            logger.info(
                "%s was not trained quantized. --reward_model_quantization_bit saves memory.", self.name
            )
        words = (
            "on the policy's weights" if is_shared else f"a separate model {placement}{self.source.in_bits}"
        )
        score, stats = partial(_score, model), model.value_head.score_stats
        return LoadedRewardModel(self.name, model.requires_grad_(False), words, self.encode, score, stats)

    def build(
        self, source: ModelSource, placement: Placement, policy: Policy | None, with_images: bool = False
    ) -> tuple[ModelWrapper, bool]:
        """Returns a new instance of the model, and whether it shares the policy's base."""
        images = source.images if with_images or (policy and vision_of(policy.model.paths)) else None
        paths = None
        if policy and placement == policy.model.placement and can_share(source, policy):
            lm, is_shared = on_base_of(policy.model.lm, source), True
            if not images:  # which its own processor and its own adapter may turn into other features
                paths = policy.model.paths  # they were compared on that very base
                paths = paths.padded() if has_prefix(lm) else paths
        else:
            lm, is_shared = load_frozen(source, placement), False
        paths = paths or choose_paths(lm, placement, source.tokenizer.encode(self._renderer.sample), images)
        return ModelWrapper(lm, placement, paths, value_head=ValueHead(lm, self._head), gives=None), is_shared

    def encode(self, chat: Chat) -> list[int]:
        ids = self._renderer.ended(self.preprocessor.formatted(chat))
        limit = self.source.text_positions or len(ids)
        if len(ids) > limit and not self._has_cut:
            self._has_cut = True
            logger.warning("%s reads %d tokens, so it sees only the end of longer chats.", self.name, limit)
        return ids[start_at_least(ids, max(len(ids) - limit, 0)) :]


def _score(model: ModelWrapper, chats: Sequence[list[int]], budget: int) -> list[float]:
    examples = [Example(0, [TokenSequence.unlabelled(ids)]) for ids in chats]
    return [output.end_values.item() for output in model.infer(examples, budget)]
