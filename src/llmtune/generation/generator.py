"""Generates completions for rollouts, evaluation and chat."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from llmtune.data.batches import pad
from llmtune.data.examples import TokenSequence
from llmtune.generation.cuda_graph import ReplayedCache, may_replay, never_waiting
from llmtune.generation.kv_cache import KVCache
from llmtune.generation.sampling import Decoding, Draw, PartialCompletion, extend
from llmtune.kernels.comparison import TOLERANCE, problem_of
from llmtune.kernels.logprobs import from_logits
from llmtune.models.loading.rope import positions, rope_of
from llmtune.models.modules import has_prefix, prefix_length, without_peft
from llmtune.models.scorer import Scorer, Scores

logger = logging.getLogger(__name__)

_TOKENS_WORTH_A_GRAPH = 16


@dataclass
class Generator:
    """Only `decoding` shapes the distribution: the model's own generation settings never apply."""

    scorer: Scorer
    stops: Collection[int]
    decoding: Decoding
    batch_size: int
    longest: int | None = None  # tokens of a prompt and completion together; by default the model's limit
    _probes: list[list[int]] = field(default_factory=list, init=False)  # prompts to compare fast paths on

    def generate(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        budget: int,
        on_token: Callable[[int], None] | None = None,
        limits: Sequence[int] | None = None,
    ) -> list[list[int]]:
        """Returns each completion's ids, with its stop token.

        `budget` is the tokens in a micro-batch. `limits` give each completion its own `max_new_tokens`.
        """
        return [completion.ids for completion in self._generate(prompts, seeds, budget, on_token, limits)]

    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        budget: int,
        limits: Sequence[int] | None = None,
    ) -> list[Draw]:
        return [Draw(ids, []) for ids in self.generate(prompts, seeds, budget, limits=limits)]

    def generate_with_scores(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int
    ) -> tuple[list[list[int]], list[Scores] | None]:
        """Also returns the scores that `Scorer.infer` would give, or None if they must be recomputed."""
        completions = self._generate(prompts, seeds, budget, keeps_scores=self._scores_match_training)
        scores = [self._as_scores(completion) for completion in completions if completion.scores]
        return [each.ids for each in completions], scores if len(scores) == len(completions) else None

    @torch.no_grad()
    def _generate(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        budget: int,
        on_token: Callable[[int], None] | None = None,
        limits: Sequence[int] | None = None,
        keeps_scores: bool = False,
    ) -> list[PartialCompletion]:
        device, limits = self.scorer.placement.device, limits or [self.decoding.max_new_tokens] * len(prompts)
        completions = [
            PartialCompletion(
                prompt,
                self._room(prompt, most),
                self.stops,
                torch.Generator(device).manual_seed(seed),
                on_token,
            )
            for prompt, seed, most in zip(prompts, seeds, limits, strict=True)
        ]
        waiting = [each for each in completions if each.is_open]
        waiting.sort(key=lambda each: (len(each.prompt), each.prompt))
        if waiting and not self._probes:
            # They are real text, because on rare tokens bf16's rounding grows until it looks like a fault.
            text = list(itertools.islice(itertools.cycle(waiting[-1].prompt), 12))
            self._probes = [text, text[4:6], [*text[:10], text[3]]]
        self.scorer.eval()
        with self.scorer.autocast():
            for start in range(0, len(waiting), self.batch_size):
                batch = waiting[start : start + self.batch_size]
                if self._can_pack:
                    is_long = max(completion.limit for completion in batch) >= _TOKENS_WORTH_A_GRAPH
                    kind = ReplayedCache if is_long and self._replays else KVCache
                    with self.scorer.fast_paths():
                        self._generate_packed(kind, batch, budget, keeps_scores)
                else:  # here a finished completion stays in its batch, and must not run out of positions
                    for _, alike in itertools.groupby(batch, key=lambda completion: completion.limit):
                        with self.scorer.fast_layers():
                            self._generate_padded(list(alike))
        return completions

    def _room(self, prompt: list[int], most: int) -> int:
        own = positions(self.scorer.config)
        limit = self.longest or (own and own - prefix_length(self.scorer.lm))
        return min(most, limit - len(prompt)) if limit else most

    def _generate_packed(
        self, kind: type[KVCache], completions: list[PartialCompletion], budget: int, keeps_scores: bool
    ) -> None:
        prompts, limit = [each.prompt for each in completions], max(each.limit for each in completions)
        cache = kind(self.scorer, prompts, limit, budget)
        while True:
            tokens = extend(completions, cache.logits, self.decoding)
            if keeps_scores:
                self._keep_scores(completions, cache, tokens)
            if not (going := [place for place, completion in enumerate(completions) if completion.is_open]):
                return
            if len(going) < len(completions):
                cache.keep(going)
                completions, tokens = [completions[place] for place in going], tokens[going]
            cache.add(tokens)

    def _keep_scores(self, completions: list[PartialCompletion], cache: KVCache, tokens: Tensor) -> None:
        scorer, tokens = self.scorer, tokens.to(cache.logits.device)
        columns = from_logits(cache.logits, tokens, scorer.temperature, entropy=True)
        values = scorer.value_head(cache.hidden) if scorer.value_head else torch.zeros(len(completions))
        scores = (each.tolist() for each in (*columns, values))
        for completion, *own in zip(completions, *scores, strict=True):
            completion.scores.append(own)

    def _as_scores(self, completion: PartialCompletion) -> Scores:
        logprobs, is_top, entropy, values = map(torch.tensor, zip(*completion.scores, strict=True))
        nothing = torch.zeros(0)
        return Scores(logprobs, is_top, entropy, values if self.scorer.value_head else nothing, nothing)

    def _generate_padded(self, completions: list[PartialCompletion]) -> None:
        """Runs transformers' `generate`, which knows every kind of cache, but forces our tokens on it."""
        lm, width = self.scorer.lm, max(len(completion.prompt) for completion in completions)
        model = without_peft(lm)
        prompts = [each.prompt for each in completions]
        ids = torch.tensor([[0] * (width - len(each)) + each for each in prompts], device=lm.device)
        mask = torch.tensor([[0] * (width - len(each)) + [1] * len(each) for each in prompts])

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            going, picked = [place for place, each in enumerate(completions) if each.is_open], logits * 0
            picked[going, extend([completions[place] for place in going], logits[going], self.decoding)] = 1
            return picked.nan_to_num_()

        def are_finished(*_: Tensor) -> Tensor:
            return torch.tensor([not completion.is_open for completion in completions], device=ids.device)

        # A config given to `generate` would still be filled up with the model's top-k, penalties and so on.
        own = model.generation_config
        model.generation_config = GenerationConfig(max_new_tokens=completions[0].limit, use_cache=True)
        generate = lm.generate if has_prefix(lm) else model.generate  # peft's may bring another config
        # Given a slice of the prompts' states, torch may copy a frozen head's weight once for each prompt.
        try:
            with model.get_output_embeddings().register_forward_pre_hook(
                lambda _, args: args[0].contiguous()
            ):
                generate(
                    input_ids=ids,
                    attention_mask=mask.to(ids),
                    logits_processor=LogitsProcessorList([pick]),
                    stopping_criteria=StoppingCriteriaList([are_finished]),
                )
        finally:
            model.generation_config = own

    @property
    def _scores_match_training(self) -> bool:
        scorer = self.scorer
        return (
            # In bf16 and fp16, a token read alone rounds differently from one in a whole sequence.
            scorer.placement.precision.compute == torch.float32
            and not getattr(scorer.lm, "is_quantized", False)
            # These rotate a cached key by the length that its sequence had at the time.
            and rope_of(scorer.config).get("rope_type") not in ("dynamic", "longrope")
            and not scorer.critic
        )

    @functools.cached_property
    def _can_pack(self) -> bool:
        """Tells whether decoding from packed micro-batches gives the model's own results."""
        if not self.scorer.paths.kernels:
            return False
        if problem := problem_of(self._check_packing):
            logger.warning("This model generates from padded batches, not from packed ones: %s.", problem)
        return not problem

    @functools.cached_property
    def _replays(self) -> bool:
        """Tells whether steps that are replayed as a CUDA graph give the model's own results."""
        if not may_replay(self.scorer):
            return False
        if problem := problem_of(self._check_replay):
            logger.warning("This model generates without a CUDA graph, which is slower: %s.", problem)
        return not problem

    def _check_packing(self) -> None:
        with self.scorer.fast_paths():
            cache = KVCache(self.scorer, [ids[:-1] for ids in self._probes], new_tokens=1, budget=64)
            cache.add(torch.tensor([ids[-1] for ids in self._probes]))
        self._compare(self._probes, cache.logits)

    def _check_replay(self) -> None:
        further = torch.tensor(self._probes[0][3:]).view(3, len(self._probes))
        with self.scorer.fast_paths():
            cache = ReplayedCache(self.scorer, self._probes, new_tokens=len(further), budget=64)
            with never_waiting(self.scorer.placement.device):
                cache.add(further[0])
            for tokens in further[1:]:
                cache.add(tokens)
        self._compare(
            [ids + own for ids, own in zip(self._probes, further.T.tolist(), strict=True)], cache.logits
        )

    def _compare(self, sequences: Sequence[list[int]], logits: Tensor) -> None:
        """Raises unless these are the logits that the model by itself gives after each sequence."""
        placement = self.scorer.placement
        batch = pad([TokenSequence.unlabelled(ids) for ids in sequences]).to(placement.device)
        stock = self.scorer.lm(**self.scorer.inputs(batch), use_cache=False).logits
        expected = stock.flatten(0, 1)[batch.ends].float().log_softmax(1)
        difference = (logits.float().log_softmax(1) - expected).abs().mean()
        if not difference <= TOLERANCE[placement.precision.compute] * expected.abs().mean():
            raise ArithmeticError("it gave other results")
