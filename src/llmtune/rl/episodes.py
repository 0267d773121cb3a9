"""Plays episodes in which the policy calls tools. Sampled ids are kept, and never tokenized again."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from llmtune.data.chat.reasoning import REASONING
from llmtune.data.chat.rendering import ChatRenderer
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import Prompt
from llmtune.data.examples import TokenSequence
from llmtune.data.formats.layouts import Chat
from llmtune.data.formats.messages import Message
from llmtune.errors import RewardError
from llmtune.generation.completion import Completion
from llmtune.generation.sampling import SampledTokens, Sampler
from llmtune.result import ToolCall
from llmtune.rl.toolbox import Result, Toolbox

_MALFORMED = ToolCall("unknown", {})  # stands for a call that cannot be read


@dataclass
class _Episode:
    prompt: Prompt
    environment: int | None
    seeds: random.Random
    ids: list[int] = field(default_factory=list)
    is_sampled: list[bool] = field(default_factory=list)
    server_logprobs: list[float] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    raw_text: str = ""  # of the last turn
    stopped: bool = False  # it ended with an answer

    def add(self, ids: list[int], is_sampled: bool) -> None:
        self.ids += ids
        self.is_sampled += [is_sampled] * len(ids)

    def as_completion(self) -> Completion:
        turns = [message for message in self.messages if message["role"] == "assistant"]
        metrics = {
            "turns": len(turns),
            "tool_calls": len(self.results),
            "tool_errors": sum(result.failed for result in self.results),
        }
        return Completion(
            self.prompt,
            self.ids,
            turns[-1]["content"],
            self.stopped,
            metrics=dict(metrics),
            server_logprobs=self.server_logprobs,
            reasoning=turns[-1].get(REASONING),
            raw_text=self.raw_text,
            is_sampled=self.is_sampled,
            messages=self.messages,
            environment=self.environment,
        )


class Episodes:
    """`--max_new_tokens` bounds a whole episode, with its tools' results."""

    def __init__(
        self, toolbox: Toolbox, renderer: ChatRenderer, max_turns: int, longest_prompt: int | None
    ) -> None:
        self._toolbox, self._renderer, self._reader = toolbox, renderer, ResponseReader(renderer)
        self._max_turns, self._longest_prompt = max_turns, longest_prompt
        if toolbox.schemas:
            self._reader.require("Training with tools")
            self._reader.ids_of_results([_MALFORMED], ["It is a test."], toolbox.schemas)

    def start(self, prompts: Sequence[Prompt]) -> list[tuple[Prompt, int | None]]:
        """Resets an environment for each prompt, and adds its first observation to the question."""
        started = self._toolbox.reset([prompt.columns for prompt in prompts])
        return [
            (self._observing(prompt, text), environment)
            for prompt, (environment, text) in zip(prompts, started, strict=True)
        ]

    def play(
        self, prompts: Sequence[Prompt], seeds: Sequence[int], sampler: Sampler, micro_batch_tokens: int
    ) -> list[Completion]:
        episodes = [
            _Episode(*start, random.Random(seed))
            for start, seed in zip(self.start(prompts), seeds, strict=True)
        ]
        active, max_tokens = episodes, sampler.decoding.max_new_tokens
        for turn in range(1, self._max_turns + 1):
            contexts = [episode.prompt.ids + episode.ids for episode in active]
            limits = [max_tokens - len(episode.ids) for episode in active]
            turn_seeds = [episode.seeds.getrandbits(63) for episode in active]
            sampled = sampler.sample(contexts, turn_seeds, micro_batch_tokens, limits=limits)
            turns = [
                (episode, self._take_turn(episode, tokens))
                for episode, tokens in zip(active, sampled, strict=True)
            ]
            calling = [(episode, calls) for episode, calls in turns if calls and turn < self._max_turns]
            results = self._toolbox.run(
                [(episode.environment, [] if calls == [_MALFORMED] else calls) for episode, calls in calling]
            )
            active = [
                episode
                for (episode, calls), tool_results in zip(calling, results, strict=True)
                if self._answer(episode, calls, tool_results, max_tokens)
            ]
            if not active:
                break
        return [episode.as_completion() for episode in episodes]

    def _take_turn(self, episode: _Episode, tokens: SampledTokens) -> list[ToolCall]:
        """Adds the policy's turn, and returns the calls that it waits for."""
        context, ids, tools = episode.prompt.ids + episode.ids, tokens.ids, episode.prompt.tools
        reply = self._reader.try_reading(context, ids, tools) if tools else None
        is_malformed = bool(tools) and reply is None
        reply = self._reader.read(context, ids, tools, parses=False) if reply is None else reply
        episode.add(ids, is_sampled=True)
        episode.server_logprobs += tokens.logprobs
        episode.messages.append(reply.message)
        episode.raw_text = self._renderer.completion_text(context, ids)
        calls = ([_MALFORMED] if is_malformed else reply.tool_calls) if reply.stopped else []
        episode.stopped = reply.stopped and not calls
        return calls

    def _answer(
        self, episode: _Episode, calls: list[ToolCall], results: list[Result], max_tokens: int
    ) -> bool:
        """Adds the tools' results, and tells whether that leaves the policy room to go on."""
        results = results or [Result.of_error("The tool call is malformed.")]
        episode.results += results
        texts = [result.text for result in results]
        ids = self._reader.ids_of_results(
            calls, texts, episode.prompt.tools, episode.prompt.options, max_tokens
        )
        if has_room := len(episode.ids) + len(ids) < max_tokens:
            episode.add(ids, is_sampled=False)
            episode.messages += self._reader.as_messages(calls, texts)
        return has_room

    def _observing(self, prompt: Prompt, text: str) -> Prompt:
        if not (text or prompt.messages[-1]["content"].strip()):
            raise RewardError(
                f"Record {prompt.index + 1} has no question, and the environment's reset gives none."
            )
        if not text:
            return prompt

        def observed(messages: list[Message]) -> list[Message]:
            return [*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + text}]

        messages = observed(prompt.messages)
        uninstructed = prompt.uninstructed and observed(prompt.uninstructed)
        ids = self._renderer.prompt(Chat(messages, prompt.tools, prompt.options or {}), self._longest_prompt)
        if self._longest_prompt and len(ids) > self._longest_prompt:
            raise RewardError(
                f"With the text from the environment's reset, the prompt of record {prompt.index + 1} has "
                f"more than the {self._longest_prompt:,} tokens that the model has room for. Shorten that "
                "text."
            )
        return replace(
            prompt, sequences=[TokenSequence.unlabelled(ids)], messages=messages, uninstructed=uninstructed
        )
