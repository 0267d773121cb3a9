"""Times the web app in Chromium, on a folder with many runs, a long log and a long data file.

    python evaluation/ui_speed.py RUN

RUN is any finished sft run. Its settings and results are copied, and its model tokenizes the data.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, expect, sync_playwright

RUNS, STEPS, RECORDS, REPEATS = 200, 100_000, 100_000, 3


def fill(folder: Path, run: Path) -> None:
    for number in range(RUNS):
        (copy := folder / f"runs/{number:03}").mkdir(parents=True)
        for name in ("llmtune.yaml", "metrics.jsonl", "train_results.json"):
            shutil.copy(run / name, copy)
    noise, names = random.Random(0), ("loss", "accuracy", "grad_norm", "learning_rate", "tokens_per_second")
    with (folder / "runs/000/metrics.jsonl").open("w") as file:
        for step in range(1, STEPS + 1):
            entry = {"status": "training", "step": step, "max_steps": STEPS}
            print(json.dumps(entry | {name: noise.random() for name in names}), file=file)
    with (folder / "long.jsonl").open("w") as file:
        for number in range(RECORDS):
            record = {"prompt": f"What is {number} plus {number}?", "completion": f"It is {2 * number}."}
            print(json.dumps(record), file=file)
    (folder / ".llmtune_ui").mkdir()
    (folder / ".llmtune_ui/draft.yaml").write_text(json.dumps({"model_name_or_path": str(run)}))


def measure(browser: Browser, folder: Path, seconds: dict[str, list[float]]) -> None:
    @contextmanager
    def timed(what: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        seconds[what].append(time.monotonic() - began)

    page, words = browser.new_page(), [sys.executable, "-m", "llmtune", "ui", folder, "--port", "0"]
    variables = os.environ | {"HF_DATASETS_CACHE": str(folder / ".cache")}
    with timed("the app prints its link"):
        app = subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=variables)
        link = [app.stdout.readline(), app.stdout.readline()][1].strip()
    url = link.partition("/?")[0]
    try:
        for when in ("just after the start", "again"):
            with timed(f"{RUNS} runs are listed, {when}"):
                page.goto(link)
                expect(page.get_by_text(f"of {RUNS}")).to_be_visible()
        for when in ("at first", "again"):
            with timed(f"the curves of {STEPS:,} steps are drawn, {when}"):
                page.goto(f"{url}/run?name=runs/000")
                expect(page.locator("figure svg").first).to_be_visible()
        page.goto(f"{url}/data")
        with timed(f"the first example of {RECORDS:,} records is shown"):
            page.get_by_label("Data", exact=True).fill("long.jsonl")
            page.keyboard.press("Enter")
            expect(page.locator(".sample mark")).to_contain_text("It is 0.")
        with timed("all of them are checked, after that"):
            expect(page.get_by_text(f"of {RECORDS:,}")).to_be_visible()
        with timed("the last one is shown"):
            page.get_by_label("Example", exact=True).fill(str(RECORDS))
            expect(page.locator(".sample mark")).to_contain_text(f"It is {2 * RECORDS - 2}.")
    finally:
        page.close()
        app.terminate()
        app.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    run, seconds = parser.parse_args().run.resolve(), defaultdict(list)
    expect.set_options(timeout=600_000)
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), chromium_sandbox=os.geteuid() != 0
        )
        for _ in range(REPEATS):
            with tempfile.TemporaryDirectory() as folder:
                fill(Path(folder), run)
                measure(browser, Path(folder), seconds)
    print("| until | seconds |\n|---|---|")
    for what, times in seconds.items():
        print(f"| {what} | {statistics.median(times):.1f} |")


if __name__ == "__main__":
    main()
