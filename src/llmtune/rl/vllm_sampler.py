"""Samples the policy's completions on vLLM servers, which are sent its adapter or all of its weights."""

import asyncio
import functools
import re
import secrets
import shutil
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from peft import PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors.torch import save_file

from llmtune.core import atomic, out_of_memory
from llmtune.core.config.stage_options import OnlineConfig
from llmtune.core.file_names import SENT_ADAPTERS
from llmtune.core.text import counted
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.mesh import mesh
from llmtune.distributed.sharding import gathered
from llmtune.errors import RolloutError, Stopped, UsageError
from llmtune.generation.sampling import Decoding, SampledTokens
from llmtune.generation.vllm_server import (
    VERSION_PREFIX,
    CompletionRequest,
    Version,
    VllmServer,
    all_of,
    in_background,
    sample_on,
)
from llmtune.models.auxiliary import Policy
from llmtune.models.loading.source import ModelSource
from llmtune.models.merged_layers import MergedLayers
from llmtune.models.methods.stacking import is_stackable
from llmtune.models.weights import adapter_of
from llmtune.rewards.user_code.time_limit import TimeLimit
from llmtune.rl.vllm_experts import for_vllm
from llmtune.rl.vllm_launcher import VllmLauncher
from llmtune.training.trainer import Trainer

Result = TypeVar("Result")

# The mean difference of log-probabilities that rounding can explain, in nats a token.
_MAX_DIFFERENCE, _MAX_QUANTIZED_DIFFERENCE = 0.15, 0.5
_SLEEP = "/sleep?level=1"  # which moves the weights to the host, and drops the cache
_PROBE, _PROBES, _PROBE_TOKENS = "Once upon a time, 12,345 naïve cafés\n\tin 北京 said:", 4, 32


