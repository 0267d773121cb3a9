"""Prints the medians of the results, and llmtune's ratios to the best of its peers."""

import statistics
from collections import defaultdict

_COLUMNS = {
    "training": ("training, s", "{:.1f}"),
    "whole": ("whole command, s", "{:.1f}"),
    "start": ("to the first step, s", "{:.1f}"),
    "peak": ("peak GB", "{:.2f}"),
    "loss": ("last loss", "{:.4f}"),
    "share": ("share of the rate", "{:.0%}"),
}


def show(results: list[dict], rate: float) -> None:
    runs = defaultdict(lambda: defaultdict(list))
    for result in results:
        runs[result["work"]][result["contender"]] += [] if result.get("failed") else [result]
    print(f"| work | contender | runs | {' | '.join(title for title, _ in _COLUMNS.values())} |")
    print("|---" * (len(_COLUMNS) + 3) + "|")
    ratios = []
    for work, contenders in runs.items():
        medians = {name: _medians(own, rate) for name, own in contenders.items() if own}
        for name, own in contenders.items():
            cells = [
                form.format(medians[name][key]) if own else "failed" for key, (_, form) in _COLUMNS.items()
            ]
            print(f"| {work} | {name} | {len(own)} | {' | '.join(cells)} |")
        if (ours := medians.pop("llmtune, defaults", None)) and medians:
            best = min(medians, key=lambda name: medians[name]["training"])
            speed = medians[best]["training"] / ours["training"]
            memory = ours["peak"] / min(each["peak"] for each in medians.values())
            ratios.append(
                f"{work}: {speed:.2f} times as fast as {best}; {memory:.2f} of any peer's least memory."
            )
    print("", f"The machine's rate is {rate / 1e9:.0f} GFLOP/s.", *ratios, sep="\n")


def _medians(runs: list[dict], rate: float) -> dict[str, float]:
    shares = [run | {"share": run["operations"] / run["training"] / rate} for run in runs]
    return {key: statistics.median(run[key] for run in shares) for key in _COLUMNS}
