"""Measures loss, perplexity and token accuracy, on a chat's completions or on all of a text."""

from collections.abc import Iterator, Mapping

from llmtune.commands.evaluation.tasks.task import Task
from llmtune.commands.inference.model import Model
from llmtune.core.config.command_options import Request
from llmtune.core.config.data_options import ChatOptions
from llmtune.core.config.requests import COLUMN_FLAGS
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.documents import DocumentEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.formats.layouts import CHAT_COLUMNS, COMPLETION_COLUMNS
from llmtune.data.splits import first_record
from llmtune.rewards.items import Item
from llmtune.rewards.metrics.text import perplexity

_EXAMPLES_AT_ONCE = 64
_OF_CHATS = {*ChatOptions.model_fields, "split_special_tokens", "train_on_prompt", "mask_history"}


class LossTask(Task):
    def __init__(self, request: Request, model: Model) -> None:
        model.require_language_model("--task loss")
        self._model, data, tokenizer = model, model.data, model.source.tokenizer
        encoder: Encoder
        if self._is_text(request):
            request.refuse(_OF_CHATS, "on plain text")
            data = data.replace(reads_documents=True)
            encoder = DocumentEncoder(
                tokenizer, model.longest, model.add_eos_token and tokenizer.eos_token_id is not None
            )
            model.summary["blocks"] = f"{model.longest:,} tokens"
        else:
            encoder = ChatEncoder(
                model.use_template(), model.longest, model.chat.train_on_prompt, model.chat.mask_history
            )
        self._inputs, self._by_record = model.read(encoder, data), isinstance(encoder, ChatEncoder)
        self.files, model.summary["data"] = self._inputs.files, str(self._inputs)
        self.examples = self._inputs

    def run(self) -> Iterator[Item]:
        model, blocks = self._model.load(self._inputs.has_images).model, 0
        for batch in self._inputs.batches(_EXAMPLES_AT_ONCE):
            for example, output in zip(batch, model.infer(batch, self._model.budget), strict=True):
                sums = {
                    "tokens": example.targets,
                    "loss_sum": -output.logprobs.sum().item(),
                    "right": output.is_top.sum().item(),
                }
                yield Item(f"row {example.index}" if self._by_record else f"block {blocks}", sums, sums)
                blocks += 1

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss_sum"] / sums["tokens"]
        return {
            "loss": loss,
            "perplexity": perplexity(loss),
            "token_accuracy": sums["right"] / sums["tokens"],
        }

    def _is_text(self, request: Request) -> bool:
        fields = first_record(self._model.data, for_training=False)
        if request.flags_set & {"text_column", *COLUMN_FLAGS}:
            return "text_column" in request.flags_set
        is_lone = len(fields) == 1 and not fields.keys() & CHAT_COLUMNS
        return is_lone or ("text" in fields and not fields.keys() & {*CHAT_COLUMNS, *COMPLETION_COLUMNS})
