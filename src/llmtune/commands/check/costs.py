"""Collects what a run will cost in memory, disk and time as plain data, and puts it into words."""

import json
import shlex
from typing import Any

import torch

from llmtune.commands.check.advice import CHANGES_RESULT, Advice, advise
from llmtune.commands.check.estimate import Estimate
from llmtune.commands.check.timing import run_seconds, step_work
from llmtune.core.gpus import MOST_GPUS, RATES_OF_OTHERS, Gpus
from llmtune.errors import UsageError
from llmtune.training.memory.trace import Tracer

_TRY_GPUS = "Try LoRA, 4 bits or a lower --cutoff_len, or ask about other GPUs with --gpus 8xH100."


def cost_findings(tracer: Tracer, estimate: Estimate, gpus: Gpus | None) -> dict[str, Any]:
    """Times and advice need GPUs: those of `--gpus`, or else this machine's."""
    deployment, (tokens, savings) = estimate.deployment, estimate.budget
    gpus = gpus or _gpus_here(estimate)
    findings: dict[str, Any] = {
        "gpus": gpus and str(gpus),
        "share_saved_by_sharing": estimate.micro_batches.share_saved,
        "tokens_per_row": tokens,
        "largest_row_tokens": estimate.micro_batches.largest_tokens,
        "activation_checkpointing": savings.checkpointed_layers > 0,
        "checkpointed_layers": savings.checkpointed_layers,
        "savings": savings.describe(tracer.layers),
        "memory": {
            "estimate_bytes": estimate.peak,
            "available_bytes": deployment.capacity,
            "fits": estimate.fits,
            "counts_activations": not tracer.has_failed,
            "parts": estimate.parts,
            "host_bytes": estimate.host_bytes,
        },
        "disk": estimate.disk,
    }
    if gpus:
        findings["step"] = step_work(estimate)._asdict()
        findings["calculated_seconds"] = list(run_seconds(estimate, gpus.gpu))
    if gpus and not estimate.fits:
        findings["advice"] = _advice_findings(advise(tracer, estimate, gpus.gpu), gpus, tracer.layers)
    elif not estimate.fits:
        findings["advice"] = {"text": _TRY_GPUS}
    return findings | {"costs": _other_costs_in_words(findings)}


def costs_in_words(findings: dict[str, Any]) -> dict[str, str]:
    memory = findings["memory"]
    parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in memory["parts"].items())
    where = f"on each GPU of {findings['gpus']}" if findings["gpus"] else "here"
    verdict = "fits" if memory["counts_activations"] else "unknown, because the activations are missing"
    verdict = verdict if memory["fits"] else "does NOT fit"
    needed, available = memory["estimate_bytes"] / 1e9, memory["available_bytes"] / 1e9
    lines = {"memory": f"{verdict}: about {needed:.1f} GB of the {available:.1f} {where} ({parts})"}
    lines |= findings["costs"]
    if measured := findings.get("trial"):
        lines["trial"] = (
            f"{_size(measured['peak_bytes'])} at most; the largest took {measured['seconds']:.1f} s"
        )
    if "advice" in findings:
        lines["what fits"] = findings["advice"]["text"]
    return lines


def _other_costs_in_words(findings: dict[str, Any]) -> dict[str, str]:
    disk = findings["disk"]
    lines = {
        "micro-batch": "; ".join([f"up to {findings['largest_row_tokens']:,} tokens", *findings["savings"]]),
        "disk": f"{_size(disk['model_bytes'])} for the result, {_size(disk['checkpoint_bytes'])} for each "
        f"checkpoint, and {_size(disk['export_bytes'])} for an export",
    }
    if step := findings.get("step"):
        traffic = f"{_size(step['traffic_bytes'])} of traffic" if step["traffic_bytes"] else "no traffic"
        lines["host memory"] = f"about {_size(findings['memory']['host_bytes'])} on each node"
        lines["step"] = f"{step['flops'] / 1e12:,.1f} TFLOP and {traffic} for each GPU"
        lines["time"] = f"{_span(findings['calculated_seconds'])} of training (calculated, not measured)"
    return lines


def _gpus_here(estimate: Estimate) -> Gpus | None:
    deployment = estimate.deployment
    if deployment.device.type != "cuda":
        return None
    try:
        gpu = Gpus.parse(torch.cuda.get_device_name(deployment.device).removesuffix(" HBM3")).gpu
    except UsageError:
        gpu = RATES_OF_OTHERS._replace(name=f"{deployment.capacity / 1e9:.0f}GB")
    return Gpus(deployment.processes, gpu)


def _advice_findings(advice: Advice | None, gpus: Gpus, layers: int) -> dict[str, Any]:
    if advice is None:
        return {"text": f"No set-up fits on up to {MOST_GPUS:,} such GPUs. Lower --cutoff_len."}
    estimate, flags = advice
    count, seconds = estimate.deployment.processes, list(run_seconds(estimate, gpus.gpu))
    changes = [name for name in flags if name in CHANGES_RESULT]
    added = " ".join(_as_flag(name, value) for name, value in flags.items() if value is not None)
    removed = " and ".join(f"--{name}" for name, value in flags.items() if value is None)
    manner = " and ".join(filter(None, [added and f"with {added}", removed and f"without {removed}"]))
    text = (
        "It fits"
        if count == gpus.count
        else f"Nothing fits on {gpus}. It fits on {gpus._replace(count=count)}"
    )
    text = f"{text} {manner}".strip() + f", in {_size(estimate.peak)} and {_span(seconds)}."
    if savings := estimate.budget.savings.describe(layers):
        text += f" llmtune then turns on {', and '.join(savings)}."
    text += "".join(f" --{name} CHANGES the result." for name in changes)
    return {
        "text": text,
        "gpus": count,
        "flags": flags,
        "changes_result": changes,
        "estimate_bytes": estimate.peak,
        "calculated_seconds": seconds,
    }


def _as_flag(name: str, value: Any) -> str:
    return f"--{name}" if value is True else f"--{name} {shlex.quote(json.dumps(value))}"


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"


def _span(seconds: list[float]) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    name, unit = next(((name, unit) for name, unit in units if seconds[1] >= 2 * unit), ("seconds", 1))
    return " to ".join(f"{float(f'{bound / unit:.2g}'):,g}" for bound in seconds) + f" {name}"
