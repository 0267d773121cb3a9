"""Generates completions for rollouts, evaluation and chat."""

import functools
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from llmtune.data.batches import pad
from llmtune.data.examples import Context, TokenSequence
from llmtune.data.images.ids import without_images
from llmtune.distributed.memory import free_memory
from llmtune.distributed.sharding import is_whole
from llmtune.generation.cuda_graph import ReplayedCache
from llmtune.generation.kv_cache import KVCache, StepOutput
from llmtune.generation.padded import generate_padded
from llmtune.generation.sampling import Decoding, PartialCompletion, SampledTokens, extend
from llmtune.generation.scheduler import Scheduler
from llmtune.models.kernels.cached_attention import page_size_for
from llmtune.models.kernels.comparison import TOLERANCE, problem_of
from llmtune.models.kernels.few_tokens import prepacking
from llmtune.models.kernels.logprobs import from_logits
from llmtune.models.kernels.merging import merging
from llmtune.models.loading.rope import positions
from llmtune.models.modules import prefix_length
from llmtune.models.output import Output
from llmtune.models.vision.inputs import vision_of
from llmtune.models.wrapper import ModelWrapper

logger = logging.getLogger(__name__)

_TOKENS_WORTH_A_GRAPH, _PROBE_STEPS = 16, 3
_GRAPH_DEVICES = ("cuda",)
# Beyond these, a step's matrix products gain little speed. The size of a padded batch's cache is unknown.
_CPU_BATCH, _GPU_BATCH, _PADDED_BATCH = 64, 256, 32
# These are shares of the free memory. The rest is for reading prompts, and for the allocator.
_SHARE_FOR_COPIES, SHARE_FOR_CACHE = 0.25, 0.6
_BYTES_A_LOGIT = 24  # with the copies that sampling makes


def default_batch_size(device: torch.device) -> int:
    return _CPU_BATCH if device.type == "cpu" else _GPU_BATCH


