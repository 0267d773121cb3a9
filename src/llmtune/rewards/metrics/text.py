"""Compares completions with references by ROUGE, BLEU and exact match."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import regex

from llmtune.data.encoders.prompts import Reference
from llmtune.generation.completion import Completion
from llmtune.rewards.metrics.answers import (
    GSM8K,
    ends_as_gsm8k,
    final_answer,
    last_match,
    plain,
    value_of,
    without_reasoning,
)
from llmtune.rewards.metrics.base import Grade, Metric

_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
_ORDERS = range(1, 5)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # scripts that put no space between words
UNSPACED = regex.compile(f"[{_UNSPACED}]")
_WORD = regex.compile(rf"[{_UNSPACED}\p{{So}}]|[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]+", regex.VERSION1)
_HAN = regex.compile(r"\p{Han}")
_CHINESE_SHARE = 0.05  # of the references; an English set may quote a few characters


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # exp overflows beyond that


class Text(Metric):
    """BLEU is over the whole set, and the others are means. The reward is ROUGE-L, divided by 100."""

    name, keys = "text", (*_ROUGE, "bleu_4", "exact_match")
    _is_chinese = False

    def fit(self, references: Sequence[Reference]) -> None:
        has_han = [bool(_HAN.search(reference.text)) for reference in references]
        self._is_chinese = sum(has_han) > _CHINESE_SHARE * len(has_han)

    def grade_one(self, completion: Completion, reference: Reference) -> Grade:
        prediction, target = without_reasoning(completion.text), without_reasoning(reference.text)
        rouge = _rouge().score(target, prediction)
        bleu = _bleu(self._is_chinese).sentence_score(prediction, [target])
        sums = {
            **{name: 100 * rouge[rouge_name].fmeasure for name, rouge_name in _ROUGE.items()},
            **{f"matched_{order}": bleu.counts[order - 1] for order in _ORDERS},
            **{f"written_{order}": bleu.totals[order - 1] for order in _ORDERS},
            "reference_words": bleu.ref_len,
            "exact_match": self._matches(prediction, target),
        }
        failure = (
            None if sums["exact_match"] else f"It is no exact match, and ROUGE-L is {sums['rouge_l']:.0f}."
        )
        return Grade(sums, sums["rouge_l"] / 100, failure)

    def summarise(self, sums: Mapping[str, float]) -> dict[str, float]:
        from sacrebleu import BLEU

        matched, written = (
            [int(sums[f"{kind}_{order}"]) for order in _ORDERS] for kind in ("matched", "written")
        )
        bleu = BLEU.compute_bleu(
            matched, written, written[0], int(sums["reference_words"]), smooth_method="exp"
        )
        return {key: bleu.score if key == "bleu_4" else sums[key] / sums["count"] for key in self.keys}

    def _matches(self, prediction: str, target: str) -> bool:
        pattern = self.options.answer_pattern or (GSM8K if ends_as_gsm8k(target) else None)
        answer = last_match(pattern, prediction) if pattern else prediction
        normal = value_of if pattern is GSM8K else plain
        return answer is not None and normal(answer) == normal(final_answer(target, pattern))


class _Words:
    """Splits words and emoji in any script. rouge-score keeps only ASCII, and would score Chinese as 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower()) or text.split()  # a text may be all punctuation


# These two are imported late, since they take seconds and most runs need neither.
@functools.cache
def _rouge() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(list(_ROUGE.values()), tokenizer=_Words())


@functools.cache
def _bleu(is_chinese: bool) -> Any:
    from sacrebleu import BLEU

    return BLEU(tokenize="zh" if is_chinese else "13a", effective_order=True)
