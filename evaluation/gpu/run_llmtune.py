"""Times llmtune on one work. Whatever decides its speed and memory is left at the default."""

import torch
from transformers import AutoModelForSequenceClassification

import llmtune
import llmtune.training.run
from gpu import inputs
from gpu.clock import Clock
from gpu.job import HAS_GPU, Job
from gpu.watch import Watch
from gpu.works import RANK

job = Job()
work, size = job.work, job.size
records = size.scaled(work.records)
flags = {
    "stage": work.stage,
    "model": inputs.model_folder(job.folder, size, work.model),
    "per_device_train_batch_size": records,
    "quantization_bit": work.bits,
    "lora_rank": RANK,
    "learning_rate": 1e-5,
    "num_train_epochs": 1,
    "train_sampling_strategy": "sequential",
    "bf16": HAS_GPU,
    "logging_steps": 1,
    "save_strategy": "no",
}
if work.new_tokens:  # trl generates a whole rollout at once, too
    flags |= {
        "max_new_tokens": size.scaled(work.new_tokens),
        "generation_batch_size": records * work.completions,
    }
if work.stage == "grpo":
    flags |= {"num_generations": work.completions, "reward_function": inputs.token_sum}
if work.stage == "ppo":  # trl has no critic that shares the policy's pass
    flags["reward_model"] = inputs.model_folder(
        job.folder, size, work.model, AutoModelForSequenceClassification
    )
    flags |= {"ppo_buffer_size": 1, "ppo_epochs": work.steps, "critic": "separate"}
if HAS_GPU:  # a model that was just built is no part of the peak
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    if work.memory_cap:
        torch.cuda.set_per_process_memory_fraction(work.memory_cap / torch.cuda.mem_get_info()[1])

clock, watch = Clock(job, work.steps, profiles=True), Watch(step=work.warm_rounds * work.steps)
with watch.watching():
    places = {
        "output_dir": job.folder / "run",
        "overwrite_output_dir": True,
        "cache_dir": job.folder / "cache",
    }
    llmtune.train(callbacks=[clock, watch], dataset=clock.records, **flags | places | job.options)
job.write(clock.result() | {"paths": watch.paths, "faults": watch.faults})
