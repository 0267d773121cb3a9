"""A reward function takes the batch's lists by keyword, and returns a number for each completion."""


def brevity(completions: list[str], **others) -> list[float]:
    """Highest for an answer of eight words."""
    return [-abs(len(completion.split()) - 8) for completion in completions]
