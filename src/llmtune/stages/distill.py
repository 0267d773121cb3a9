"""Trains a student on a teacher's whole distribution over each next token."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from llmtune.core import out_of_memory
from llmtune.core.config.stage_options import DistillConfig
from llmtune.data.chat.preprocessing import open_preprocessor, own_format
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.encoders.teacher import Reformatted, TeacherEncoder
from llmtune.data.examples import DistillExample, Example, TokenSequence
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.auxiliary import Policy, frozen_copy
from llmtune.models.kernels.divergence import TeacherHead
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.source import open_other
from llmtune.models.placement import check_device
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.wrapper import Scorer, Scores
from llmtune.training.loss import Evaluation, Loss, Objective
from llmtune.training.runtime import Runtime
from llmtune.training.schedule import RolloutSchedule
from llmtune.training.stage import Context, Setup, Stage


class DistillStage(Stage):
    metric_names = ("loss", "sft_loss", "token_accuracy")

    def __init__(self, config: DistillConfig, context: Context) -> None:
        super().__init__(config, context)
        context.require_policy()
        name, teacher = config.teacher_model, context.source
        if name:
            check_device("teacher_model_device", config.teacher_model_device)
            teacher = open_other(name, context.source.options, config.teacher_model_quantization_bit)
        elif (
            not context.method.contexts
        ):  # else the teacher is the frozen model, with the context in its chat
            raise UsageError("--stage distill needs --teacher_model.")
        elif config.teacher_model_device or config.teacher_model_quantization_bit:
            raise UsageError("The teacher's device and bits have no effect without --teacher_model.")
        self._teacher, self._end_ids = teacher, list[int]()
        samples, longest = (
            config.distill_on == "samples",
            min(filter(None, (context.positions, teacher.text_positions)), default=None),
        )
        self.preprocessor = preprocessor = context.open_preprocessor(
            config, first_record(context.data, by_line=True) if samples else None
        )
        if teacher.gives_scores or not teacher.reads_ids_of(context.source):
            problem = (
                "is a reward model" if teacher.gives_scores else "has another vocabulary than the student"
            )
            raise UsageError(
                f"--teacher_model {name} {problem}, so its distribution is not over the student's tokens."
            )
        self.companions, self._stops = (
            [("teacher_model", teacher)] if name else [],
            preprocessor.renderer.stops,
        )
        if samples:
            self.config = config = context.with_new_tokens(config, preprocessor, longest)
            if longest and longest <= config.max_new_tokens:
                raise UsageError(f"--max_new_tokens leaves no room for a prompt in {longest} positions.")
            self.schedule = RolloutSchedule(new_tokens=config.max_new_tokens)
            encoder = PromptEncoder(
                preprocessor,
                min(context.cutoff_len, longest - config.max_new_tokens if longest else context.cutoff_len),
            )
            self.encoder = self._in_teachers_format(encoder, config.max_new_tokens)
        elif teacher.text_positions and teacher.text_positions < context.cutoff_len:
            raise UsageError(
                f"{name} has only {teacher.text_positions} positions. Lower --cutoff_len to that."
            )
        else:
            self.encoder = context.with_contexts(
                self._in_teachers_format(ChatEncoder(preprocessor, context.cutoff_len)), for_teacher=True
            )

    def _in_teachers_format(self, encoder: ChatEncoder | PromptEncoder, new_tokens: int = 0) -> Encoder:
        """A teacher without a template has no format of its own. A template includes its system prompt."""
        teacher, student, context = self._teacher, encoder.preprocessor, self.context
        if teacher.tokenizer.chat_template in (None, "", context.source.tokenizer.chat_template):
            return encoder
        chat = own_format(teacher.tokenizer, student.config)
        preprocessor = open_preprocessor(
            teacher.tokenizer, teacher.stops, chat, today=context.first_day, images=context.source.images
        )
        if preprocessor.renderer.end_id != student.renderer.end_id:
            self._end_ids = [preprocessor.renderer.end_id, student.renderer.end_id]
        self.facts = {f"teacher's {name}": text for name, text in preprocessor.facts.items()}
        return TeacherEncoder(
            encoder, preprocessor, teacher.text_positions and teacher.text_positions - new_tokens
        )

    def setup(self, policy: Policy) -> Setup:
        config, source, own = self.config, self._teacher, policy.scorer.placement
        name, paths = config.teacher_model or "the model that reads the context", policy.scorer.paths
        placement = own.moved(config.teacher_model_device)
        lm = load_frozen(source, placement) if config.teacher_model else frozen_copy(policy.scorer.lm)
        if config.teacher_model:
            paths = choose_paths(lm, placement, source.tokenizer.encode(PROBE_TEXT), paths.images)
        teacher = Scorer(lm, placement, paths)
        if not teacher.paths.chunked_head:
            raise UsageError(f"The lm_head of {name} cannot run by itself. Give an export of that model.")
        head, samples = lm.get_output_embeddings(), config.distill_on == "samples"
        direction = config.distill_loss or ("reverse" if samples else "forward")
        teacher_head = TeacherHead.of(
            head, teacher.paths.chunked_head, own.device, direction == "reverse", self._end_ids
        )
        student, generator = policy.scorer.variant(teacher_head=teacher_head), None
        if samples:
            decoding = Decoding(config.max_new_tokens, temperature=1.0)
            generator = Generator(student, self._stops, decoding, config.generation_batch_size)
        words = f"{name} {placement}{source.in_bits}; {direction} KL on {config.distill_on}"
        return Setup(
            Distillation(config, teacher, generator),
            student,
            [teacher],
            {"teacher": words},
        )


class Distillation(Objective[DistillExample]):
    """The loss is the mean over completion tokens of KL(teacher || student), or of the reverse.

    The KL is exact, over the whole vocabulary. No gradient flows through the choice of a sample. See Agarwal
    et al. (2024), https://arxiv.org/abs/2306.13649.
    """

    def __init__(self, config: DistillConfig, teacher: Scorer, generator: Generator | None) -> None:
        self._config, self._teacher, self._generator = config, teacher, generator

    def prepare(self, examples: list[Any], runtime: Runtime, step_of_draw: int = 0) -> list[DistillExample]:
        """Only the rank that trains on a sequence gets the teacher's states [targets, size] for it."""
        completed = self._completed(examples, runtime, occasion=f"step {runtime.state.global_step}")
        parts = [part for example in completed for part in example.parts()]
        groups = (group for example in completed for group in _teacher_parts(example))
        inputs = dict(zip(map(id, parts), groups, strict=True))

        def read(shard: list[Example]) -> list[torch.Tensor]:
            flat = [example for part in shard for example in inputs[id(part)]]
            states = iter(self._teacher.hidden_states(flat, runtime.budget))
            return [torch.cat([next(states) for _ in inputs[id(part)]]) for part in shard]

        states = runtime.keep_on_rank(read, parts)
        # A rank with nothing to do still runs some sequence, with no weight.
        blank = torch.zeros(
            1,
            self._teacher.lm.get_output_embeddings().in_features,
            dtype=self._teacher.placement.precision.compute,
        )
        return [
            DistillExample(each.index, each.sequences, states.get(place, blank.expand(each.targets, -1)))
            for place, each in enumerate(parts)
        ]

    def units(self, example: DistillExample) -> int:
        return example.targets

    def loss(self, scores: Scores, examples: Sequence[DistillExample]) -> Loss:
        return Loss(
            scores.divergence.sum(),
            {"sft_loss": -scores.logprobs.sum(), "token_accuracy": scores.is_top.sum()},
        )

    def evaluate(self, batches: Iterable[list[Any]], runtime: Runtime) -> Evaluation:
        """Every evaluation samples with the same noise, so that only the student differs."""
        return super().evaluate((self._completed(each, runtime, "evaluation") for each in batches), runtime)

    def _completed(self, examples: list[Example], runtime: Runtime, occasion: str) -> list[Example]:
        """Samples a completion for each prompt. Examples that have one already stay as they are."""
        if not (generator := self._generator) or examples[0].targets:
            return examples

        def sample(own: list[Example]) -> list[Example]:
            prompts = [each.sequences[0].ids for each in own]
            seeds = [
                random.Random(f"{runtime.args.seed} {occasion} {each.index}").getrandbits(63) for each in own
            ]
            with out_of_memory.advising(out_of_memory.for_generation(generator.largest_batch)):
                sampled = generator.generate(prompts, seeds, runtime.budget)
            return list(map(_with_completion, own, sampled))

        with runtime.generating(self._config):
            return runtime.spread(sample, examples)


def _with_completion(prompt: Example, completion: list[int]) -> Example:
    student, teacher = (
        TokenSequence.labelled(sequence.ids + completion, len(sequence.ids))
        for sequence in (*prompt.sequences, *prompt.for_teacher())
    )
    return Reformatted.of(Example(prompt.index, [student]), [teacher])


def _teacher_parts(example: Example) -> Iterator[list[Example]]:
    """Yields, for each of the student's sequences, the teacher's that have its targets."""
    remaining = (Example(example.index, [sequence]) for sequence in example.for_teacher())
    for part in example.parts():
        group = [next(remaining)]
        while sum(member.targets for member in group) < part.targets:
            group.append(next(remaining))
        yield group
