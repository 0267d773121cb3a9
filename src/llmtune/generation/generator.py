"""Answers prompts, for rollouts, evaluation and chat alike."""

import functools
import itertools
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from llmtune.data.batches import pad
from llmtune.data.examples import TokenSequence
from llmtune.generation.cuda_graph import ReplayedCache, may_replay, never_waiting
from llmtune.generation.kv_cache import KVCache
from llmtune.generation.sampling import Decoding, Draft, extend
from llmtune.kernels.comparison import TOLERANCE, problem_of
from llmtune.kernels.logprobs import from_logits
from llmtune.models.loading.rope import positions, rope_of
from llmtune.models.modules import has_prefix, prefix_length, without_peft
from llmtune.models.scorer import Scorer, Scores

logger = logging.getLogger(__name__)

_PROBE_PROMPTS = ([*range(5, 17)], [7, 6], [*range(5, 15), 4])
_TOKENS_WORTH_A_GRAPH = 16


@dataclass
class Generator:
    """Only `decoding` shapes the distribution: the model's own generation settings never apply."""

    scorer: Scorer
    stops: Collection[int]
    decoding: Decoding
    batch_size: int
    longest: int | None = None  # tokens of a prompt and its answer together; by default the model's positions

    def answer(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        budget: int,
        on_token: Callable[[int], None] | None = None,
    ) -> list[list[int]]:
        """Each answer's ids, up to and with its stop token. `budget` is the tokens to read at once."""
        return [draft.ids for draft in self._write(prompts, seeds, budget, on_token)]

    def answer_with_scores(
        self, prompts: Sequence[list[int]], seeds: Sequence[int], budget: int
    ) -> tuple[list[list[int]], list[Scores] | None]:
        """With what `Scorer.infer` would find at the answers' tokens, or None where only that can tell."""
        drafts = self._write(prompts, seeds, budget, keeps_scores=self._scores_like_rows)
        scores = [self._as_scores(draft) for draft in drafts if draft.scores]
        return [draft.ids for draft in drafts], scores if len(scores) == len(drafts) else None

    @torch.no_grad()
    def _write(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        budget: int,
        on_token: Callable[[int], None] | None = None,
        keeps_scores: bool = False,
    ) -> list[Draft]:
        device = self.scorer.placement.device
        drafts = [
            Draft(prompt, self._room(prompt), self.stops, torch.Generator(device).manual_seed(seed), on_token)
            for prompt, seed in zip(prompts, seeds, strict=True)
        ]
        waiting = sorted(
            (draft for draft in drafts if draft.is_open), key=lambda draft: (len(draft.prompt), draft.prompt)
        )
        self.scorer.eval()
        with self.scorer.autocast():
            for start in range(0, len(waiting), self.batch_size):
                batch = waiting[start : start + self.batch_size]
                if self._takes_rows:
                    is_long = max(draft.limit for draft in batch) >= _TOKENS_WORTH_A_GRAPH
                    kind = ReplayedCache if is_long and self._replays else KVCache
                    with self.scorer.fast_paths():
                        self._from_rows(kind, batch, budget, keeps_scores)
                else:  # here a finished answer stays in its batch, and must not run out of positions
                    for _, alike in itertools.groupby(batch, key=lambda draft: draft.limit):
                        with self.scorer.fast_layers():
                            self._padded(list(alike))
        return drafts

    def _room(self, prompt: list[int]) -> int:
        most, own = self.decoding.max_new_tokens, positions(self.scorer.config)
        limit = self.longest or (own and own - prefix_length(self.scorer.lm))
        return min(most, limit - len(prompt)) if limit else most

    def _from_rows(self, kind: type[KVCache], drafts: list[Draft], budget: int, keeps_scores: bool) -> None:
        cache = kind(
            self.scorer, [draft.prompt for draft in drafts], max(draft.limit for draft in drafts), budget
        )
        while True:
            tokens = extend(drafts, cache.logits, self.decoding)
            if keeps_scores:
                self._keep_scores(drafts, cache, tokens)
            if not (going := [place for place, draft in enumerate(drafts) if draft.is_open]):
                return
            if len(going) < len(drafts):
                cache.keep(going)
                drafts, tokens = [drafts[place] for place in going], tokens[going]
            cache.add(tokens)

    def _keep_scores(self, drafts: list[Draft], cache: KVCache, tokens: Tensor) -> None:
        scorer, tokens = self.scorer, tokens.to(cache.logits.device)
        columns = from_logits(cache.logits, tokens, scorer.temperature, entropy=True)
        values = scorer.value_head(cache.hidden) if scorer.value_head else torch.zeros(len(drafts))
        for draft, *own in zip(drafts, *(each.tolist() for each in (*columns, values)), strict=True):
            draft.scores.append(own)

    def _as_scores(self, draft: Draft) -> Scores:
        logprobs, is_top, entropy, values = map(torch.tensor, zip(*draft.scores, strict=True))
        nothing = torch.zeros(0)
        return Scores(logprobs, is_top, entropy, values if self.scorer.value_head else nothing, nothing)

    def _padded(self, drafts: list[Draft]) -> None:
        """transformers' `generate` knows every kind of cache. It is made to take the tokens that we pick."""
        lm, width = self.scorer.lm, max(len(draft.prompt) for draft in drafts)
        model = without_peft(lm)
        ids = torch.tensor(
            [[0] * (width - len(each.prompt)) + each.prompt for each in drafts], device=lm.device
        )
        mask = torch.tensor([[0] * (width - len(each.prompt)) + [1] * len(each.prompt) for each in drafts])

        def pick(_: Tensor, logits: Tensor) -> Tensor:
            going, picked = [place for place, draft in enumerate(drafts) if draft.is_open], logits * 0
            picked[going, extend([drafts[place] for place in going], logits[going], self.decoding)] = 1
            return picked.nan_to_num_()

        def are_finished(*_: Tensor) -> Tensor:
            return torch.tensor([not draft.is_open for draft in drafts], device=ids.device)

        # A config given to `generate` would still be filled up with the model's top-k, penalties and so on.
        own = model.generation_config
        model.generation_config = GenerationConfig(max_new_tokens=drafts[0].limit, use_cache=True)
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
    def _scores_like_rows(self) -> bool:
        scorer = self.scorer
        return (
            # In fewer bits, a token read alone rounds differently from one in a whole row.
            scorer.placement.precision.compute == torch.float32
            and not getattr(scorer.lm, "is_quantized", False)
            # These turn a cached key by the length that its row had then.
            and rope_of(scorer.config).get("rope_type") not in ("dynamic", "longrope")
            and not scorer.critic
        )

    @functools.cached_property
    def _takes_rows(self) -> bool:
        """Whether decoding from packed rows gives what the model gives by itself."""
        if not self.scorer.paths.kernels:
            return False
        if problem := problem_of(self._check_rows):
            logger.warning("This model generates from padded batches, not from packed rows: %s.", problem)
        return not problem

    @functools.cached_property
    def _replays(self) -> bool:
        """Whether the same holds for steps that are replayed as a CUDA graph."""
        if not may_replay(self.scorer):
            return False
        if problem := problem_of(self._check_replay):
            logger.warning("This model generates without a CUDA graph, which is slower: %s.", problem)
        return not problem

    def _check_rows(self) -> None:
        with self.scorer.fast_paths():
            cache = KVCache(self.scorer, [ids[:-1] for ids in _PROBE_PROMPTS], new_tokens=1, budget=64)
            cache.add(torch.tensor([ids[-1] for ids in _PROBE_PROMPTS]))
        self._compare(_PROBE_PROMPTS, cache.logits)

    def _check_replay(self) -> None:
        further = torch.arange(3 * len(_PROBE_PROMPTS)).view(3, -1)
        with self.scorer.fast_paths():
            cache = ReplayedCache(self.scorer, _PROBE_PROMPTS, new_tokens=len(further), budget=64)
            with never_waiting(self.scorer.placement.device):
                cache.add(further[0])
            for tokens in further[1:]:
                cache.add(tokens)
        self._compare(
            [ids + own for ids, own in zip(_PROBE_PROMPTS, further.T.tolist(), strict=True)], cache.logits
        )

    def _compare(self, sequences: Sequence[list[int]], logits: Tensor) -> None:
        """Raises unless these are the logits that the model by itself gives after each sequence."""
        placement = self.scorer.placement
        row = pad([TokenSequence.unlabelled(ids) for ids in sequences]).to(placement.device)
        stock = self.scorer.lm(**self.scorer.inputs(row), use_cache=False).logits
        expected = stock.flatten(0, 1)[row.ends].float().log_softmax(1)
        difference = (logits.float().log_softmax(1) - expected).abs().mean()
        if not difference <= TOLERANCE[placement.precision.compute] * expected.abs().mean():
            raise ArithmeticError("it gave other results")
