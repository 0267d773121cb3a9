import tempfile

import datasets
from llamafactory.train.tuner import run_exp

from benchmark.measuring import RANK, Job


def columns(line: dict, prefix: str = "") -> dict:
    own = {
        "input_ids": line["input_ids"],
        "attention_mask": [1] * len(line["input_ids"]),
        "labels": line["labels"],
    }
    return {prefix + name: values for name, values in own.items()}


job = Job()
flags, lines = job.flags, job.lines()
rows = list(map(columns, lines))
if flags["stage"] == "rm":
    media = dict.fromkeys(("images", "videos", "audios"))
    pairs = zip(lines[::2], lines[1::2], strict=True)
    rows = [columns(better, "chosen_") | columns(worse, "rejected_") | media for better, worse in pairs]
settings = {name: flags[name] for name in ("model_name_or_path", "quantization_bit") if name in flags}
settings |= {"finetuning_type": "full"} if job.is_full else {"finetuning_type": "lora", "lora_rank": RANK}
# Its pt stage would make labels of its own. Given ours, its sft stage does the same work.
settings |= {"stage": "rm" if flags["stage"] == "rm" else "sft", "do_train": True, "template": "default"}

with tempfile.TemporaryDirectory() as folder:
    datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(folder)
    data = {"dataset": "given", "tokenized_path": folder, "overwrite_output_dir": True}
    run_exp(settings | data | job.arguments(), callbacks=[job])
