"""Forks four ranks, which spares each its imports. They split single passes, and then run `worker.py`."""

import json
import multiprocessing
import os
import runpy
import socket
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
from torch import distributed

import llmtune.stages.online  # noqa: F401
from llmtune.data.examples import Example, TokenSequence
from llmtune.distributed.mesh import mesh
from llmtune.distributed.precision import Precision
from llmtune.errors import UsageError
from llmtune.models.placement import Placement
from llmtune.models.probe import choose_paths
from llmtune.models.wrapper import ModelWrapper
from llmtune.runs.report.html_report import RunReport
from llmtune.training.memory.savings import Savings
from llmtune.training.splitting import split_sequences
from llmtune.training.trainer import Trainer
from tiny import make_model

RANKS = 4
TEXT = list(range(10, 60))
# Two sequences share a prefix, 49 tokens do not divide by four, and only the longest passes position 24.
FOREST = [
    TokenSequence.labelled(TEXT[:26], 5),
    TokenSequence.labelled(TEXT[:12] + TEXT[30:40], 9),
    TokenSequence.labelled(TEXT[37:], 11),
]
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "factor": 4.0,
    "original_max_position_embeddings": 24,
}
PASSES = {
    "fewer key heads than ranks": {},
    "heads that do not divide": {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
    "groups that straddle ranks": {"num_attention_heads": 12, "num_key_value_heads": 6, "hidden_size": 48},
    "fewer heads than ranks": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "fewer tokens than ranks": {"sequences": [TokenSequence.labelled(TEXT[:2])]},
    "sliding window": {"family": "mistral"},
    "soft-caps": {"family": "gemma2"},
    "sinks": {"family": "gpt_oss", "num_attention_heads": 6, "num_key_value_heads": 2},
    "latent attention": {"family": "deepseek_v3", "v_head_dim": 4},
    "learned positions": {"family": "gpt2"},
    "longrope": {
        "rope_parameters": LONGROPE,
        "sequences": [TokenSequence.labelled(TEXT[:end]) for end in (24, 25)],
    },
    "checkpointing": {"checkpoints": True},
    "router loss": {"family": "qwen3_moe", "router_weight": 1.0, "checkpoints": True},
}


def sequence_loss(logprobs, entropy):
    """It is no sum over tokens, so no rank could compute a part of it alone."""
    return logprobs.mean().square() - entropy.mean() * logprobs[-1]


def stock_loss(lm, sequence):
    ids, mask = torch.tensor(sequence.ids), torch.tensor(sequence.loss_mask[1:])
    logprobs = lm(input_ids=ids[None], use_cache=False).logits[0, :-1][mask].log_softmax(1)
    entropy = -(logprobs.exp() * logprobs).sum(1)
    return sequence_loss(logprobs.gather(1, ids[1:][mask, None])[:, 0], entropy)


def wrap(lm, **options):
    placement = Placement(torch.device("cpu"), Precision(torch.float32, torch.float32))
    return ModelWrapper(lm, placement, choose_paths(lm, placement, TEXT), **options)


def gradient_of(loss, lm):
    lm.zero_grad()
    loss.backward()
    return torch.cat([weight.grad.flatten() for weight in lm.parameters() if weight.grad is not None])


def compare_pass(sequences=FOREST, checkpoints=False, router_weight=0.0, **architecture):
    """Returns the errors against stock transformers, which reads one sequence at a time."""
    dropouts = ("resid_pdrop", "embd_pdrop", "attn_pdrop") if architecture.get("family") == "gpt2" else ()
    lm = make_model(**architecture | dict.fromkeys(dropouts, 0.0))
    model = wrap(lm, router_weight=router_weight).train()
    examples = [Example(index, [sequence]) for index, sequence in enumerate(sequences)]
    expected = sum(stock_loss(lm, sequence) for sequence in sequences)
    for sequence in sequences if router_weight else ():
        stock = lm(input_ids=torch.tensor([sequence.ids]), output_router_logits=True)
        expected = expected + router_weight * stock.aux_loss
    expected_gradient = gradient_of(expected, lm)

    split_sequences(model, [], TEXT)
    if checkpoints:
        Savings(model.config.num_hidden_layers, offloads=True, tile_tokens=4).apply(model, (), lm.device, {})
    with model.train().fast_paths():
        output, counts = model(batch := model.collate(examples)), [example.targets for example in examples]
        parts = output.logprobs.split(counts), output.entropy.split(counts)
        loss = sum(map(sequence_loss, *parts)) + output.router_loss(examples, [1] * len(examples))
        gradient = gradient_of(loss, lm)
    distributed.all_reduce(gradient)
    return {
        "tokens": [batch.input_ids.numel(), sum(batch.plan.query_lengths)],
        "loss": abs(loss / expected - 1).item(),
        "gradient": ((gradient / RANKS - expected_gradient).norm() / expected_gradient.norm()).item(),
    }


def refusal_of(model):
    try:
        split_sequences(model, [], TEXT)
    except UsageError as error:
        return str(error)


def unfit_models():
    """Each passes the checks of its config, and would give other results if it were split."""
    mixing = wrap(make_model())
    mixing.lm.model.norm.register_forward_hook(lambda _, __, states: states + states.roll(1, 1))
    padded, frozen = wrap(make_model()), wrap(make_model())
    padded.paths = replace(padded.paths, kernels=())
    split_sequences(wrap(make_model()), [padded, frozen], TEXT)
    return {
        "mixing": refusal_of(mixing),
        "padded": refusal_of(padded),
        "frozen": [model.sequence_axis.size for model in (padded, frozen)],
    }


def run_rank(rank, port):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": RANKS, "LOCAL_WORLD_SIZE": RANKS}
    os.environ |= {name: str(value) for name, value in ranks.items()}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    distributed.init_process_group("gloo")
    with mesh.with_sequence_axis(RANKS):
        results = {name: compare_pass(**options) for name, options in PASSES.items()} | unfit_models()

    results["splits"] = splits = {}

    def train(trainer, train=Trainer.train):
        """Notes into how many parts each of the run's passes is split, with or without gradients."""
        sizes = splits[Path(trainer.args.output_dir).name] = []

        def run(model, batch, *arguments, run=ModelWrapper._run, **keywords):
            sizes.append(batch.split.axis.size if batch.split else 1)
            return run(model, batch, *arguments, **keywords)

        with patch.object(ModelWrapper, "_run", run):
            return train(trainer)

    with patch.object(Trainer, "train", train), patch.object(RunReport, "_render", lambda *_: ""):
        runpy.run_module("worker", run_name="__main__")
    Path(sys.argv[1]).with_name(f"passes.rank{rank}.json").write_text(json.dumps(results))
    mesh.barrier()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    if "deepspeed" in Path(sys.argv[1]).read_text():
        os.environ["DS_ACCELERATOR"] = "cpu"
        import deepspeed  # noqa: F401
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=run_rank, args=(rank, port)) for rank in range(RANKS)]
    for process in processes:
        process.start()
    for process in processes:  # a rank that fails closes its sockets, and the others then fail too
        process.join()
    sys.exit(any(process.exitcode for process in processes))
