def token_sum(completion_ids: list[list[int]], **_: object) -> list[float]:
    """A reward that costs nothing, and hardly ever ties."""
    return [sum(ids) % 1000 / 1000 for ids in completion_ids]
