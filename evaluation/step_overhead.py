"""Times what a training step costs the host beside its passes and its update, which a GPU has to wait for.

    python evaluation/step_overhead.py

The model has the 32 layers and the modules of Llama 3.1 8B with LoRA, but is so narrow that it loads at once.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import TrainerCallback

import llmtune
from gpu import inputs
from gpu.works import SIZES, Size, Work
from llmtune.distributed.engine import Engine
from llmtune.models.scorer import Scorer

STEPS = 30


class Overhead(TrainerCallback):
    """Takes the whole step, less the time inside the methods that are `excluded`."""

    def __init__(self) -> None:
        self.seconds, self.excluded_seconds, self.ended = [], 0.0, time.perf_counter()

    def excluded(self, method: Callable) -> Callable:
        def timed(*arguments: object) -> object:
            began, result = time.perf_counter(), method(*arguments)
            self.excluded_seconds += time.perf_counter() - began
            return result

        return timed

    def on_step_end(self, *_: object, model, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self.ended - self.excluded_seconds)
        self.modules = len(list(model.modules()))
        self.excluded_seconds, self.ended = 0.0, time.perf_counter()


overhead, size = Overhead(), Size({"large": SIZES["tiny"].models["large"] | {"num_hidden_layers": 32}}, 8)
for kind, name in ((Scorer, "forward"), (Engine, "backward"), (Engine, "clip"), (Engine, "update")):
    setattr(kind, name, overhead.excluded(getattr(kind, name)))
torch.set_num_threads(1)
with tempfile.TemporaryDirectory() as folder:
    llmtune.train(
        model_name_or_path=inputs.model_folder(Path(folder), size, "large"),
        dataset=inputs.records(Work("sft", "large", 8 * STEPS, []), size, 1)[0],
        output_dir=Path(folder, "run"),
        per_device_train_batch_size=1,
        num_train_epochs=1,
        logging_steps=STEPS,
        callbacks=[overhead],
    )
print(f"A step costs {1e3 * statistics.median(overhead.seconds):.1f} ms, with {overhead.modules:,} modules.")
