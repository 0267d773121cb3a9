"""Defines how options are declared: in frozen groups, with markers that say how each one is treated.

    max_samples: Annotated[PositiveInt | None, Use.RECORDS] = None
    cache_dir: Annotated[Location | None, Resume.FREE] = None

An option without markers is for training only, is saved with the run, and must not change when it resumes.
"""

import enum
import inspect
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict

Part = TypeVar("Part", bound="Options")
Marker = TypeVar("Marker")
Markers = tuple[object, ...]


class Use(enum.Flag):
    """Marks the commands and evaluation tasks, besides training, that take an option."""

    CHAT = enum.auto()
    PREDICT = enum.auto()
    LOSS = enum.auto()
    GENERATION = enum.auto()
    PREFERENCE = enum.auto()
    CHOICE = enum.auto()
    HARNESS = enum.auto()
    EXPORT = enum.auto()
    SERVE = enum.auto()

    COMPLETING = PREDICT | GENERATION | PREFERENCE
    RECORDS = COMPLETING | LOSS
    BENCHMARK = CHOICE | HARNESS
    EVAL = LOSS | GENERATION | PREFERENCE | BENCHMARK
    INFERENCE = CHAT | PREDICT | EVAL


class Resume(enum.Enum):
    """Marks an option that may differ when a run resumes."""

    FREE = enum.auto()  # it decides only speed, memory, or where something is found
    ADJUSTABLE = enum.auto()  # with --resume_from_checkpoint, it takes effect from the checkpoint on
    BY_CONTENT = enum.auto()  # what it names may move, but must not change


class Saved(enum.Enum):
    """Marks an option that is not always written to a run's llmtune.yaml."""

    NEVER = enum.auto()  # it is a secret, or says what to do with one directory once
    IF_GIVEN = enum.auto()  # its default would be refused where it has no effect


@dataclass(frozen=True)
class Needs:
    """Marks an option that has no effect unless the `other` one is on."""

    other: str


@dataclass(frozen=True)
class Methods:
    """Marks an option that has an effect only with these values of `--finetuning_type`."""

    names: tuple[str, ...]


class Options(BaseModel):
    """A group of options. Its docstring is its heading in `--help`, and each field's is its help text."""

    model_config = ConfigDict(
        frozen=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        extra="forbid",
        defer_build=True,  # `--help` needs only the fields
    )
    markers: ClassVar[Markers] = ()  # for each option of the group that has no such marker

    @classmethod
    def marked(cls, kind: type[Marker]) -> dict[str, Marker]:
        """Returns the options that have a marker of this kind, each with its marker."""
        return {
            name: marker
            for group in reversed(cls.__mro__)
            for name in inspect.get_annotations(group)
            if name in cls.model_fields
            for marker in (*vars(group).get("markers", ()), *cls.model_fields[name].metadata)
            if isinstance(marker, kind)
        }

    @classmethod
    def declared_names(cls) -> list[str]:
        """Lists the options that this class itself declares, and not those that it inherits."""
        return [name for name in inspect.get_annotations(cls) if name in cls.model_fields]

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("llmtune.")

    def part(self, kind: type[Part], **further: Any) -> Part:
        """Returns a component's config, with the values that it has in common with this one."""
        common = {name: value for name, value in self if name in kind.model_fields}
        return kind.model_construct(self.model_fields_set & common.keys(), **common | further)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)
