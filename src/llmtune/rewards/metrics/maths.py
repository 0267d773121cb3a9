"""Grades the final answer to a mathematical problem, with math-verify."""

import functools
import importlib.util
import logging
import re
from typing import Any

from llmtune.core.config.stage_options import MetricOptions
from llmtune.data.chat.responses import ResponseReader
from llmtune.data.encoders.prompts import Reference
from llmtune.distributed import signals
from llmtune.errors import UsageError
from llmtune.generation.completion import Completion
from llmtune.rewards.metrics.answers import GSM8K, final_answer
from llmtune.rewards.metrics.base import Grade, Metric
from llmtune.rewards.metrics.text import UNSPACED

INSTALL = "pip install math-verify"
_SECONDS, _LONGEST_FORMULA = 5, 200
_PROSE = re.compile(r"(?<![\\\w])([^\W\d_]{3,}|[^\W\d_]{2} \w)|: |\*\*")


def is_installed() -> bool:
    return importlib.util.find_spec("math_verify") is not None


class Math(Metric):
    """Answers are compared by value, so 1/2, 0.5 and \\frac{1}{2} are equal."""

    name, keys, needs = "math", ("math_accuracy",), "a number or a formula that math-verify can read"

    def __init__(self, options: MetricOptions, reader: ResponseReader) -> None:
        super().__init__(options, reader)
        if not is_installed():
            raise UsageError(f"The metric math needs its package: {INSTALL}")
        logging.getLogger("math_verify").setLevel(logging.ERROR)  # it quotes each text that takes too long

    def suits(self, reference: Reference) -> bool:
        return not reference.calls and bool(_parse_reference(self._answer(reference.text)))

    def grade_one(self, completion: Completion, reference: Reference) -> Grade:
        from math_verify import verify

        answer = _parse(self._answer(completion.text))
        is_right = verify(_parse_reference(self._answer(reference.text)), answer, timeout_seconds=_timeout())
        failure = f"Its answer is read as {answer[-1]}." if answer else "It has no answer that can be read."
        return Grade({"math_accuracy": float(is_right)}, float(is_right), None if is_right else failure)

    def _answer(self, text: str) -> str:
        return final_answer(text, self.options.answer_pattern or GSM8K)


def _parse(text: str) -> list[Any]:
    """Reads a bare formula as a whole. math-verify would take only the first number out of `2\\pi`."""
    from math_verify import parse

    is_bare = len(text) <= _LONGEST_FORMULA and "$" not in text and "\n" not in text and not _is_prose(text)
    # It finds a number in prose only between spaces, which Chinese does not have.
    text = f"${text.rstrip('.')}$" if is_bare else UNSPACED.sub(r" \g<0> ", text)
    return parse(text, parsing_timeout=_timeout(), fallback_mode="no_fallback")


_parse_reference = functools.lru_cache(maxsize=4096)(_parse)


def _is_prose(text: str) -> bool:
    return bool(
        UNSPACED.search(text) or _PROSE.search(re.sub(r"\\(text|mathrm|begin|end)\{[^}]*\}", "", text))
    )


def _timeout() -> int | None:
    return _SECONDS if signals.can_interrupt() else None  # it sets an alarm, which only the main thread can
