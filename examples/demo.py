"""Tunes a small chat model on examples/data, and shows its answer to a new question before and after."""

import os
from pathlib import Path

import torch
import transformers
import yaml
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import llmtune

QUESTION = "What is the capital of Italy?"


def answer(model, tokenizer) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=40, do_sample=False)
    return tokenizer.decode(output[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    os.chdir(Path(__file__).resolve().parents[1])
    transformers.logging.disable_progress_bar()
    settings = yaml.safe_load(Path("examples/sft_lora.yaml").read_text())
    run = llmtune.train(**settings | {"output_dir": "runs/demo", "overwrite_output_dir": True}).output_dir

    tokenizer = AutoTokenizer.from_pretrained(run)
    model = AutoModelForCausalLM.from_pretrained(settings["model_name_or_path"], dtype=torch.float32)
    print(f"\nQuestion: {QUESTION}\nBefore:   {answer(model, tokenizer)}")
    print(f"After:    {answer(PeftModel.from_pretrained(model, run), tokenizer)}")


if __name__ == "__main__":
    main()
