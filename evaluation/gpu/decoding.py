"""Times decoding on the small model. Some of its tokens stop a completion, so that their lengths differ."""

import torch
from transformers import AutoModelForCausalLM

from benchmark.decoding import compare
from gpu import inputs
from gpu.job import DEVICE, HAS_GPU, Job
from gpu.works import Work

_BATCH, _SAMPLES, _NEW_TOKENS, _MEAN_TOKENS, _ROUNDS = 64, 8, 256, 128, 3

job = Job()
size, batch = job.size, job.size.scaled(_BATCH)
model = AutoModelForCausalLM.from_pretrained(
    inputs.model_folder(job.folder, size, "small"), dtype=torch.bfloat16 if HAS_GPU else torch.float32
).to(DEVICE)
stops = list(range(inputs.END, model.config.vocab_size, size.scaled(_MEAN_TOKENS)))
rounds = inputs.records(Work("grpo", "small", 3 * _BATCH, []), size, 3 * _ROUNDS)
prompts = [[inputs.prompt_ids(record) for record in each] for each in rounds]
works = {  # no round repeats a prompt, which a peer could have kept
    "one prompt": [each[batch : batch + 1] for each in prompts[0::3]],
    "groups": [each[:: 3 * _SAMPLES] * _SAMPLES for each in prompts[1::3]],
    "three batches": prompts[2::3],
}
found = {}
for name, rates in compare(model, works, stops, size.scaled(_NEW_TOKENS), batch):
    found[name] = rates
    job.write(found)
