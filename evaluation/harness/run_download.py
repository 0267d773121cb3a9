"""Saves a published model in the one type that every tool then loads, and counts its parameters."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.flops import count_parameters
from harness.job import receive_job, write_result

job = receive_job()
name = job.flags["model_name_or_path"]
model = AutoModelForCausalLM.from_pretrained(name, dtype="bfloat16" if job.flags["bf16"] else "float32")
model.save_pretrained(job.folder)
AutoTokenizer.from_pretrained(name).save_pretrained(job.folder)
write_result(count_parameters(model))
