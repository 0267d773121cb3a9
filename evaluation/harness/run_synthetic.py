"""Writes the models, records and ids of a synthetic workload, and counts each round's work."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from harness import synthetic
from harness.commands import write_records
from harness.flops import count_parameters, linear_flops
from harness.job import receive_job, write_result
from harness.shapes import SIZES


def sequences_of(record: dict) -> list[dict]:
    prompt = synthetic.prompt_ids(record)
    return [
        {"input_ids": prompt + completion, "labels": [-100] * len(prompt) + completion}
        for completion in synthetic.completion_ids(record) or [[]]
    ]


def count_work(records: list[dict]) -> dict[str, float]:
    """The operations read each prompt once. Of a rollout, only the generated tokens count as tokens."""
    prompt_tokens = sum(len(synthetic.prompt_ids(record)) for record in records)
    if "max_new_tokens" in flags:
        tokens = targets = len(records) * flags.get("num_generations", 1) * flags["max_new_tokens"]
    else:
        targets = sum(len(ids) for record in records for ids in synthetic.completion_ids(record))
        tokens = targets + prompt_tokens * len(synthetic.completion_ids(records[0]))
    return {"tokens": tokens, "flops": linear_flops(flags, parameters, prompt_tokens + targets, targets)}


job = receive_job()
flags, size, model = job.flags, SIZES[job.options["size"]], job.options["model"]
shape = size.models[model]
synthetic.save_model(Path(flags["model_name_or_path"]), shape)
if "reward_model" in flags:
    synthetic.save_model(Path(flags["reward_model"]), shape, AutoModelForSequenceClassification)
with torch.device("meta"):
    parameters = count_parameters(AutoModelForCausalLM.from_config(synthetic.model_config(shape)))

batch_size = flags["per_device_train_batch_size"]
rounds = synthetic.make_rounds(
    flags["stage"], size, model, batch_size, job.options["rounds"], job.options["length"]
)
records = [record for round_records in rounds for record in round_records]
sequences = [sequence for record in records for sequence in sequences_of(record)]
write_records(Path(flags["dataset"]), records)
write_records(Path(job.folder, "ids.jsonl"), sequences)
write_result({"rounds": list(map(count_work, rounds))})
