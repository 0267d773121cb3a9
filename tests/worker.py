"""Trains each job in a JSON file, causes the mishap that it names, and notes what really ran."""

import gc
import json
import multiprocessing
import os
import signal
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, save_fsdp_model, save_fsdp_optimizer
from torch import distributed
from torch.distributed.tensor import DTensor
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import TrainerCallback

import llmtune
import llmtune.stages.online
import llmtune.training.run
from llmtune.core import digests
from llmtune.distributed import sharding
from llmtune.generation import sampling
from llmtune.runs.report import charts
from llmtune.training.checkpoint import fsdp_state
from reference import blank_charts, sample_as_released

RANK = int(os.environ.get("RANK", 0))
# What FSDP sums gradients with, under its newer and its older name.
REDUCE = next(
    name for name in ("reduce_scatter_single", "reduce_scatter_tensor") if hasattr(distributed, name)
)


class Watch(TrainerCallback):
    def __init__(self, mishaps):
        self.mishaps, self.is_training, self.copies = mishaps, False, []
        self.seen = {"wrappers": [], "sharded_on_loading": False, "steps": [], "most_gathered": 0.0}

    def on_train_begin(self, args, state, control, model, optimizer, **_):
        self.is_training, self.model, inner = True, model, optimizer.optimizer
        self.seen["optimizer"] = type(inner).__name__
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        self.seen["dtensors"] = all(isinstance(weight, DTensor) for weight in weights)
        self.seen["share_of_weights"] = sum(sharding.local_shard(weight).numel() for weight in weights) / sum(
            map(sharding.size_of, weights)
        )
        self.seen["divides_gradients"] = getattr(inner, "partition_gradients", None)
        self.seen["offloads"] = bool(
            getattr(inner, "cpu_offload", getattr(inner, "offload_optimizer", False))
        )

    def on_step_end(self, args, state, control, **_):
        step, mishaps = state.global_step, self.mishaps
        self.seen["steps"].append(step)
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        self.seen["gradient_buffers"] = len({gradient.untyped_storage().data_ptr() for gradient in gradients})
        if step == mishaps.get("crash_at"):
            raise ConnectionAbortedError
        if step == mishaps.get("kill_at"):
            os.kill(os.getpid(), signal.SIGKILL)
        if step == mishaps.get("terminate_last_rank_at") and args.world_size == RANK + 1:
            os.kill(os.getpid(), signal.SIGTERM)

    def before_module(self, module, inputs):
        name, limit = type(module).__name__, self.mishaps.get("tokens_that_fit", [None] * (RANK + 1))[RANK]
        if name in ("DistributedDataParallel", "DeepSpeedEngine") and name not in self.seen["wrappers"]:
            self.seen["wrappers"].append(name)
        if name.endswith("MLP") and self.is_training and torch.is_grad_enabled():
            self.seen["layers_trained"] = self.seen.get("layers_trained", 0) + 1
        if name.endswith(("MLP", "MoeBlock")) and not self.is_training:
            self.seen["sharded_on_loading"] |= any(map(sharding.is_sharded, module.parameters()))
        elif name.endswith("MLP") and not torch.is_grad_enabled():
            layers = [weight for name, weight in self.trained.named_parameters() if ".layers." in name]
            share = sum(weight.is_contiguous() and weight.numel() > 0 for weight in layers) / len(layers)
            self.seen["most_gathered"] = max(self.seen["most_gathered"], share)
            self.seen["tokens_scored"] = self.seen.get("tokens_scored", 0) + inputs[0].shape[1]
        elif name.endswith("MLP") and limit and inputs[0].shape[1] > limit:
            torch.empty(2**60, dtype=torch.uint8)

    def load_model(self, plan, load=llmtune.training.run.load_model):
        model = load(plan)
        self.trained = model.lm  # callbacks get the engine's tree of modules, which evaluation does not use
        return model

    def full_copy(self, weight, full_copy=sharding._full_copy):
        """Counts the whole weights that are alive at once while a model is saved."""
        self.copies.append(StorageWeakRef((full := full_copy(weight)).untyped_storage()))
        alive = sum(not storage.expired() for storage in self.copies)
        self.seen["most_copied"] = max(self.seen.get("most_copied", 0), alive)
        return full

    def reduce(self, output, input, reduce=getattr(distributed, REDUCE), **options):  # noqa: B008
        self.seen["reduced_in"] = sorted({str(input.dtype), *self.seen.get("reduced_in", [])})
        self.seen["reductions"] = self.seen.get("reductions", 0) + 1
        return reduce(output, input, **options)

    def hash_file(self, path, hash_file=digests._of_file):
        self.seen["hashed"] = [*self.seen.get("hashed", []), path.name]
        return hash_file(path)

    def save(self, content, path, *others, save=torch.save, **options):
        save(content, path, *others, **options)
        if str(name := getattr(path, "name", "")).endswith(
            f"-{self.mishaps.get('kill_saving')}/optimizer.pt"
        ):
            os.truncate(name, Path(name).stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)


def saving_as_version_1(kind):
    """Under FSDP, that format left the weights' shards and the optimizer to accelerate."""

    def save(engine, folder):
        accelerator, plugin = (
            engine.accelerator,
            FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind),
        )
        save_fsdp_model(plugin, accelerator, engine.model, str(folder), adapter_only=True)
        save_fsdp_optimizer(plugin, accelerator, engine.optimizer, engine.model, str(folder))
        return {}

    return patch.object(fsdp_state, "save", save)


def train(job):
    watch = Watch(job.pop("mishaps", {}))
    torch.save = watch.save
    sampler = sample_as_released if watch.mishaps.get("samples_as_released") else sampling.sample_tokens
    with (
        patch.object(
            torch.nn.functional, "linear", torch.nn.functional.linear
        ),  # ZeRO-3 leaves its own there
        torch.nn.modules.module.register_module_forward_pre_hook(watch.before_module),
        patch.object(distributed, REDUCE, watch.reduce) if job.get("fsdp") else nullcontext(),
        patch.object(llmtune.training.run, "load_model", watch.load_model),
        patch.object(sharding, "_full_copy", watch.full_copy),
        patch.dict(os.environ, watch.mishaps.get("environment", {})),
        patch("llmtune.training.memory.budget._FEWEST_TILE_TOKENS", 8),
        patch.object(digests, "_of_file", watch.hash_file),
        patch.object(sampling, "sample_tokens", sampler),
        saving_as_version_1(kind) if (kind := watch.mishaps.get("saves_as_version_1")) else nullcontext(),
    ):
        try:
            llmtune.train(callbacks=[watch], **job)
        except (llmtune.UsageError, ConnectionAbortedError, SystemExit) as error:
            watch.seen["error"] = f"{type(error).__name__}: {error}"
    Path(f"{job['output_dir']}.rank{RANK}.json").write_text(json.dumps(watch.seen))


def train_in_a_fork(job):
    """It can be killed, and does not have to import everything again."""
    child = multiprocessing.get_context("fork").Process(target=train, args=[job])
    child.start()
    child.join()
    left = [path.name for path in Path(job["output_dir"]).glob("checkpoint-*")]
    with Path(f"{job['output_dir']}.exits").open("a") as file:
        print(json.dumps([child.exitcode, left]), file=file)


gc.freeze()  # this and the next are as in conftest.py
charts.as_svg = blank_charts
for job in json.loads(Path(sys.argv[1]).read_text()):
    (train if "RANK" in os.environ else train_in_a_fork)(job)