class VllmSampler:
    """Every rank asks the servers for its own completions.

    The ranks that share servers are a machine's, or all if the servers are the user's. The first of them
    commands the servers and writes the adapter. All of them take turns to send a layer of a whole model.
    """

    def __init__(
        self,
        config: OnlineConfig,
        source: ModelSource,
        renderer: ChatRenderer,
        longest_prompt: int,
        new_tokens: int,
    ) -> None:
        self.decoding, longest = Decoding(new_tokens, config.temperature), longest_prompt + new_tokens
        self._config, self._longest = config, longest
        self._connect = functools.partial(
            VllmServer,
            stops=renderer.stops,
            decoding=self.decoding,
            patience=config.vllm_server_timeout,
        )
        self._servers = list(map(self._connect, config.vllm_server_url))
        self._launcher = launcher = None if self._servers else VllmLauncher(config)
        self._rank, self._ranks = (
            (launcher.local_rank, launcher.local_size) if launcher else (mesh.rank, mesh.size)
        )
        self._probe = renderer.tokenizer.encode(_PROBE, add_special_tokens=False)
        self.max_logp_difference = _MAX_QUANTIZED_DIFFERENCE if source.is_quantized else _MAX_DIFFERENCE
        self._versions: dict[int, Version] = {}  # by the step whose weights each has; the last is the current
        self._ahead: tuple[list[CompletionRequest], Future[list[SampledTokens]], Version] | None = None
        self._folder: Path | None = None  # that the weights go through
        _wait(in_background(all_of(server.check(_PROBE, self._probe, longest) for server in self._servers)))

    def __str__(self) -> str:
        config = self._config
        if config.vllm_shares_gpus:
            return "on vLLM, which sleeps while the model trains"
        if config.vllm_gpus:
            where = f"vLLM, with {counted(config.vllm_gpus, 'GPU')} of each machine"
        else:
            where = counted(len(self._servers), "vLLM server")
        return f"on {where}" + ", one step ahead" * config.overlap_rollouts

    def attach(self, policy: Policy) -> None:
        """Decides whether the adapter is enough to send. The run's own servers read the base from disk."""
        source, self._policy = policy.source, policy
        is_on_disk = source.in_memory is None and not (
            source.is_rescaled or source.options.train_from_scratch
        )
        self._sends_adapter = _is_plain_lora(policy) and (is_on_disk or not self._launcher)
        if not self._sends_adapter and source.quantization and source.quantization.experts:
            raise UsageError(
                "vLLM needs all of this run's weights, and 4-bit experts cannot be sent. Export the model "
                "and train a plain LoRA on that, or add --quantize_experts false."
            )

    @contextmanager
    def serving(self, trainer: Trainer) -> Iterator[None]:
        """Has the servers awake for the block, with the policy as it is now. Every rank must enter it."""
        sleeps = self._config.vllm_shares_gpus
        try:
            self.update(trainer)
            yield
        except (UsageError, Stopped):
            if sleeps and not self._rank:  # saving needs the memory
                with suppress(RolloutError):
                    in_background(all_of(server.command(_SLEEP) for server in self._servers)).result()
            raise
        if sleeps:
            self._command(_SLEEP)

    def update(self, trainer: Trainer) -> None:
        """Has the completions that follow come from the policy as it is now. Every rank must call this."""
        step, is_first, sleeps = trainer.state.global_step, not self._versions, self._config.vllm_shares_gpus
        if self._folder is None:
            self._folder = self._open(trainer)
        if sleeps:  # the cache wakes last, which leaves room for the weights on their way
            self._wake("weights")
        if step not in self._versions:
            # Each version has a new name, because a server caches prompts by it, and may serve other runs.
            name = mesh.gather(lambda: f"{VERSION_PREFIX}{step}-{secrets.token_hex(4)}")[0]
            version = Version(self._folder / name, self._sends_adapter)
            (self._write_adapter if version.is_adapter else self._send_all_weights)(version.folder)
            self._drop(keep=self._ahead[2] if self._ahead else None)
            self._versions[step] = version
        if sleeps:
            self._wake("kv_cache")
        if is_first:
            self._require_same_model(trainer)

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
        return _wait(in_background(self._sample(self._current, requests)))

    def sample_ahead(self, prompts: Sequence[list[int]], seeds: Sequence[int]) -> None:
        """Starts on completions that a later `sample` will ask for. An error waits for that call."""
        requests = self._requests(prompts, seeds, None)
        self._ahead = requests, in_background(self._sample(self._current, requests)), self._current

    def close(self) -> None:
        if self._ahead:
            self._ahead[1].cancel()
        if self._launcher:
            self._launcher.close()
        elif self._folder and not self._rank:
            self._drop()
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _current(self) -> Version:
        return self._versions[max(self._versions)]

    def _open(self, trainer: Trainer) -> Path:
        """Makes the servers ready for the first weights, and returns the folder that these go through."""
        if self._launcher:
            machine = self._launcher.start(trainer.plan, self._policy, self._sends_adapter, self._longest)
            self._servers = [self._connect(url, log=log) for url, log in machine.logs.items()]
            if self._config.vllm_shares_gpus:
                self._command(_SLEEP)
            return machine.scratch
        folder = Path(trainer.args.output_dir, SENT_ADAPTERS).resolve()
        mesh.gather(lambda: None if self._rank else shutil.rmtree(folder, ignore_errors=True))  # after a kill
        if self._sends_adapter:
            self._on_first_rank(VllmServer.require_original_weights)
        return folder

    def _on_first_rank(self, action: Callable[[VllmServer], Coroutine[Any, Any, None]]) -> None:
        """Returns on every rank once all servers have done it."""
        mesh.gather(
            lambda: None if self._rank else in_background(all_of(map(action, self._servers))).result()
        )

    def _command(self, path: str, **body: object) -> None:
        self._on_first_rank(lambda server: server.command(path, **body))

    def _wake(self, part: str) -> None:
        clear_device_cache(garbage_collection=False)
        mesh.barrier()
        self._command(f"/wake_up?tags={part}")

    def _requests(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], limits: Sequence[int] | None
    ) -> list[CompletionRequest]:
        limits = limits or [self.decoding.max_new_tokens] * len(prompts)
        return [
            CompletionRequest(*request) for request in zip(map(tuple, prompts), seeds, limits, strict=True)
        ]

    async def _sample(self, version: Version, requests: list[CompletionRequest]) -> list[SampledTokens]:
        servers = self._servers
        if self._config.vllm_shares_gpus:  # another rank's GPU may be busy waiting for this one
            servers = [servers[self._rank * len(servers) // self._ranks]]
        return await sample_on(servers, version, requests, first=self._rank)

    def _write_adapter(self, folder: Path) -> None:
        lm = self._policy.model.lm

        def write() -> None:
            config, weights = for_vllm(lm, *adapter_of(lm, self._policy.source.nesting))
            with atomic.saving(folder.parent.parent):
                config.save_pretrained(folder)
                save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME)

        with gathered(weight for name, weight in lm.named_parameters() if ".lora_" in name):
            mesh.gather(lambda: None if self._rank else write())

    def _send_all_weights(self, folder: Path) -> None:
        """A rank sends one layer while the next ones are gathered, so it holds at most two."""
        model, is_awake = self._policy.model, not self._config.vllm_shares_gpus
        mesh.gather(self._finish_ahead)
        if is_awake:
            self._command("/pause")  # which also empties the cache of prompts
        self._command("/start_weight_update")
        sending: Future[None] = Future()
        sending.set_result(None)
        with out_of_memory.advising("Lower gpu_memory_utilization in --vllm_config, or add --vllm_gpus."):
            for number, read in enumerate(MergedLayers(model.lm, model.placement.precision.compute)):
                if number % self._ranks == self._rank:
                    tensors = read()
                    if not sending.exception():  # an error waits, since the other ranks go on gathering
                        sending = in_background(
                            self._send_layer(tensors, Path(f"{folder}-{number}.safetensors"))
                        )
        mesh.gather(sending.result)
        self._command("/finish_weight_update", weight_version=folder.name)
        if is_awake:
            self._command("/resume")

    def _finish_ahead(self) -> None:
        """Lets completions end on the weights that they began with. An error still waits for `sample`."""
        if self._ahead:
            TimeLimit(None).run(self._ahead[1].exception)

    async def _send_layer(self, tensors: dict[str, torch.Tensor], file: Path) -> None:
        with atomic.saving(file.parent.parent):
            file.parent.mkdir(exist_ok=True)
            await asyncio.to_thread(save_file, tensors, file)
        update = {"file": str(file)}
        await all_of(server.command("/update_weights", update_info=update) for server in self._servers)
        file.unlink()

    def _drop(self, keep: Version | None = None) -> None:
        for step, version in list(self._versions.items()):
            if version != keep:
                del self._versions[step]
                if version.is_adapter and not self._rank:
                    in_background(all_of(server.forget(version.folder) for server in self._servers)).result()
                    shutil.rmtree(version.folder, ignore_errors=True)

    def _require_same_model(self, trainer: Trainer) -> None:
        """Compares what the models do, because the same base may have another name on each machine."""
        limit = min(_PROBE_TOKENS, self._longest - 1)
        prompt = self._probe[: self._longest - limit]
        requests = [CompletionRequest(tuple(prompt), seed, limit) for seed in range(_PROBES)]

        def ask() -> dict[str, list[SampledTokens]]:
            servers = [] if mesh.rank else self._servers
            results = _wait(
                in_background(all_of(server.sample(self._current, requests) for server in servers))
            )
            return {server.name: sampled for server, sampled in zip(servers, results, strict=True)}

        remedy = "Serve the base of the run, with the same RoPE settings."
        if self._launcher:
            remedy = "vLLM does not compute this model as transformers does, so use --rollout_engine native."
        for name, sampled in mesh.gather(ask)[0].items():
            masks = ([False] * len(prompt) + [True] * len(tokens.ids) for tokens in sampled)
            sequences = map(TokenSequence, (prompt + tokens.ids for tokens in sampled), masks)
            policy_logprobs = trainer.infer(self._policy.model, [Example(0, list(sequences))])[0].logprobs
            server_logprobs = torch.tensor([logprob for tokens in sampled for logprob in tokens.logprobs])
            if (
                not (difference := (policy_logprobs - server_logprobs).abs().mean().item())
                <= self.max_logp_difference
            ):
                raise RolloutError(
                    f"{name} has another model: its log-probabilities differ from the policy's by "
                    f"{difference:.2g} a token. {remedy}"
                )


def _is_plain_lora(policy: Policy) -> bool:
    lm = policy.model.lm
    trained = (name for name, weight in lm.named_parameters() if weight.requires_grad)
    return (
        isinstance(lm, PeftModel)
        and all(re.search(r"\.lora_[AB]\.\w+\.weight$", name) for name in trained)
        and is_stackable(lm.active_peft_config, ())
        and not policy.has_merged
    )


def _wait(future: Future[Result]) -> Result:
    try:
        return TimeLimit(None).run(future.result)
    finally:
        future.cancel()
