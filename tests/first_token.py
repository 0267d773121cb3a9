"""A reward function in a file, for runs that a worker process starts."""


def reward(completion_ids):
    return [ids[0] % 7 for ids in completion_ids]
