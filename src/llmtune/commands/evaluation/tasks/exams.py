"""Reads the questions of MMLU, C-Eval and CMMLU, from the Hub or from their authors' CSV files."""

import itertools
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import datasets
from huggingface_hub import hf_hub_download

from llmtune.core.config.command_options import Request
from llmtune.core.config.yaml_files import TEMPLATES, read_mapping
from llmtune.data.formats.values import as_text
from llmtune.data.readers.data_files import Reading, read_file
from llmtune.data.readers.records import Record, from_arrow
from llmtune.errors import UsageError, did_you_mean, first_line
from llmtune.models.loading.locations import hub_access

LETTERS = "ABCD"
_SOLVED = "dev"
_COLUMNS = ("question", *LETTERS.lower(), "answer")


@dataclass(frozen=True)
class Exam:
    """An exam's prompt is worded as in lm-evaluation-harness, so that the scores can be compared."""

    hub_name: str
    split: str
    heading: str
    cue: str
    archive: str | None = None  # holds the CSV files, if the repository has only a script beside it


EXAMS = {
    "mmlu": Exam(
        "cais/mmlu", "test", "The following are multiple choice questions (with answers) about {}.", "Answer:"
    ),
    "ceval": Exam(
        "ceval/ceval-exam", "val", "以下是中国关于{}的单项选择题，请选出其中的正确答案。", "答案："
    ),
    "cmmlu": Exam(
        "haonan-li/cmmlu",
        "test",
        "以下是关于{}的单项选择题，请直接给出正确答案的选项。",
        "答案：",
        "cmmlu_v1_0_1.zip",
    ),
}


@dataclass(frozen=True)
class ExamQuestion:
    text: str  # with its choices, and the cue for the answer
    answer: str  # a letter


@dataclass(frozen=True)
class Subject:
    name: str
    heading: str
    solved: list[ExamQuestion]
    questions: list[ExamQuestion]


class ExamReader:
    def __init__(self, request: Request, shots: int) -> None:
        self._request, self._task, self._shots = request, request.task[0], shots
        self._exam = EXAMS[self._task]
        self._split = request.split or self._exam.split
        self._titles = read_mapping(TEMPLATES / "subjects.json").get(self._task, {})
        self.files: list[Path] = []
        if self._split == _SOLVED and shots:
            raise UsageError(f"--split {_SOLVED} holds the solved examples. Add --n_shot 0.")

    def read(self) -> list[Subject]:
        name, *others = self._request.shared.dataset or [self._exam.hub_name]
        if others:
            raise UsageError(f"--task {self._task} takes one --dataset.")
        folder = Path(name, self._task) if Path(name, self._task).is_dir() else Path(name)
        if any(folder.glob("*/*.csv")):
            return self._from_folder(folder)
        try:
            return self._from_archive(name) if self._exam.archive else self._from_hub(name)
        except UsageError:
            raise
        except Exception as error:  # datasets and its HTTP client share no base class
            raise UsageError(
                f"{name} is no folder with {_SOLVED}/ and {self._split}/ of CSV files, and loading it "
                f"from the Hub failed: {first_line(error)}\nName such a folder with --dataset."
            ) from None

    def _from_folder(self, folder: Path) -> list[Subject]:
        def files_of(split: str) -> dict[str, Path]:
            return {
                path.stem.removesuffix(f"_{split}"): path for path in sorted(folder.glob(f"{split}/*.csv"))
            }

        solved, unsolved = files_of(_SOLVED), files_of(self._split)
        if not unsolved:
            splits = sorted({path.parent.name for path in folder.glob("*/*.csv")})
            raise UsageError(
                f"{folder} has no {self._split}/ of CSV files. --split may be: {', '.join(splits)}."
            )
        self.files = [*solved.values(), *unsolved.values()]
        reading = Reading(("question",), self._request.shared.encoding, header=_COLUMNS)

        def records(files: Mapping[str, Path], name: str) -> Iterable[Record]:
            return read_file(files[name], False, reading) if name in files else ()

        return [
            self._subject(name, records(solved, name), records(unsolved, name))
            for name in self._chosen(unsolved)
        ]

    def _from_archive(self, name: str) -> list[Subject]:
        file = hf_hub_download(
            name, str(self._exam.archive), repo_type="dataset", **hub_access(self._request.shared)
        )
        with zipfile.ZipFile(file) as archive, tempfile.TemporaryDirectory() as folder:
            archive.extractall(folder)
            subjects, self.files = self._from_folder(Path(folder)), []
        return subjects

    def _from_hub(self, name: str) -> list[Subject]:
        access, subjects = hub_access(self._request.shared), []
        subsets = datasets.get_dataset_config_names(name, token=access["token"])
        for subject in self._chosen(subset for subset in subsets if subset not in ("all", "auxiliary_train")):
            splits = datasets.load_dataset(name, name=subject, **access)
            if self._split not in splits:
                raise UsageError(f"{name} has no split {self._split}. --split may be: {', '.join(splits)}.")
            parts = (
                [
                    from_arrow(f"{name}:{subject}@{split}, record {number}", fields)
                    for number, fields in enumerate(splits.get(split, ()), 1)
                ]
                for split in (_SOLVED, self._split)
            )
            subjects.append(self._subject(subject, *parts))
        return subjects

    def _chosen(self, subjects: Iterable[str]) -> list[str]:
        present = list(subjects)
        for name in self._request.subjects:
            if name not in present:
                hint = did_you_mean(name, present) or f" There are: {', '.join(present)}."
                raise UsageError(f"There is no subject {name}.{hint}")
        return list(dict.fromkeys(self._request.subjects)) or present

    def _subject(self, name: str, solved: Iterable[Record], unsolved: Iterable[Record]) -> Subject:
        heading = self._exam.heading.format(self._titles.get(name, name.replace("_", " ")))
        shots, questions = (
            list(map(self._question, itertools.islice(records, most)))
            for records, most in ((solved, self._shots), (unsolved, self._request.shared.max_samples))
        )
        if len(shots) < self._shots:
            raise UsageError(
                f"{name} has {len(shots)} solved examples in {_SOLVED}. Lower --n_shot from {self._shots}."
            )
        if not questions:
            raise UsageError(f"{name} has no questions in {self._split}.")
        return Subject(name, heading, shots, questions)

    def _question(self, record: Record) -> ExamQuestion:
        try:
            if record.problem:
                raise UsageError(record.problem)
            return _read_question(record.fields, self._exam.cue)
        except UsageError as error:
            raise UsageError(f"{record.where}: {error}") from None


def _read_question(fields: Mapping[str, object], cue: str) -> ExamQuestion:
    if isinstance(choices := fields.get("choices"), list) and len(choices) == len(LETTERS):  # MMLU on the Hub
        letter = dict(enumerate(LETTERS)).get(fields.get("answer"), "")  # type: ignore[call-overload]
        fields = {**fields, **dict(zip(LETTERS.lower(), choices, strict=True)), "answer": letter}
    if missing := [name for name in _COLUMNS if name not in fields]:
        raise UsageError(f"the field {missing[0]!r} is missing. A question has: {', '.join(_COLUMNS)}.")
    question, *options, answer = (as_text(fields[name], name) for name in _COLUMNS)
    if answer.strip().upper() not in tuple(LETTERS):
        raise UsageError(f"the answer must be one of {', '.join(LETTERS)}, not {answer!r}.")
    lines = (f"{letter}. {option}" for letter, option in zip(LETTERS, options, strict=True))
    return ExamQuestion("\n".join([question.strip(), *lines, cue]), answer.strip().upper())
