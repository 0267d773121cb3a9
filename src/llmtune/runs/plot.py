"""The loss curves as a picture."""

import importlib.util
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from llmtune.errors import UsageError

PLOT = "training_loss.png"


def require_plotting() -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot_loss needs its package: pip install matplotlib")


def plot_loss(history: Sequence[Mapping[str, float]], folder: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    names = dict.fromkeys(name for log in history for name in log)
    losses = [name for name in names if re.fullmatch(r"loss|eval.*_loss", name)]
    for name in losses:
        points = {log["step"]: log[name] for log in history if name in log}
        axes.plot(list(points), list(points.values()), marker=".", label=name.replace("$", r"\$"))
        axes.legend()
    axes.set(xlabel="step", ylabel="loss")
    figure.savefig(folder / PLOT, dpi=100)
