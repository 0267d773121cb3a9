"""Runs a GGUF file in llama-server, and compares it with the run."""

import logging
import operator
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx2

from llmtune.commands.export.gguf.llama_cpp import NO_BACKTRACE, LlamaCpp, last_lines
from llmtune.commands.export.outputs import CHATS
from llmtune.commands.export.trained import Trained
from llmtune.commands.inference.inputs import Inputs, dataset_names
from llmtune.commands.inference.model import Model
from llmtune.core import servers
from llmtune.core.config.command_options import ExportConfig
from llmtune.core.config.requests import parse_request
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.examples import shared_length
from llmtune.data.formats.layouts import Chat
from llmtune.errors import UsageError
from llmtune.models.loading.source import ModelSource

logger = logging.getLogger(__name__)

_PROMPTS, _NEW_TOKENS, _LONGEST_PROMPT = 32, 64, 1984
_GOOD, _BROKEN = 0.9, 0.5  # shares of tokens that agree
_REMEDY = "--verify_gguf false would keep the file unchecked."
_BUILT_IN_CHATS = [
    *(Chat(chat.messages[:1]) for chat in CHATS),
    Chat([*CHATS[0].messages, {"role": "user", "content": "Café 海 🙂:\n\n  x_1 = 1234.5;\tWHY?"}]),
]


def sample_prompts(source: ModelSource, config: ExportConfig) -> tuple[list[Chat], str]:
    """Returns chats to compare on, from `--dataset` or else from the run's own data, and says which."""
    recorded = [*source.run.get("eval_dataset", {}).values(), *source.run.get("dataset", [])]
    if dataset := config.dataset or [spec for spec in recorded if Path(spec).exists()][:1]:
        flags = {
            "dataset": dataset if isinstance(dataset[0], str) else dataset[0],
            "max_samples": config.max_samples or _PROMPTS,
            "encoding": None if config.dataset else source.run.get("encoding"),
        }
        request = parse_request(
            "predict", {"model_name_or_path": config.model_name_or_path, "use_cpu": True, **flags}
        )
        try:
            model = Model(config.model_name_or_path, source, request)
            limit = min(model.longest - 1, _LONGEST_PROMPT)
            prompts = Inputs(model.data, PromptEncoder(model.use_template(), limit))
            texts = [prompt for prompt in prompts if not prompt.has_images]
            if not texts:
                raise UsageError("Every prompt of --dataset has an image, which the GGUF file cannot read.")
            chats = [Chat(prompt.messages, prompt.tools, prompt.options or {}) for prompt in texts]
            return chats, f"prompts of {', '.join(dataset_names(dataset))}"
        except UsageError:
            if config.dataset:
                raise
            logger.info(
                "The run's data gives no prompts, so the file is checked on built-in ones. See --dataset."
            )
    return _BUILT_IN_CHATS, "built-in prompts"


def verify(
    llama_cpp: LlamaCpp, file: Path, trained: Trained, chats: Sequence[Chat], origin: str
) -> dict[str, str]:
    """Refuses a file that builds other prompts or does not stop, and describes how far its outputs agree."""
    renderer, positions = trained.renderer, trained.source.positions or _LONGEST_PROMPT + _NEW_TOKENS
    prompts = [renderer.prompt(chat) for chat in chats]
    with _llama_server(llama_cpp, file, max(map(len, prompts)) + 2 * _NEW_TOKENS) as server:
        plain = [chat for chat in chats if not chat.options and _has_only_texts(chat)]
        compared = [
            *_BUILT_IN_CHATS,
            *(chat for chat in plain if not (chat.tools or chat in _BUILT_IN_CHATS)),
        ]
        for chat in compared:
            if departure := _other_ids(server, chat, renderer):
                raise UsageError(
                    f"The export is not kept: llama.cpp builds another prompt than the run does. {departure} "
                    f"{_REMEDY}"
                )
        departures = (_other_ids(server, chat, renderer) for chat in plain if chat.tools)
        if departure := next(filter(None, departures), None):  # it drops the fields that it does not know
            logger.warning("llama.cpp lists the tools otherwise than the run does. %s", departure)
        _require_stop(server, prompts[0], renderer)
        completions = [
            _complete(server, ids, min(_NEW_TOKENS, positions - len(ids)))["tokens"] for ids in prompts
        ]

    # The run reads llama.cpp's tokens. If it would have chosen each of them, its own completion is the same.
    chosen = trained.likeliest(prompts, completions)
    matches = [list(map(operator.eq, *pair)) for pair in zip(completions, chosen, strict=True)]
    share = sum(map(sum, matches)) / sum(map(len, matches))
    if share < _BROKEN:
        raise UsageError(
            f"The export is not kept: llama.cpp chooses the run's token only {share:.0%} of the time. "
            f"Try a --gguf_type with more bits. {_REMEDY}"
        )
    if share < _GOOD:
        logger.warning(
            "The GGUF file often departs from the run. A --gguf_type with more bits would be closer."
        )
    same, tokens = sum(map(all, matches)), sum(map(len, matches))
    return {
        "prompt ids": f"llama.cpp builds the run's for all {len(compared)} chats, and stops at its end token",
        "agreement": f"on {len(chats)} {origin}, {same} greedy completions equal the run's, and "
        f"{share:.1%} of {tokens:,} tokens are the run's choice",
    }


