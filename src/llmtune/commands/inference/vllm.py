"""Generates for `predict` on vLLM servers, which divide this machine's GPUs and end with the command."""

import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from accelerate.utils.memory import clear_device_cache

from llmtune.commands.inference.inputs import Inputs
from llmtune.commands.inference.model import Model
from llmtune.commands.serve.folder import save_for_server, scratch_folder
from llmtune.core.config.command_options import ExportConfig
from llmtune.core.config.options import Config
from llmtune.data.encoders.prompts import Prompt
from llmtune.errors import UsageError
from llmtune.generation.sampling import Decoding, SampledTokens
from llmtune.generation.vllm_server import AT_ONCE, CompletionRequest, VllmServer, in_background, sample_on
from llmtune.rl import vllm_launcher
from llmtune.training.memory.state import VLLM_SPARE_SHARE

Sampled = Generator[tuple[list[Prompt], list[list[int]]], None, None]  # batches, with each completion's ids


class VllmEngine:
    """Building one refuses what cannot start. The servers get the same merged model as those of `serve`."""

    def __init__(
        self, config: Config, model: Model, inputs: Inputs, stops: Collection[int], decoding: Decoding
    ) -> None:
        self._config, self._model, self._stops, self._decoding = config, model, stops, decoding
        if inputs.has_images or model.source.contexts or model.source.prefix_length:
            raise UsageError("--rollout_engine vllm takes no images, prefix or hypernetwork. Remove it.")
        self._longest = min(model.longest, inputs.longest + decoding.max_new_tokens)
        self._program = vllm_launcher.find_program()
        self._overrides = vllm_launcher.read_overrides(config.vllm_config)
        count = torch.cuda.device_count() if model.placement.device.type == "cuda" else 0
        gpus, size = vllm_launcher.visible_gpus(count), config.vllm_tensor_parallel_size
        if (count or 1) % size:
            raise UsageError(f"--vllm_tensor_parallel_size {size} must divide the {count} visible GPUs.")
        self._gpus = [gpus[start : start + size] for start in range(0, count or 1, size)]
        self.largest_batch = AT_ONCE * len(self._gpus)

    def generate(
        self, batches: Iterable[tuple[list[Prompt], list[int]]], on_end: Callable[[], object]
    ) -> Sampled:
        """Stays a batch ahead, so that neither a batch's last completions nor its rewards idle the GPUs."""
        running = deque[tuple[list[Prompt], Future[list[SampledTokens]]]]()

        def oldest() -> tuple[list[Prompt], list[list[int]]]:
            sampled = running[0][1].result()
            for _ in sampled:
                on_end()
            return running.popleft()[0], [tokens.ids for tokens in sampled]

        with self._serving() as servers:
            try:
                for prompts, seeds in batches:
                    requests = list(map(self._request, prompts, seeds))
                    running.append((prompts, in_background(sample_on(servers, None, requests))))
                    if len(running) > 1:
                        yield oldest()
                if running:
                    yield oldest()
            finally:
                for _, future in running:
                    future.cancel()

    def _request(self, prompt: Prompt, seed: int) -> CompletionRequest:
        limit = min(self._decoding.max_new_tokens, self._longest - len(prompt.ids))
        return CompletionRequest(tuple(prompt.ids), seed, limit)

    @contextmanager
    def _serving(self) -> Iterator[list[VllmServer]]:
        source, placement = self._model.source, self._model.placement
        flags = vllm_launcher.flags_for(self._config, placement, self._longest)
        with scratch_folder(source.options.cache_dir) as scratch, ExitStack() as stack:
            export = {"export_dir": str(scratch / "model"), "export_device": str(placement.device)}
            save_for_server(source, source.options.part(ExportConfig, export_dtype=flags["dtype"], **export))
            if source.images:
                flags["language_model_only"] = True
            if placement.device.type == "cuda":
                flags["gpu_memory_utilization"] = round(_free_share() - VLLM_SPARE_SHARE, 3)
            command = vllm_launcher.command_for(self._program, scratch / "model", flags | self._overrides)
            folder = Path(tempfile.mkdtemp(prefix="llmtune-vllm-"))  # which stays if the job fails
            logs = [folder / f"server-{number}.log" for number in range(len(self._gpus))]
            yield [
                VllmServer(url, self._stops, self._decoding, self._config.vllm_server_timeout, log)
                for url, log in vllm_launcher.start_servers(stack, command, self._gpus, logs).items()
            ]
        shutil.rmtree(folder)


def _free_share() -> float:
    """Returns the share of a GPU's memory that the reward models leave."""
    clear_device_cache(garbage_collection=True)
    in_use = (index for index in range(torch.cuda.device_count()) if torch.cuda.memory_reserved(index))
    return min((free / total for free, total in map(torch.cuda.mem_get_info, in_use)), default=1)
