"""Prints the table of decoding speeds, for a real model on the prompts of bench/sft32.json."""

import json
import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmark.decoding import compare
from commands import print_table
from gpu.job import DEVICE

NEW_TOKENS, BATCH, SAMPLES = 64, 16, 8

folder, name, dtype = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)
rows = json.loads(Path(folder, "bench", "sft32.json").read_bytes())
chats = [[{"role": "user", "content": f"{row['instruction']}\n{row['input']}".strip()}] for row in rows]
prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
works = {
    f"{len(prompts)} prompts": [prompts],
    f"{SAMPLES} samples a prompt": [prompts[start : start + 2] * SAMPLES for start in (0, 2)],
    "one prompt": [[prompt] for prompt in prompts[4:7]],
}
model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(DEVICE)
print_table(dict(compare(model, works, [tokenizer.eos_token_id], NEW_TOKENS, BATCH)))
