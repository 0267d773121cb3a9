"""Upgrades a chat of the web app, which was a list of turns that did not record what the models saw."""

from typing import Any


def upgrade_chat(stored: Any) -> Any:
    if not isinstance(stored, list):
        return stored
    turns, is_prompt_known = [], True
    for number, turn in enumerate(stored, 1):
        texts, chosen = turn["replies"], turn["chosen"]
        ends = zip(texts, turn["is_whole"], strict=True)
        added = {
            "id": str(number),
            "replies": [{"text": text, "is_whole": is_whole} for text, is_whole in ends],
            "continued": chosen or texts[0] if number < len(stored) else None,
            "is_prompt_known": is_prompt_known,
        }
        turns.append(turn | added)
        # Nothing says whether the choice came before the later turns or after them.
        is_prompt_known = is_prompt_known and chosen in (None, texts[0])
    return {"turns": turns}
