"""Samples the policy's completions on vLLM servers, which read its adapter from the run's directory."""

import asyncio
import functools
import os
import secrets
import shutil
import threading
from collections.abc import Coroutine, Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

import torch
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from llmtune.core import atomic
from llmtune.core.config.stage_options import OnlineConfig
from llmtune.core.file_names import SENT_ADAPTERS
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import gathered
from llmtune.errors import RolloutError, UsageError
from llmtune.generation.sampling import Decoding, SampledTokens
from llmtune.generation.vllm_server import CompletionRequest, VllmServer
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.stacking import is_stackable
from llmtune.models.weights import adapter_of
from llmtune.models.wrapper import ModelWrapper
from llmtune.rewards.user_code.time_limit import TimeLimit
from llmtune.rl.vllm_experts import for_vllm
from llmtune.training.trainer import Trainer

Result = TypeVar("Result")

# The mean difference of log-probabilities that rounding can explain, in nats a token.
_MAX_DIFFERENCE, _MAX_QUANTIZED_DIFFERENCE = 0.15, 0.5
_PROBE, _PROBES, _PROBE_TOKENS = "Once upon a time, 12,345 naïve cafés\n\tin 北京 said:", 4, 32


class VllmSampler:
    """Every rank asks the servers for its own completions, and the first one writes the adapter."""

    def __init__(
        self,
        config: OnlineConfig,
        source: ModelSource,
        renderer: ChatRenderer,
        longest_prompt: int,
        new_tokens: int,
    ) -> None:
        self.decoding, longest = Decoding(new_tokens, config.temperature), longest_prompt + new_tokens
        self._servers = [
            VllmServer(url, renderer.stops, config.temperature, config.vllm_server_timeout)
            for url in config.vllm_server_url
        ]
        self._probe = renderer.tokenizer.encode(_PROBE, add_special_tokens=False)
        self._longest, self._overlaps = longest, config.overlap_rollouts
        self._nesting = source.nesting
        self.max_logp_difference = _MAX_QUANTIZED_DIFFERENCE if source.is_quantized else _MAX_DIFFERENCE
        self._adapters: dict[int, Path] = {}  # by the step whose weights each has; the last is the current
        self._ahead: tuple[list[CompletionRequest], Future[list[SampledTokens]], Path] | None = None
        _wait(_start(_all(server.check(_PROBE, self._probe, longest) for server in self._servers)))

    def __str__(self) -> str:
        count = len(self._servers)
        return f"on {count} vLLM server{'s' * (count > 1)}" + ", one step ahead" * self._overlaps

    def update(self, policy: ModelWrapper, trainer: Trainer) -> None:
        """Has the completions that follow come from the policy as it is now. Every rank must call this."""
        step, is_first = trainer.state.global_step, not self._adapters
        if step in self._adapters:
            return
        with gathered(weight for name, weight in policy.lm.named_parameters() if ".lora_" in name):
            adapter = mesh.gather(lambda: None if mesh.rank else self._write(policy, trainer))[0]
        assert adapter is not None
        self._drop(keep=self._ahead[2] if self._ahead else None)
        self._adapters[step] = adapter
        if is_first:
            self._require_same_base(policy, trainer)

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        micro_batch_tokens: int,
        limits: Sequence[int] | None = None,
        wants_output: bool = False,
    ) -> list[SampledTokens]:
        requests = self._requests(prompts, seeds, limits)
        if self._ahead and self._ahead[0] == requests:
            future, self._ahead = self._ahead[1], None
            return _wait(future)
        return _wait(_start(self._sample(self._current, requests)))

    def sample_ahead(self, prompts: Sequence[list[int]], seeds: Sequence[int]) -> None:
        """Starts on completions that a later `sample` will ask for. An error waits for that call."""
        requests = self._requests(prompts, seeds, None)
        self._ahead = requests, _start(self._sample(self._current, requests)), self._current

    def close(self) -> None:
        if self._ahead:
            self._ahead[1].cancel()
        folders = {adapter.parent for adapter in self._adapters.values() if not mesh.rank}
        self._drop()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def _current(self) -> Path:
        return self._adapters[max(self._adapters)]

    def _requests(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int] | None
    ) -> list[CompletionRequest]:
        limits = limits or [self.decoding.max_new_tokens] * len(prompts)
        return [
            CompletionRequest(*request) for request in zip(map(tuple, prompts), seeds, limits, strict=True)
        ]

    async def _sample(self, adapter: Path, requests: list[CompletionRequest]) -> list[SampledTokens]:
        """A prompt's completions go to one server, which then reads that prompt once."""
        indices = {
            prompt: index
            for index, prompt in enumerate(dict.fromkeys(request.prompt for request in requests))
        }
        shares: dict[VllmServer, list[CompletionRequest]] = {}
        for request in requests:
            server = self._servers[(indices[request.prompt] + mesh.rank) % len(self._servers)]
            shares.setdefault(server, []).append(request)
        by_request: dict[CompletionRequest, SampledTokens] = {}
        results = await _all(server.sample(adapter, share) for server, share in shares.items())
        for share, sampled in zip(shares.values(), results, strict=True):
            by_request.update(zip(share, sampled, strict=True))
        return [by_request[request] for request in requests]

    def _write(self, policy: ModelWrapper, trainer: Trainer) -> Path:
        """Each adapter has a new name, because a server caches prompts by it, and may serve other runs."""
        parent = Path(trainer.args.output_dir, SENT_ADAPTERS).resolve()
        folder = parent / f"llmtune-{trainer.state.global_step}-{secrets.token_hex(4)}"
        config, weights = for_vllm(policy.lm, *adapter_of(policy.lm, self._nesting))
        with atomic.saving(parent.parent):
            if not self._adapters:
                shutil.rmtree(parent, ignore_errors=True)  # a run that was killed leaves it
            config.save_pretrained(folder)
            save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME)
        return folder

    def _drop(self, keep: Path | None = None) -> None:
        for step, adapter in list(self._adapters.items()):
            if adapter != keep:
                del self._adapters[step]
                if not mesh.rank:
                    _start(_all(server.forget(adapter) for server in self._servers)).result()
                    shutil.rmtree(adapter, ignore_errors=True)

    def _require_same_base(self, policy: ModelWrapper, trainer: Trainer) -> None:
        """Compares what the models do, because the same base may have another name on each machine."""
        limit = min(_PROBE_TOKENS, self._longest - 1)
        prompt = self._probe[: self._longest - limit]
        requests = [CompletionRequest(tuple(prompt), seed, limit) for seed in range(_PROBES)]

        def ask() -> list[list[SampledTokens]]:
            servers = [] if mesh.rank else self._servers
            return _wait(_start(_all(server.sample(self._current, requests) for server in servers)))

        for server, sampled in zip(self._servers, mesh.gather(ask)[0], strict=True):
            masks = ([False] * len(prompt) + [True] * len(tokens.ids) for tokens in sampled)
            sequences = map(TokenSequence, (prompt + tokens.ids for tokens in sampled), masks)
            policy_logprobs = trainer.infer(policy, [Example(0, list(sequences))])[0].logprobs
            server_logprobs = torch.tensor([logprob for tokens in sampled for logprob in tokens.logprobs])
            if (
                not (difference := (policy_logprobs - server_logprobs).abs().mean().item())
                <= self.max_logp_difference
            ):
                raise RolloutError(
                    f"{server.name} has another model: its log-probabilities differ from the policy's by "
                    f"{difference:.2g} a token. Serve the base of the run, with the same RoPE settings."
                )


def require_plain_lora(policy: Policy) -> None:
    lm = policy.model.lm
    trained = {name for name, weight in lm.named_parameters() if weight.requires_grad}
    others = [name for name in trained if ".lora_A." not in name and ".lora_B." not in name]
    if others or policy.has_merged or not is_stackable(lm.active_peft_config, ()):
        what = f"also trains {min(others)}" if others else "changes the base"
        raise UsageError(
            f"--rollout_engine vllm can send only a plain LoRA, and this run {what}. If that comes from an "
            "earlier run, export that run, and start both llmtune and vLLM from the export."
        )


async def _all(coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


def _start(coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    return asyncio.run_coroutine_threadsafe(coroutine, _background_loop(os.getpid()))


def _wait(future: Future[Result]) -> Result:
    try:
        return TimeLimit(None).run(future.result)
    finally:
        future.cancel()


@functools.cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """It keeps running while the main thread trains."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