@dataclass
class Generator:
    """Only `decoding` shapes the distribution: the model's own generation settings never apply."""

    model: ModelWrapper
    stops: Collection[int]
    decoding: Decoding
    batch_size: int | None = None  # the most completions in a step; fewer if the memory is short
    longest: int | None = None  # tokens of a prompt and completion together; by default the model's limit
    _probes: list[list[int]] = field(default_factory=list, init=False)  # prompts to compare fast paths on
    _page_bytes: int = field(default=0, init=False)  # in all layers, as the probe measures it
    _state_bytes: int = field(default=0, init=False)  # a sequence's, in recurrent layers

    @property
    def largest_batch(self) -> int:
        return self.batch_size or default_batch_size(self.model.placement.device)

    def generate(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        micro_batch_tokens: int,
        on_token: Callable[[int], None] | None = None,
        on_end: Callable[[], object] | None = None,
        contexts: Sequence[Context] = (),
    ) -> list[list[int]]:
        """Returns each completion's ids, with its stop token."""
        completions = [
            self._start(prompt, seed, self.decoding.max_new_tokens)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        for completion in completions:
            completion.on_token, completion.on_end = on_token, on_end
        by_context = defaultdict[Context, list[PartialCompletion]](list)
        for completion, context in zip(completions, contexts or [()] * len(completions), strict=True):
            by_context[context].append(completion)
        for context, group in by_context.items():  # a cache holds the keys of one adapter
            with ExitStack() as stack:
                for extension in self.model.extensions if context else ():
                    stack.enter_context(extension.conditioned_on(self.model, context))
                self._complete(group, micro_batch_tokens, keeps_outputs=False)
        return [completion.ids for completion in completions]

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        micro_batch_tokens: int,
        limits: Sequence[int] | None = None,
        wants_output: bool = False,
    ) -> list[SampledTokens]:
        limits = limits or [self.decoding.max_new_tokens] * len(prompts)
        completions = list(itertools.starmap(self._start, zip(prompts, seeds, limits, strict=True)))
        self._complete(completions, micro_batch_tokens, wants_output and self._outputs_match_training)
        return [SampledTokens(completion.ids, [], self._output_of(completion)) for completion in completions]

    def _start(self, prompt: list[int], seed: int, max_new_tokens: int) -> PartialCompletion:
        max_positions = positions(self.model.config)
        longest = self.longest or (max_positions and max_positions - prefix_length(self.model.lm))
        limit = min(max_new_tokens, longest - len(prompt)) if longest else max_new_tokens
        completion = PartialCompletion(prompt, limit, self.stops, seed)
        if vision := vision_of(self.model.paths):
            completion.shift, completion.placeholder = (
                vision.shift(self.model.lm, prompt),
                vision.reader.placeholder,
            )
        return completion

    @torch.no_grad()
    def _complete(
        self, completions: list[PartialCompletion], micro_batch_tokens: int, keeps_outputs: bool
    ) -> None:
        if not (waiting := [completion for completion in completions if completion.is_open]):
            return
        if not self._probes:
            # They are real text, because on rare tokens bf16's rounding grows until it looks like a fault.
            longest = max((without_images(completion.prompt) for completion in waiting), key=len)
            text = list(itertools.islice(itertools.cycle(longest), 12 + _PROBE_STEPS))
            self._probes = [text, text[4 : 5 + _PROBE_STEPS], [*text[:10], *text[3 : 3 + _PROBE_STEPS]]]

        def add_tokens(active: list[PartialCompletion], step: StepOutput) -> None:
            tokens = extend(active, step.logits, self.decoding)
            if keeps_outputs:
                self._keep_outputs(active, step, tokens)

        self.model.eval()
        steps = max(completion.limit for completion in waiting)
        with self.model.autocast():
            if not self._can_pack:
                with self._decoding_layers(steps, len(waiting)), self.model.fast_layers():
                    generate_padded(
                        self.model.lm,
                        waiting,
                        self.decoding,
                        self.batch_size or _PADDED_BATCH,
                        vision_of(self.model.paths),
                        self.model.span,
                    )
                return
            replays = steps >= _TOKENS_WORTH_A_GRAPH and self._weights_stay and self._replays
            cache_type = ReplayedCache if replays else KVCache
            with self._decoding_layers(steps, len(waiting)), self.model.fast_paths():
                cache_type(self.model, self._schedule(waiting), micro_batch_tokens).run(add_tokens)

    @property
    def _weights_stay(self) -> bool:
        """Tells whether all weights are on the device for this call, as sharded ones are once gathered."""
        return not self.model.placement.over_devices and is_whole(self.model.lm)

    @contextmanager
    def _decoding_layers(self, steps: int, completions: int) -> Iterator[None]:
        lm, placement = self.model.lm, self.model.placement
        with ExitStack() as stack:
            if self._weights_stay:
                room = _SHARE_FOR_COPIES * free_memory(placement.device)
                if min(completions, self.largest_batch) > 1:  # one token's product reads a weight as it lies
                    stack.enter_context(prepacking(lm, placement.precision.compute, steps, room))
                stack.enter_context(merging(lm, placement.precision.compute, steps, room))  # what is left
            yield

    def _schedule(self, completions: list[PartialCompletion]) -> Scheduler:
        """Leaves at least half of the room to the pages. Halving keeps the batch's size steady."""
        size, room = self.largest_batch, SHARE_FOR_CACHE * free_memory(self.model.placement.device)
        vocabulary = self.model.config.get_text_config().vocab_size
        # Up to as many completions again have their prompts read ahead.
        completion_bytes = vocabulary * _BYTES_A_LOGIT + 2 * self._state_bytes
        while not self.batch_size and size > 1 and min(size, len(completions)) * completion_bytes > room / 2:
            size //= 2
        room -= min(size, len(completions)) * completion_bytes
        pages = room / self._page_bytes if self._page_bytes else math.inf
        return Scheduler(
            completions, size, page_size_for(self.model.paths.kernels), pages, self.model.adaptive_rope
        )

    def _keep_outputs(self, completions: list[PartialCompletion], step: StepOutput, tokens: Tensor) -> None:
        model = self.model
        columns = from_logits(step.logits, tokens, model.temperature, entropy=True)
        values = model.value_head(step.hidden) if model.value_head else torch.zeros(len(completions))
        per_token = (column.tolist() for column in (*columns, values))
        for completion, *output in zip(completions, *per_token, strict=True):
            completion.outputs.append(output)

    def _output_of(self, completion: PartialCompletion) -> Output | None:
        if not completion.outputs:
            return None
        logprobs, is_top, entropy, values = map(torch.tensor, zip(*completion.outputs, strict=True))
        nothing = torch.zeros(0)
        return Output(logprobs, is_top, entropy, values if self.model.value_head else nothing, nothing)

    @property
    def _outputs_match_training(self) -> bool:
        model = self.model
        return (
            # In bf16 and fp16, a token read alone rounds differently from one in a whole sequence.
            model.placement.precision.compute == torch.float32
            and not getattr(model.lm, "is_quantized", False)
            # This rotates a cached key by the length that its sequence had at the time.
            and not model.adaptive_rope
            and not model.critic
        )

    @functools.cached_property
    def _can_pack(self) -> bool:
        """Tells whether decoding from packed micro-batches gives the model's own results."""
        if not self.model.paths.kernels:
            return False
        if problem := problem_of(functools.partial(self._check, KVCache)):
            logger.warning("This model generates from padded batches, not from packed ones: %s.", problem)
        return not problem

    @functools.cached_property
    def _replays(self) -> bool:
        """Tells whether steps that are replayed as a CUDA graph give the model's own results."""
        if self.model.placement.device.type not in _GRAPH_DEVICES:
            return False
        if problem := problem_of(functools.partial(self._check, ReplayedCache)):
            logger.warning("This model generates without a CUDA graph, which is slower: %s.", problem)
        return not problem

    def _check(self, cache_type: type[KVCache]) -> None:
        """Decodes the probes' last tokens, and raises unless the model by itself then has the same logits."""
        completions = [
            PartialCompletion(ids[:-_PROBE_STEPS], _PROBE_STEPS + 1, (), seed=0) for ids in self._probes
        ]
        forced = {
            id(completion): [*ids[-_PROBE_STEPS:], 0]
            for completion, ids in zip(completions, self._probes, strict=True)
        }
        last_logits = {}

        def force(active: list[PartialCompletion], step: StepOutput) -> None:
            for completion, logits in zip(active, step.logits, strict=True):
                completion.ids.append(forced[id(completion)][len(completion.ids)])
                last_logits[id(completion)] = logits

        scheduler = Scheduler(
            completions, len(completions), page_size_for(self.model.paths.kernels), math.inf
        )
        cache = cache_type(self.model, scheduler, micro_batch_tokens=64)
        with self.model.fast_paths():
            cache.run(force)
        self._page_bytes = sum(buffer[0].nbytes for buffer in cache.store.buffers())
        self._state_bytes = sum(buffer[0].nbytes for buffer in cache.states.buffers)
        self._compare(self._probes, torch.stack([last_logits[id(completion)] for completion in completions]))

    def _compare(self, sequences: Sequence[list[int]], logits: Tensor) -> None:
        placement = self.model.placement
        batch = pad([TokenSequence.unlabelled(ids) for ids in sequences]).to(placement.device)
        stock = self.model.lm(**self.model.inputs(batch), use_cache=False).logits
        expected = stock.flatten(0, 1)[batch.ends].float().log_softmax(1)
        difference = (logits.float().log_softmax(1) - expected).abs().mean()
        if not difference <= TOLERANCE[placement.precision.compute] * expected.abs().mean():
            raise ArithmeticError("it gave other results")
