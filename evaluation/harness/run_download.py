"""Saves a model in the one type that every tool then loads, and counts its parameters."""

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

from harness.flops import count_parameters
from harness.job import receive_job, write_result
from harness.shapes import HYBRID

job = receive_job()
name = job.flags["model_name_or_path"]
dtype = "bfloat16" if job.flags["bf16"] else "float32"
tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct" if name == "hybrid" else name)
if name == "hybrid":
    set_seed(0)
    config = AutoConfig.for_model(**HYBRID, eos_token_id=tokenizer.eos_token_id)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
else:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
model.save_pretrained(job.folder)
tokenizer.save_pretrained(job.folder)
write_result(count_parameters(model))
