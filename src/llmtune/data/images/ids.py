"""Gives an image's tokens ids of their own, in place of the placeholder that all images have in common.

Such an id is negative, and holds a hash of the image. Whatever compares ids, such as prefix sharing or the
digest of a data set, therefore tells images apart, and whatever carries ids carries their images too.
"""

from collections.abc import Iterable, Sequence

KEY_BITS = 60


def ids_for(key: int, count: int) -> list[int]:
    """The first id differs from the others, so that two copies of an image can be told from one."""
    return [~(2 * key + 1), *[~(2 * key)] * (count - 1)]


def has_images(ids: Sequence[int]) -> bool:
    return min(ids, default=0) < 0


def keys_in(ids: Iterable[int]) -> list[int]:
    """Lists the key of each image, in order."""
    return [~token // 2 for token in ids if _is_first(token)]


def without_images(ids: Iterable[int]) -> list[int]:
    return [token for token in ids if token >= 0]


def with_placeholder(ids: Iterable[int], placeholder: int) -> list[int]:
    return [placeholder if token < 0 else token for token in ids]


def end_at_most(ids: Sequence[int], length: int) -> int:
    """Returns the last place up to `length` at which the ids can be cut without splitting an image."""
    if not has_images(rest := ids[length:]) or _is_first(next(token for token in rest if token < 0)):
        return length
    return max(index for index in range(length) if _is_first(ids[index]))


def start_at_least(ids: Sequence[int], start: int) -> int:
    """Returns the first such place from `start` on."""
    if end_at_most(ids, start) == start:
        return start
    following = next((index for index in range(start, len(ids)) if _is_first(ids[index])), len(ids))
    return max(index for index in range(following) if ids[index] < 0) + 1


def _is_first(token: int) -> bool:
    return token < 0 and ~token % 2 == 1
