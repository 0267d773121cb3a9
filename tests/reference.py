"""What stock transformers and peft give, for the tests to compare llmtune with."""

import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

PROMPT = torch.tensor([[0, 2, 50, 61, 72, 300, 310, 3, 2, 90, 91, 1, 320]])


def mean_loss(model, sequences):
    """Each (ids, labels) goes through the model alone, and the mean is over all labels."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in sequences]
    total = 0
    for (ids, labels), count in zip(sequences, counts, strict=True):
        ids, labels = (torch.tensor([values], device=model.device) for values in (ids, labels))
        total = total + count * model(input_ids=ids, labels=labels, use_cache=False).loss
    return total / sum(counts)


def load_plain(run):
    is_adapter = (run / "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(run)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=PROMPT.to(model.device)).logits.float().cpu()


def saved_weights(run):
    files = sorted(run.glob("*.safetensors"))
    assert files, f"{run} holds no weights"
    return {f"{file.stem}.{name}": weight for file in files for name, weight in load_file(file).items()}


def curve(history, name="loss"):
    return [entry[name] for entry in history if name in entry]
