"""Speaks to one vLLM server through its API, with token ids in and out."""

import asyncio
import functools
import logging
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import aiohttp

from llmtune.core.redaction import redact
from llmtune.errors import RolloutError, first_line
from llmtune.generation.sampling import Decoding, SampledTokens

logger = logging.getLogger(__name__)

KEY_VARIABLE = "VLLM_API_KEY"  # the one that the server reads
VERSION_PREFIX = "llmtune-"
AT_ONCE, _SECONDS_BETWEEN_TRIES, _SECONDS_BETWEEN_LOOKS = 256, 1, 10
# What a request leaves out, the server takes from the model's generation settings.
_NEUTRAL = {"ignore_eos": True, "presence_penalty": 0, "frequency_penalty": 0}
_OF_DECODING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")

Result = TypeVar("Result")


class CompletionRequest(NamedTuple):
    prompt: tuple[int, ...]
    seed: int
    limit: int  # the most tokens to sample


class Version(NamedTuple):
    """Names the policy's weights at one step, by the folder that they go through."""

    folder: Path
    is_adapter: bool  # or they replace all of the server's weights


class _Unavailable(Exception):
    """The server may be restarting, so it is worth asking again."""


class VllmServer:
    """An adapter is sent whenever the server does not list it.

    A server with a `log` is the run's own. Nobody will restart it, so it is not waited for.
    """

    def __init__(
        self, url: str, stops: Collection[int], decoding: Decoding, patience: float, log: Path | None = None
    ) -> None:
        self._url, self.name = url.rstrip("/").removesuffix("/v1"), f"The vLLM server at {redact(url)}"
        self._stops, self._decoding, self._patience = stops, decoding, patience
        self._log, self._base = log, dict[str, Any]()

    async def check(self, text: str, ids: list[int], longest: int) -> None:
        """Refuses a server that gives `text` other ids, or that cannot sample as the run must."""
        await self._retrying(lambda session: self._check(session, text, ids, longest))

    async def command(self, path: str, **body: object) -> None:
        """Posts to one of the endpoints that pause the server, put it to sleep or update its weights."""
        try:
            async with self._session() as session:
                await self._request(session, path, body, self._patience)
        except (_Unavailable, RolloutError) as error:
            if self._log:
                raise self._failure(error) from None
            raise RolloutError(
                f"{self.name} does not take the policy's weights. Start it anew, with the settings of "
                f"docs/vllm.md for all weights.\n{error}"
            ) from None

    async def require_original_weights(self) -> None:
        version = ""
        with suppress(_Unavailable, RolloutError):  # only a server that takes all weights has this endpoint
            async with self._session() as session:
                version = await self._version(session)
        if version.startswith(VERSION_PREFIX):
            raise RolloutError(f"{self.name} has the weights that an earlier run sent it. Restart it.")

    async def sample(
        self, version: Version | None, requests: Sequence[CompletionRequest]
    ) -> list[SampledTokens]:
        """Without a `version`, it samples the model that the server was started on."""
        done: dict[CompletionRequest, SampledTokens] = {}  # which a restart does not lose
        slots = asyncio.Semaphore(AT_ONCE)

        async def sample_one(session: aiohttp.ClientSession, request: CompletionRequest) -> None:
            model = version.folder.name if version and version.is_adapter else self._base["id"]
            async with slots:
                done[request] = await self._complete(session, model, request)

        async def sample_the_rest(session: aiohttp.ClientSession) -> None:
            if version and version.is_adapter:
                await self._send(session, version.folder)
            else:
                await self._require_version(session, version)
            remaining = [request for request in requests if request not in done]
            tasks = [asyncio.create_task(sample_one(session, request)) for request in remaining]
            try:
                # A long completion and a hung server are both silent, but only one answers other requests.
                pending = set(tasks)
                while pending:
                    ended, pending = await asyncio.wait(
                        pending, timeout=_SECONDS_BETWEEN_LOOKS, return_when=asyncio.FIRST_EXCEPTION
                    )
                    await (asyncio.gather(*ended) if ended else self._models(session))
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            if not (version and version.is_adapter):
                await self._require_version(session, version)

        await self._retrying(sample_the_rest, progress=lambda: len(done))
        return [done[request] for request in requests]

    async def forget(self, adapter: Path) -> None:
        """Unloads an adapter. A server that is down has lost it already."""
        try:
            async with self._session() as session:
                body = {"lora_name": adapter.name}
                await self._request(session, "/v1/unload_lora_adapter", body, _SECONDS_BETWEEN_LOOKS)
        except (_Unavailable, RolloutError) as error:
            logger.debug("%s did not unload %s: %s", self.name, adapter.name, error)

    async def _check(self, session: aiohttp.ClientSession, text: str, ids: list[int], longest: int) -> None:
        await self._models(session)
        base, positions = self._base["id"], self._base["max_model_len"]
        if positions < longest:
            raise RolloutError(
                f"{self.name} takes {positions:,} tokens, and a prompt with its completion may have "
                f"{longest:,}. Raise its --max-model-len, or lower --cutoff_len or --max_new_tokens."
            )
        body = {"model": base, "prompt": text, "add_special_tokens": False}
        if (await self._request(session, "/tokenize", body, self._patience))["tokens"] != ids:
            raise RolloutError(f"{self.name} serves {self._base['root']}, which has another tokenizer.")
        if self._decoding.temperature != 1:
            body = {"model": base, "prompt": ids[:1], "max_tokens": 1, "logprobs": 1, "top_k": 1}
            reply = await self._request(session, "/v1/completions", body | {"temperature": 1}, None)
            if reply["choices"][0]["logprobs"]["token_logprobs"][0] != 0:  # top-k has left one token
                raise RolloutError(
                    f"{self.name} gives log-probabilities without --temperature. Start it with "
                    "--logprobs-mode processed_logprobs."
                )

    async def _models(self, session: aiohttp.ClientSession) -> set[str]:
        """Returns the names of the base and the adapters."""
        try:
            models = (await self._request(session, "/v1/models", None, self._patience))["data"]
            base = {key: models[0][key] for key in ("id", "root", "max_model_len")}
        except (LookupError, TypeError):
            raise RolloutError(f"{self.name} does not answer as vLLM does.") from None
        self._base = self._base or base
        if base["root"] != self._base["root"]:
            raise RolloutError(f"{self.name} served {self._base['root']}, and now serves {base['root']}.")
        return {model["id"] for model in models}

    async def _version(self, session: aiohttp.ClientSession) -> str:
        return str((await self._request(session, "/weight_info", None, self._patience))["weight_version"])

    async def _require_version(self, session: aiohttp.ClientSession, version: Version | None) -> None:
        await self._models(session)
        if version and await self._version(session) != version.folder.name:
            raise RolloutError(f"{self.name} has lost the policy's weights, to a restart or to another run.")

    async def _send(self, session: aiohttp.ClientSession, adapter: Path) -> None:
        if adapter.name in await self._models(session):
            return
        try:
            body = {"lora_name": adapter.name, "lora_path": str(adapter)}
            await self._request(session, "/v1/load_lora_adapter", body, self._patience)
        except (RolloutError, _Unavailable) as error:
            if adapter.name in await self._models(session):  # another rank was faster
                return
            if self._log:
                raise self._failure(error) from None
            raise RolloutError(
                f"{self.name} does not load the adapter. It needs --enable-lora, a --max-lora-rank that "
                "is high enough and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, and it must be able to read "
                f"{adapter.parent}.\n{error}"
            ) from None

    async def _complete(
        self, session: aiohttp.ClientSession, model: str, request: CompletionRequest
    ) -> SampledTokens:
        body = _NEUTRAL | {
            **{"model": model, "prompt": request.prompt, "seed": request.seed, "max_tokens": request.limit},
            **{name: getattr(self._decoding, name) for name in _OF_DECODING},
            "stop_token_ids": list(self._stops),
            **{"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True},
        }
        choice = (await self._request(session, "/v1/completions", body, None))["choices"][0]
        ids = choice["token_ids"]
        if choice["finish_reason"] not in ("stop", "length"):
            raise _Unavailable(f"a completion ended with {choice['finish_reason']}")
        if len(ids) < request.limit and ids[-1] not in self._stops:
            raise RolloutError(
                f"{self.name} ends completions by the model's own generation settings. Start it with "
                "--generation-config vllm."
            )
        return SampledTokens(ids, choice["logprobs"]["token_logprobs"])

    async def _retrying(
        self, work: Callable[[aiohttp.ClientSession], Awaitable[None]], progress: Callable[[], int] = int
    ) -> None:
        deadline, reached = 0.0, None
        while True:
            try:
                async with self._session() as session:
                    return await work(session)
            except _Unavailable as error:
                if self._log:
                    raise self._failure(error) from None
                if progress() != reached:
                    deadline, reached = time.monotonic() + self._patience, progress()
                    logger.warning(
                        "%s is unavailable (%s). Trying for %g s.", self.name, error, self._patience
                    )
                if time.monotonic() > deadline:
                    raise RolloutError(
                        f"{self.name} has been unavailable for {self._patience:g} s: {error}"
                    ) from None
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    def _failure(self, error: Exception) -> RolloutError:
        assert self._log is not None
        return RolloutError(f"{self.name} has failed: {error}\n{first_error_in(self._log)}")

    def _session(self) -> aiohttp.ClientSession:
        key = os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return aiohttp.ClientSession(headers=headers, connector=aiohttp.TCPConnector(limit=0))

    async def _request(
        self, session: aiohttp.ClientSession, path: str, body: object, seconds: float | None
    ) -> Any:
        method, timeout = "GET" if body is None else "POST", aiohttp.ClientTimeout(seconds)
        try:
            async with session.request(method, self._url + path, json=body, timeout=timeout) as response:
                if response.ok:
                    return await response.json() if response.content_type == "application/json" else None
                status, text = response.status, (await response.text(errors="replace"))[:500]
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _Unavailable(redact(first_line(error))) from None
        has_lost_adapter = status == HTTPStatus.NOT_FOUND and path == "/v1/completions"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or has_lost_adapter:
            raise _Unavailable(f"{path} gave {status}: {text}")
        hint = f" Set {KEY_VARIABLE}." if status == HTTPStatus.UNAUTHORIZED else ""
        raise RolloutError(f"{self.name} answered {path} with {status}: {text}{hint}")


async def sample_on(
    servers: Sequence[VllmServer], version: Version | None, requests: list[CompletionRequest], first: int = 0
) -> list[SampledTokens]:
    """A prompt's completions go to one server, which then reads that prompt once."""
    prompts = dict.fromkeys(request.prompt for request in requests)
    server_of = {prompt: servers[index % len(servers)] for index, prompt in enumerate(prompts, first)}
    shares: dict[VllmServer, list[CompletionRequest]] = {}
    for request in requests:
        shares.setdefault(server_of[request.prompt], []).append(request)
    by_request: dict[CompletionRequest, SampledTokens] = {}
    results = await all_of(server.sample(version, share) for server, share in shares.items())
    for share, sampled in zip(shares.values(), results, strict=True):
        by_request.update(zip(share, sampled, strict=True))
    return [by_request[request] for request in requests]


async def all_of(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def in_background(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop(os.getpid()))


@functools.cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """It keeps running while the main thread trains or scores."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def first_error_in(log: Path) -> str:
    """Quotes the cause of a server's failure. The log's last lines say only that its engine has died."""
    text = re.sub(r"(?m)^(\(.*?\) )?(INFO|WARNING) .*", "", log.read_text(errors="replace"))  # may name one
    cause = re.search(r"(\b\w+(Error|Exception)|\berror): .*", text)
    return f"{cause[0][:500]}\nIts log is {log}." if cause else f"Its log is {log}."
