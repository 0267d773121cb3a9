"""Stands in for human raters. It labels the pairs and judges the result, and ppo never sees it."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

JUDGE = "cross-encoder/ms-marco-MiniLM-L6-v2"  # trained on whether a passage answers a search query
tokenizer = AutoTokenizer.from_pretrained(JUDGE)
model = AutoModelForSequenceClassification.from_pretrained(JUDGE)


@torch.no_grad()
def relevance(prompts: list[str], completions: list[str], **columns: object) -> list[float]:
    """Returns the log-odds that each completion answers its question."""
    inputs = tokenizer(prompts, completions, padding=True, truncation=True, return_tensors="pt")
    return model(**inputs).logits[:, 0].tolist()
