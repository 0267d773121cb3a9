"""Trains a student on a teacher's whole distribution over each next token."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from llmtune.core import out_of_memory
from llmtune.data.chat.preprocessing import open_preprocessor, own_format
from llmtune.data.encoders.chats import ChatEncoder
from llmtune.data.encoders.encoder import Encoder
from llmtune.data.encoders.prompts import PromptEncoder
from llmtune.data.encoders.teacher import Reformatted, TeacherEncoder
from llmtune.data.examples import Example, TokenSequence
from llmtune.data.splits import first_record
from llmtune.errors import UsageError
from llmtune.generation.generator import Generator
from llmtune.generation.sampling import Decoding
from llmtune.models.auxiliary import frozen_copy
from llmtune.models.kernels.logprobs import HeadWeights
from llmtune.models.loading.loader import load_frozen
from llmtune.models.loading.opening import open_other
from llmtune.models.loading.source import ModelSource
from llmtune.models.methods.method import Method
from llmtune.models.output import Output
from llmtune.models.placement import check_device
from llmtune.models.probe import PROBE_TEXT, choose_paths
from llmtune.models.vision.inputs import reader_of
from llmtune.models.wrapper import ModelWrapper
from llmtune.stages.options import DistillConfig
from llmtune.training.loss import Evaluation, Loss
from llmtune.training.schedule import RolloutSchedule
from llmtune.training.stage import Stage
from llmtune.training.trainer import Trainer


@dataclass(frozen=True, eq=False)
class DistillExample(Example):
    """It has one sequence, with the teacher's hidden states where each target is predicted."""

    teacher_states: Tensor  # [targets, size]


