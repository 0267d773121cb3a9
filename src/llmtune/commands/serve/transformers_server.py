"""Runs transformers' server, and makes it honour or refuse the request fields that it would ignore."""

import json
from collections.abc import Collection
from typing import Any

from fastapi.responses import JSONResponse
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.completion import CompletionHandler
from transformers.cli.serving.response import ResponseHandler
from transformers.cli.transformers import app

_COMMON = {"model", "stream", "stream_options", "temperature", "top_p", "seed", "generation_config"}
_CHAT = {"tools", "chat_template_kwargs"}
_LEGACY = {"max_tokens", "stop", "frequency_penalty"}
_HONOURED = {
    ChatCompletionHandler: _COMMON | _CHAT | _LEGACY | {"messages", "logit_bias"},
    CompletionHandler: _COMMON | _LEGACY | {"prompt"},
    ResponseHandler: _COMMON | _CHAT | {"input", "instructions", "max_output_tokens"},
}
# These do not change the reply.
_HARMLESS = {
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# The values that ask for what the server does anyway. Any other field must be empty, zero or false.
_NEUTRAL = {
    "best_of": 1,
    "modalities": ["text"],
    "n": 1,
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "truncation": "disabled",
}


def _translate(body: dict[str, Any]) -> None:
    """Rewrites the fields that the server can honour in another form."""
    if body.get("tool_choice") == "none":
        body.pop("tools", None)
        del body["tool_choice"]
    if not body.get("tools"):
        body.pop("parallel_tool_calls", None)
    if limit := body.pop("max_completion_tokens", None):  # which transformers 5.17 does not read
        body["max_tokens"] = limit
    if body.get("temperature"):  # the server samples only if the model's own settings say so
        generation = json.loads(body.get("generation_config") or "{}")
        body["generation_config"] = json.dumps({"do_sample": True, **generation})


def _is_neutral(field: str, value: Any) -> bool:
    return value in (None, _NEUTRAL[field]) if field in _NEUTRAL else not value


def _refusal(field: str, value: Any) -> JSONResponse:
    message = f"--engine transformers does not support {field}={json.dumps(value)}. Try --engine vllm."
    error = {"message": message, "type": "invalid_request_error", "param": field, "code": "unsupported_value"}
    return JSONResponse({"error": error}, status_code=400)


def _check_requests(handler: Any, accepted: Collection[str]) -> None:
    handle_request = handler.handle_request

    async def checked(self: Any, body: dict[str, Any], request_id: str) -> Any:
        _translate(body)
        for field, value in body.items():
            if field not in accepted and not _is_neutral(field, value):
                return _refusal(field, value)
        return await handle_request(self, body, request_id)

    handler.handle_request = checked


# On import, because the processes of --api-server-count import this module and do not run it.
for _handler, _fields in _HONOURED.items():
    _check_requests(_handler, _fields | _HARMLESS)

if __name__ == "__main__":
    app()