def _has_only_texts(chat: Chat) -> bool:
    is_text = all(message.keys() == {"role", "content"} for message in chat.messages)
    return is_text and chat.messages[-1]["role"] != "assistant"


@contextmanager
def _llama_server(llama_cpp: LlamaCpp, file: Path, context: int) -> Iterator[servers.Address]:
    [program] = llama_cpp.programs("llama-server")
    address, log = servers.free_address(), file.with_suffix(".log")
    command = [program, "--model", str(file), "--host", address.host, "--port", str(address.port)]
    command += ["--jinja", "--ctx-size", str(context), "--parallel", "1"]
    try:
        with (
            log.open("wb") as output,
            servers.running(command, address, stdout=output, stderr=output, env=os.environ | NO_BACKTRACE),
        ):
            yield address
    except httpx2.TransportError:
        raise UsageError(
            f"The export is not kept, because llama-server cannot run it:\n{last_lines(log.read_bytes())}\n"
            f"{llama_cpp.remedy} {_REMEDY}"
        ) from None
    finally:
        log.unlink(missing_ok=True)


def _post(server: servers.Address, path: str, **body: Any) -> Any:
    response = server.request(path, body)
    if not response.is_success:
        cause = last_lines(response.content)
        raise UsageError(f"The export is not kept, because llama-server fails on it:\n{cause}\n{_REMEDY}")
    return response.json()


def _complete(server: servers.Address, ids: list[int], tokens: int, **options: Any) -> Any:
    options |= {"temperature": 0, "repeat_penalty": 1, "return_tokens": True}
    options["cache_prompt"] = False  # b9222 aborts when a model with recurrent layers gets a prompt twice
    try:
        return _post(server, "/completion", prompt=ids, n_predict=tokens, **options)
    except UsageError as error:
        if tokens == 1 or "Failed to parse" not in str(error):
            raise
    return _complete(server, ids, tokens // 2, **options)  # llama-server refuses a text that is not UTF-8


def _other_ids(server: servers.Address, chat: Chat, renderer: ChatRenderer) -> str | None:
    """Says where llama.cpp's prompt departs from the run's, if it does."""
    text = _post(server, "/apply-template", messages=chat.messages, tools=chat.tools or [])["prompt"]
    found = _post(server, "/tokenize", content=text, add_special=True)["tokens"]
    if found == (wanted := renderer.prompt(chat)):
        return None
    start = max(shared_length(found, wanted) - 2, 0)
    ours, theirs = (
        renderer.tokenizer.convert_ids_to_tokens(ids[start : start + 8]) for ids in (wanted, found)
    )
    return f"From token {start} on, the run has {ours}, and llama.cpp has {theirs}."


def _require_stop(server: servers.Address, ids: list[int], renderer: ChatRenderer) -> None:
    if _complete(server, ids, 2, logit_bias=[[renderer.end_id, 1e4]])["stop_type"] != "eos":
        end = renderer.tokenizer.decode([renderer.end_id])
        raise UsageError(f"The export is not kept: llama.cpp does not stop at the end token {end}. {_REMEDY}")
