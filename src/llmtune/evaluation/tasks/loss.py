"""Loss, perplexity and token accuracy, on a chat's answers or on all of a text."""

from collections.abc import Iterator, Mapping

from llmtune.config.inference_options import Request
from llmtune.config.requests import COLUMN_FLAGS, SHAPING, TEMPLATE
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.formats.layouts import ANSWER_COLUMNS, CHAT_COLUMNS
from llmtune.data.splits import first_row
from llmtune.evaluation.items import Item
from llmtune.evaluation.tasks.task import Task
from llmtune.models.loading.source import DEFAULT_CUTOFF
from llmtune.serving.inputs import Rows
from llmtune.serving.model import Model
from llmtune.stages.next_token import perplexity

_EXAMPLES_AT_ONCE = 64
_OF_CHATS = {*COLUMN_FLAGS, *SHAPING, *TEMPLATE, "train_on_prompt", "mask_history", "max_target_length"}


class LossTask(Task):
    def __init__(self, request: Request, model: Model) -> None:
        model.require_language_model("--task loss")
        self._model, config, tokenizer = model, model.config, model.source.tokenizer
        if not config.cutoff_len:  # as in the run, so that this is the figure that it logged
            config.cutoff_len = min(model.source.run.get("cutoff_len", DEFAULT_CUTOFF), model.longest)
        encoder: Encoder
        if self._is_text(request):
            request.refuse(_OF_CHATS, "on plain text")
            ends = config.add_eos_token and tokenizer.eos_token_id is not None
            config = config.model_copy(update={"stage": "pt"})
            encoder = DocumentEncoder(tokenizer, model.longest, ends)
            model.facts["blocks"] = f"{model.longest:,} tokens"
        else:
            encoder = ChatEncoder(
                model.use_template(), model.longest, config.train_on_prompt, config.mask_history
            )
        self._rows, self._by_row = Rows(config, encoder), isinstance(encoder, ChatEncoder)
        self.files, model.facts["data"] = self._rows.files, str(self._rows)

    def run(self) -> Iterator[Item]:
        scorer, blocks = self._model.load(), 0
        for batch in self._rows.batches(_EXAMPLES_AT_ONCE):
            for example, scores in zip(batch, scorer.infer(batch, self._model.budget), strict=True):
                tallies = {
                    "tokens": example.targets,
                    "loss_sum": -scores.logprobs.sum().item(),
                    "right": scores.is_top.sum().item(),
                }
                yield Item(f"row {example.row}" if self._by_row else f"block {blocks}", tallies, tallies)
                blocks += 1

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss_sum"] / sums["tokens"]
        return {
            "loss": loss,
            "perplexity": perplexity(loss),
            "token_accuracy": sums["right"] / sums["tokens"],
        }

    def _is_text(self, request: Request) -> bool:
        fields = first_row(self._model.config, for_training=False)
        if request.given & {"text_column", *COLUMN_FLAGS}:
            return "text_column" in request.given
        is_lone = len(fields) == 1 and not fields.keys() & CHAT_COLUMNS
        return is_lone or ("text" in fields and not fields.keys() & {*CHAT_COLUMNS, *ANSWER_COLUMNS})