class Distillation(Stage):
    """The loss is the mean over completion tokens of KL(teacher || student), or of the reverse.

    The KL is exact, over the whole vocabulary. No gradient flows through the choice of a sample. See Agarwal
    et al. (2024), https://arxiv.org/abs/2306.13649.
    """

    Config = DistillConfig
    metric_names = ("loss", "sft_loss", "token_accuracy")

    def __init__(self, config: Any, source: ModelSource, method: Method) -> None:
        super().__init__(config, source, method)
        self.require_policy()
        name, teacher = config.teacher_model, source  # or else the model itself, with the context in its chat
        if name:
            check_device("teacher_model_device", config.teacher_model_device)
            teacher = open_other(name, source.options, config.teacher_model_quantization_bit)
            self.auxiliary_sources.append(("teacher_model", teacher))
        elif not method.contexts:
            raise UsageError("--stage distill needs --teacher_model.")
        elif config.teacher_model_device or config.teacher_model_quantization_bit:
            raise UsageError("The teacher's device and bits have no effect without --teacher_model.")
        if teacher.gives_scores or not teacher.reads_ids_of(source):
            problem = (
                "is a reward model" if teacher.gives_scores else "has another vocabulary than the student"
            )
            raise UsageError(
                f"--teacher_model {name} {problem}, so its distribution is not over the student's tokens."
            )
        self._teacher_source, self._samples = teacher, config.distill_on == "samples"
        self._direction = config.distill_loss or ("reverse" if self._samples else "forward")
        self._end_ids: list[int] = []  # the teacher's end token and the student's, if they differ

        self._longest = min(filter(None, (self.positions, teacher.text_positions)), default=None)
        if self._samples:
            self.preprocessor = self.open_preprocessor(first_record(config.for_data(), by_line=True))
            self.schedule = RolloutSchedule(new_tokens=self.choose_new_tokens(self._longest))
            if self._longest and self._longest <= self.schedule.new_tokens:
                raise UsageError(
                    f"--max_new_tokens leaves no room for a prompt in {self._longest} positions."
                )
        elif teacher.text_positions and teacher.text_positions < self.cutoff_len:
            raise UsageError(
                f"{name} has only {teacher.text_positions} positions. Lower --cutoff_len to that."
            )

    def encoder(self) -> Encoder:
        if self._samples:
            room = self._longest - self.schedule.new_tokens if self._longest else self.cutoff_len
            return self._in_teachers_format(PromptEncoder(self.preprocessor, min(self.cutoff_len, room)))
        chats = self._in_teachers_format(ChatEncoder(self.preprocessor, self.cutoff_len))
        return self.with_contexts(chats, for_teacher=True)

    def setup(self, model: ModelWrapper) -> ModelWrapper:
        config, source = self.config, self._teacher_source
        name = config.teacher_model or "the model that reads the context"
        placement, paths = model.placement.moved(config.teacher_model_device), model.paths
        lm = load_frozen(source, placement) if config.teacher_model else frozen_copy(model.lm)
        if config.teacher_model:
            paths = choose_paths(lm, placement, source.tokenizer.encode(PROBE_TEXT), reader_of(paths))
        if not paths.chunked_head:
            raise UsageError(f"The lm_head of {name} cannot run by itself. Give an export of that model.")
        self._teacher, self._teacher_head = ModelWrapper(lm, placement, paths), paths.chunked_head
        self.auxiliary_models.append(self._teacher)
        self.summary["teacher"] = (
            f"{name} {placement}{source.in_bits}; {self._direction} KL on {config.distill_on}"
        )

        # These are new tensors on the same memory, which keep that memory if an engine shards the teacher.
        weights = HeadWeights.of(lm.get_output_embeddings())
        self._teacher_weights = weights.map(lambda tensor: tensor.detach().to(model.placement.device))
        if self._samples:
            stops, decoding = (
                self.preprocessor.renderer.stops,
                Decoding(self.schedule.new_tokens, temperature=1.0),
            )
            self._generator = Generator(model, stops, decoding, config.generation_batch_size)
        return model.variant(gives="logits")

    def prepare(self, examples: list[Any], trainer: Trainer) -> list[DistillExample]:
        """Only the rank that trains on a sequence gets the teacher's states for it."""
        completed = self._completed(examples, trainer, occasion=f"step {trainer.state.global_step}")
        parts = [part for example in completed for part in example.parts()]
        groups = (group for example in completed for group in _teacher_parts(example))
        inputs = dict(zip(map(id, parts), groups, strict=True))

        def read(shard: list[Example]) -> list[Tensor]:
            flat = [example for part in shard for example in inputs[id(part)]]
            states = iter(self._teacher.hidden_states(flat, trainer.micro_batch_tokens))
            return [torch.cat([next(states) for _ in inputs[id(part)]]) for part in shard]

        states = trainer.map_and_keep(read, parts)
        # A rank with nothing to do still runs some sequence, with no weight.
        blank = torch.zeros(
            1, self._teacher_weights.weight.shape[1], dtype=self._teacher.placement.precision.compute
        )
        return [
            DistillExample(part.index, part.sequences, states.get(index, blank.expand(part.targets, -1)))
            for index, part in enumerate(parts)
        ]

    def loss(self, output: Output, examples: Sequence[DistillExample]) -> Loss:
        states = torch.cat([example.teacher_states for example in examples])
        kl, logprobs, is_top = output.map_logits(self._compare, states)
        return Loss(kl.sum(), {"sft_loss": -logprobs.sum(), "token_accuracy": is_top.sum()})

    def evaluate(self, batches: Iterable[list[Any]], trainer: Trainer) -> Evaluation:
        """Every evaluation samples with the same noise, so that only the student differs."""
        return super().evaluate((self._completed(batch, trainer, "evaluation") for batch in batches), trainer)

    def next_stage(self, run: str) -> list[str]:
        return ["--stage", "dpo", "--model_name_or_path", run, "--dataset", "PAIRS"]

    def _compare(self, logits: Tensor, targets: Tensor, teacher_states: Tensor) -> tuple[Tensor, ...]:
        """Returns the KL at each target, with its log-probability and whether it is the student's top."""
        weight = self._teacher_weights.weight
        width = min(logits.shape[1], len(weight))  # models of one family pad their vocabulary differently
        student = logits[:, :width].log_softmax(1)
        with torch.no_grad(), self._teacher.placement.precision.autocast(weight.device):
            products = linear(teacher_states.to(weight.dtype), *self._teacher_weights)
        teacher = self._teacher_head.logits(products)[:, :width].log_softmax(1)
        if self._end_ids:
            teacher[:, self._end_ids] = teacher[:, self._end_ids[::-1]]
        first, second = (student, teacher) if self._direction == "reverse" else (teacher, student)
        kl = (first.exp() * (first - second)).sum(1)
        return kl, student.gather(1, targets[:, None])[:, 0], student.argmax(1) == targets

    def _in_teachers_format(self, encoder: ChatEncoder | PromptEncoder) -> Encoder:
        """A teacher without a template has no format of its own. A template includes its system prompt."""
        teacher, student = self._teacher_source, self.preprocessor
        if teacher.tokenizer.chat_template in (None, "", self.source.tokenizer.chat_template):
            return encoder
        chat = own_format(teacher.tokenizer, student.config)
        preprocessor = open_preprocessor(
            teacher.tokenizer, teacher.stops, chat, today=self.first_day, images=self.source.images
        )
        if preprocessor.renderer.end_id != student.renderer.end_id:
            self._end_ids = [preprocessor.renderer.end_id, student.renderer.end_id]
        self.summary |= {f"teacher's {name}": text for name, text in preprocessor.summary.items()}
        room = teacher.text_positions and teacher.text_positions - self.schedule.new_tokens
        return TeacherEncoder(encoder, preprocessor, room)

    def _completed(self, examples: list[Example], trainer: Trainer, occasion: str) -> list[Example]:
        """Samples a completion for each prompt. Examples that have one already stay as they are."""
        if examples[0].targets:
            return examples

        def sample(shard: list[Example]) -> list[Example]:
            prompts, seed = [prompt.sequences[0].ids for prompt in shard], f"{trainer.args.seed} {occasion}"
            seeds = [random.Random(f"{seed} {prompt.index}").getrandbits(63) for prompt in shard]
            with out_of_memory.advising(out_of_memory.for_generation(self._generator.largest_batch)):
                sampled = self._generator.generate(prompts, seeds, trainer.micro_batch_tokens)
            return list(map(_with_completion, shard, sampled))

        with trainer.generating():
            return trainer.map_and_gather(sample, examples)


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
