"""These reward functions take a batch's lists by keyword, and return a number for each completion."""

import re


def brevity(completions: list[str], **others) -> list[float]:
    """The reward is highest for a completion of eight words."""
    return [-abs(len(completion.split()) - 8) for completion in completions]


def correct(completions: list[str], answer: list[str], **others) -> list[float]:
    """The reward is 1 if the last number in the completion is the record's answer, and otherwise 0."""
    numbers = [re.findall(r"\d+", completion) for completion in completions]
    return [float(found[-1:] == [wanted]) for found, wanted in zip(numbers, answer, strict=True)]
