import json
from pathlib import Path

import datasets
import peft
import transformers
import trl

from benchmark.measuring import RANK, Job

job = Job()
name, file = job.flags["model_name_or_path"], Path(job.flags["dataset"])
records = [
    {
        "prompt": [{"role": "user", "content": each["prompt"]}],
        "completion": [{"role": "assistant", "content": each["completion"]}],
        "image": str(file.parent / each["image"]),
    }
    for each in map(json.loads, file.read_text().splitlines())
]
config = trl.SFTConfig(max_length=None, **job.arguments())
transformers.set_seed(config.seed)
trainer = trl.SFTTrainer(
    model=transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=job.dtype),
    args=config,
    train_dataset=datasets.Dataset.from_list(records).cast_column("image", datasets.Image()),
    processing_class=transformers.AutoProcessor.from_pretrained(name, **job.flags["processor_kwargs"]),
    peft_config=peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules=r".*text_model.*_proj"),
    callbacks=[job],
)
trainer.train()
trainer.save_model()
