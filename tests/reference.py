"""What stock transformers and peft give, for the tests to compare llmtune with."""

import torch
from peft import AutoPeftModelForCausalLM
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = torch.tensor([[0, 2, 50, 61, 72, 300, 310, 3, 2, 90, 91, 1, 320]])


def mean_loss(model, sequences):
    """Each (ids, labels) goes through the model alone, and the mean is over all labels."""
    counts = [sum(label != -100 for label in labels[1:]) for _, labels in sequences]
    total = 0
    for (ids, labels), count in zip(sequences, counts, strict=True):
        ids, labels = (torch.tensor([values], device=model.device) for values in (ids, labels))
        total = total + count * model(input_ids=ids, labels=labels, use_cache=False).loss
    return total / sum(counts)


def load_plain(run, **options):
    is_adapter = (run / "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(run, **options)


@torch.no_grad()
def logits(model):
    return model.eval()(input_ids=PROMPT.to(model.device)).logits.float().cpu()


def assert_same(model, other, atol=1e-4):
    torch.testing.assert_close(logits(model), logits(other), atol=atol, rtol=0)


def saved_weights(run):
    files = sorted(run.glob("*.safetensors"))
    assert files, f"{run} holds no weights"
    return {f"{file.stem}.{name}": weight for file in files for name, weight in load_file(file).items()}


def curve(history, name="loss"):
    return [entry[name] for entry in history if name in entry]


@torch.no_grad()
def answers(lines):
    return [line["prediction"] for line in lines]


def plain_scores(run, chats, **options):
    """A reward run's score for each list of messages, one at a time."""
    # In training mode, which is the same here, bitsandbytes uses no CPU kernel that needs larger layers.
    model, tokenizer = load_plain(run, **options).train(bool(options)), AutoTokenizer.from_pretrained(run)
    head = load_file(run / "value_head.safetensors")["weight"][0]
    inputs = (tokenizer.apply_chat_template(messages, return_tensors="pt") for messages in chats)
    return torch.stack(
        [model(**ids, output_hidden_states=True).hidden_states[-1][0, -1] @ head for ids in inputs]
    )


def plain_answer(model, tokenizer, messages, tokens=8, **options):
    """The text that `generate` gives for one chat."""
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, **{"max_new_tokens": tokens, "do_sample": False} | options)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def adapted(model):
    """The kinds of layer that have a LoRA."""
    return {
        name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, LoraLayer)
    }


def sample_as_released(completions, logits):
    """Earlier releases took the noise from a generator for each completion."""
    uniform = torch.empty_like(logits)
    for row, completion in zip(uniform, completions, strict=True):
        generator = vars(completion).setdefault("generator", torch.Generator().manual_seed(completion.seed))
        row.uniform_(generator=generator)
    return (logits - uniform.log_().neg_().log_()).argmax(1)


def blank_charts(charts):
    """Stands in for `as_svg`, in a test that does not look at the report's charts."""
    return ("",) * len(charts)
