"""Measures LoRA on the experts of a few layers of Qwen3-30B-A3B's shape, beside stock peft.

    python evaluation/experts.py

llmtune trains one step to make each model, and stock peft loads the same adapter. Both then run in one plain
loop, in bf16 with AdamW, so only the experts' code differs. The memory that LoRA adds is its weights, their
gradients, Adam's state and all that is saved for the backward pass, less the same with frozen experts.
"""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import AutoPeftModelForCausalLM

import llmtune
from harness.commands import print_table
from harness.device import DEVICE, HAS_GPU
from harness.synthetic import save_model

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
VOCABULARY_PER_LAYER = 3168  # so that lm_head has its real share of the work


def expert_bytes(model: torch.nn.Module) -> int:
    weights = [weight for name, weight in model.named_parameters() if name.endswith("_proj")]
    scales = [weight.quant_state.absmax for weight in weights if hasattr(weight, "quant_state")]
    return sum(tensor.nbytes for tensor in weights + scales)


def measure(model: torch.nn.Module, ids: torch.Tensor, steps: int) -> dict[str, float]:
    """Returns the first step's loss and memory, and the median time of the steps after it."""
    model.set_requires_grad("default", True)
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    optimizer, saved = torch.optim.AdamW(trained, 1e-4, fused=True), {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def step() -> tuple[float, float]:
        began = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(DEVICE.type, torch.bfloat16):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        return loss.item(), time.perf_counter() - began

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss, _ = step()
    for weight in model.parameters():
        saved.pop(weight.untyped_storage().data_ptr(), None)
    state = [
        tensor for weight in trained for tensor in (weight, weight.grad, *optimizer.state[weight].values())
    ]
    return {
        "loss": loss,
        "step, s": statistics.median(step()[1] for _ in range(steps)),
        "memory": sum(tensor.nbytes for tensor in state) + sum(saved.values()),
        "experts": expert_bytes(model),
    }


def main(args: argparse.Namespace, scratch: Path) -> None:
    shape = QWEN3_30B | {"num_hidden_layers": args.layers, "vocab_size": args.layers * VOCABULARY_PER_LAYER}
    base, rows = save_model(args.model or scratch / "base", shape), {}
    ids = torch.randint(shape["vocab_size"], (1, args.tokens), device=DEVICE)
    for bits in args.bits:
        for rank in (0, *args.ranks):
            run = scratch / f"{bits}-{rank}"
            model = llmtune.train(
                model_name_or_path=base,
                dataset=[{"prompt": "w5", "completion": "w6"}],
                output_dir=run,
                cache_dir=scratch,
                max_steps=1,
                bf16=True,
                use_cpu=not HAS_GPU,
                activation_checkpointing=False,
                quantization_bit=4 if bits == 4 else 0,
                lora_expert_rank=rank,
            ).model
            found = {"llmtune": measure(model, ids, args.steps)}
            del model
            gc.collect()
            if not rank:
                frozen = found["llmtune"]["memory"]
            elif bits == 16:  # peft cannot adapt 4-bit experts
                options = {"device_map": DEVICE, "use_kernels": False}
                found["peft"] = measure(
                    AutoPeftModelForCausalLM.from_pretrained(run, **options), ids, args.steps
                )
            for tool, row in found.items():
                added, experts = row.pop("memory") - frozen, row.pop("experts")
                shares = {"added, MB": added / 1e6, "% of the experts": 100 * added / experts}
                rows[f"{bits} bits, rank {rank}, {tool}"] = row | shares
                print(tool, row | shares, flush=True)
    print_table(rows, digits=4)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", type=Path, help="a folder that keeps the random model for the next time")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 8], help="on each expert")
    parser.add_argument("--bits", type=int, nargs="+", choices=[16, 4], default=[16, 4])
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
