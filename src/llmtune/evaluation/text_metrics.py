"""Compares completions with references by ROUGE, BLEU and exact match."""

import math
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal

import regex

NAMES = ("rouge_1", "rouge_2", "rouge_l", "bleu_4", "exact_match", "stop_rate", "answer_length")

_ROUGE = {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}
_ORDERS = range(1, 5)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # scripts that put no space between words
_WORD = regex.compile(rf"[{_UNSPACED}]|[\p{{L}}\p{{M}}\p{{N}}--{_UNSPACED}]+", regex.VERSION1)
_HAN = regex.compile(r"\p{Han}")
_CHINESE_SHARE = 0.05  # of the references; an English set may quote a few characters
_NUMBER = r"-?\$?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+|(?<=\d))"
_GSM8K = re.compile(rf"####\s*({_NUMBER})(?![.,/]?\d)")


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))  # exp overflows beyond that


class CompletionMetrics:
    """`references` decide how BLEU splits words. A `pattern` finds the final answer in a text."""

    def __init__(self, references: Iterable[str], pattern: str | None) -> None:
        # Imported late, since they take seconds and most runs need neither.
        from rouge_score.rouge_scorer import RougeScorer
        from sacrebleu import BLEU

        self._pattern = re.compile(pattern) if pattern else None
        self._rouge = RougeScorer(list(_ROUGE.values()), tokenizer=_Words())
        has_han = [bool(_HAN.search(text)) for text in references]
        is_chinese = sum(has_han) > _CHINESE_SHARE * len(has_han)
        self._bleu = BLEU(tokenize="zh" if is_chinese else "13a", effective_order=True)

    def sums(self, completion: str, reference: str) -> dict[str, float]:
        """Returns one completion's part of the sums that `summarise` takes. Reasoning is not compared."""
        completion, reference = (text.rpartition("</think>")[2].strip() for text in (completion, reference))
        rouge = self._rouge.score(reference, completion)
        bleu = self._bleu.sentence_score(completion, [reference])
        return {
            **{name: 100 * rouge[own].fmeasure for name, own in _ROUGE.items()},
            **{f"matched_{order}": bleu.counts[order - 1] for order in _ORDERS},
            **{f"written_{order}": bleu.totals[order - 1] for order in _ORDERS},
            "reference_words": bleu.ref_len,
            "exact_match": self._matches(completion, reference),
        }

    def _matches(self, completion: str, reference: str) -> bool:
        is_gsm8k = _GSM8K.fullmatch(reference[reference.rfind("####") :])
        if not (pattern := self._pattern or (_GSM8K if is_gsm8k else None)):
            return _plain(completion) == _plain(reference)
        given, wanted = _last_match(pattern, completion), _last_match(pattern, reference)
        return given is not None and _plain(given) == _plain(reference if wanted is None else wanted)


def summarise(sums: Mapping[str, float]) -> dict[str, float]:
    """Computes the metrics. BLEU is over the whole set, and the others are means over its completions."""
    metrics = {name: sums[name] / sums["count"] for name in (*NAMES, "reward") if name in sums}
    if "reference_words" not in sums:
        return metrics
    from sacrebleu import BLEU

    matched, written = (
        [int(sums[f"{kind}_{order}"]) for order in _ORDERS] for kind in ("matched", "written")
    )
    bleu = BLEU.compute_bleu(matched, written, written[0], int(sums["reference_words"]), smooth_method="exp")
    return {name: metrics[name] for name in _ROUGE} | {"bleu_4": bleu.score} | metrics


class _Words:
    """Splits words in any script. rouge-score keeps only ASCII, so any two Chinese texts would score 0."""

    def tokenize(self, text: str) -> list[str]:
        return _WORD.findall(text.lower())


def _last_match(pattern: re.Pattern[str], text: str) -> str | None:
    matches = list(pattern.finditer(text))
    return next((group for group in matches[-1].groups() if group), matches[-1][0]) if matches else None


def _plain(answer: str) -> str | Decimal:
    """Normalises an answer: a number to its value, and text by case, spaces and a closing full stop."""
    text = " ".join(answer.casefold().split()).rstrip(".\u3002")
    return Decimal(re.sub("[$,]", "", text)) if re.fullmatch(_NUMBER, text) else text
