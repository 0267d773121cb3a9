"""Counts the evaluation records that a model was trained on."""

from collections.abc import Iterable

import numpy

from llmtune.data.duplicates.matches import most_completions
from llmtune.data.examples import Example
from llmtune.models.loading.source import ModelSource
from llmtune.result import Overlap
from llmtune.runs.store.trained_records import TrainedRecords


def overlap_with(source: ModelSource, examples: Iterable[Example]) -> Overlap | None:
    """Returns None if the model has no full account of its training data, or the task has no records."""
    trained = TrainedRecords()
    trained.add_model(source)
    if not (trained and trained.is_complete):
        return None
    if not (records := [keys for example in examples for keys in example.record_keys]):
        return None
    keys, prompt_keys, _ = numpy.array(records, numpy.uint64).T
    trained_keys, trained_prompts = trained.distinct().T
    prompts, completions = numpy.unique(trained_prompts[trained_prompts != 0], return_counts=True)
    identifying = prompts[completions <= most_completions(completions.sum())]
    # An older numpy may choose a lookup table, which overflows on 64-bit keys.
    is_trained = numpy.isin(keys, trained_keys, kind="sort")
    has_prompt = numpy.isin(prompt_keys, identifying, kind="sort")
    return Overlap(len(records), int(is_trained.sum()), int((is_trained | has_prompt).sum()))
