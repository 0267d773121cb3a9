"""Supervised fine-tuning: next-token loss on the answers in chats."""

from llmtune.config.options import Config
from llmtune.data.chats import ChatEncoder
from llmtune.data.rendering import ChatRenderer
from llmtune.data.templates import install_template
from llmtune.engine.next_token import NextTokenStage
from llmtune.models.loader import TemplateTokens
from llmtune.models.source import ModelSource


class SupervisedFineTuning(NextTokenStage):
    next_flags = "--stage sft --dataset MORE_CHATS --output_dir DIR"

    def __init__(self, config: Config, source: ModelSource) -> None:
        super().__init__(config, source)
        template = install_template(source.tokenizer, config.template)
        renderer = ChatRenderer(source.tokenizer, source.stops)
        self.encoder = ChatEncoder(renderer, self.cutoff_len, config.train_on_prompt)
        self.template_tokens = TemplateTokens(renderer.end_id, renderer.control_ids())
        self.facts["template"] = f"{template}; answers end in {source.tokenizer.decode([renderer.end_id])}"
