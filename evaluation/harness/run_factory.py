"""Times LLaMA-Factory on one workload."""

import datasets
from llamafactory.train.tuner import run_exp

from harness.clock import Clock
from harness.device import HAS_GPU
from harness.job import LORA_RANK, new_output_dir, receive_job, write_result


def columns(sequence: dict, prefix: str = "") -> dict:
    return {
        f"{prefix}input_ids": sequence["input_ids"],
        f"{prefix}attention_mask": [1] * len(sequence["input_ids"]),
        f"{prefix}labels": sequence["labels"],
    }


job = receive_job()
clock, flags, sequences = Clock(job), job.flags, job.sequences()
rows = list(map(columns, sequences))
if flags["stage"] == "rm":
    media = dict.fromkeys(("images", "videos", "audios"))
    pairs = zip(sequences[::2], sequences[1::2], strict=True)
    rows = [columns(chosen, "chosen_") | columns(rejected, "rejected_") | media for chosen, rejected in pairs]
tokenized = new_output_dir()
datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(tokenized)

shared = ("model_name_or_path", "quantization_bit", "finetuning_type")
settings = {
    **{name: flags[name] for name in shared if name in flags},
    # Its pt stage would make labels of its own. Given ours, its sft stage does the same work.
    "stage": "rm" if flags["stage"] == "rm" else "sft",
    "do_train": True,
    "lora_rank": LORA_RANK,
    "template": "default",
    "dataset": "tokenized",
    "tokenized_path": tokenized,
    "overwrite_output_dir": True,
    "use_cpu": not HAS_GPU,
}
run_exp(settings | job.training_arguments(), callbacks=[clock])
write_result(clock.result())
