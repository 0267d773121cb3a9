"""Moves a completion's reasoning to the place in which a template expects it."""

from llmtune.data.formats.messages import REASONING_FIELDS, Message


def has_reasoning(message: Message) -> bool:
    return "</think>" in message["content"] or any(map(message.get, REASONING_FIELDS))


def split_reasoning(message: Message) -> tuple[str, str, str]:
    """Returns the reasoning as the inside of a <think> block, the space after the block, and the answer."""
    if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
        return f"\n{reasoning.strip()}\n", "\n\n", message["content"]
    thought, _, rest = message["content"].rpartition("</think>")
    answer = rest.lstrip()
    return thought.lstrip().removeprefix("<think>"), rest.removesuffix(answer), answer


def without_reasoning(message: Message) -> Message:
    stripped = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
    return stripped | {"content": message["content"].rpartition("</think>")[2]}


def moved(message: Message, field: str, reads_block: bool) -> Message:
    """Puts the reasoning in `field`. A <think> block stays where it is if the template reads that too."""
    source_field, content = next(filter(message.get, REASONING_FIELDS), None), message["content"]
    if message["role"] != "assistant" or "untrained" in message or message.get(field):
        return message
    if source_field:
        return {
            field if name == source_field else name: value for name, value in message.items() if name != field
        }
    if content.lstrip().startswith("<think>") and "</think>" in content and not reads_block:
        thought, _, answer = split_reasoning(message)
        return message | {field: thought.strip(), "content": answer}
    return message
