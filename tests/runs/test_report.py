import math
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import matplotlib
import numpy
import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread
from transformers import TrainerCallback, TrainerState

from llmtune.core.file_names import MANIFEST
from llmtune.runs.report import charts
from llmtune.runs.report.html_report import PairScores, RunReport
from llmtune.runs.store.directory import RunDirectory
from reference import curve
from tiny import PAIRS, chat, read_records, write_records

pytestmark = pytest.mark.report

HOSTILE = '</td><script>alert(1)</script><img src="x">{{ 7*7 }}'


class Page(HTMLParser):
    """Reads a report's text and, for each chart, the points of its series and the labels of its ticks."""

    def __init__(self, run):
        super().__init__()
        self.tags, self.text, self.charts, self.ticks, self.group = set(), "", {}, {}, None
        self.source = (run / "report.html").read_text(encoding="utf-8")
        self.feed(self.source)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags |= {tag, *attributes}
        assert attributes.get("xlink:href", "#").startswith("#")
        if "aria-label" in attributes:
            self.title = attributes["aria-label"]
            self.charts[self.title], self.ticks[self.title] = [], []
        if tag == "path" and self.group == "series":
            points = re.findall(r"[ML] (\S+) (\S+)", attributes["d"])
            self.charts[self.title].append([(float(x), float(y)) for x, y in points])
        self.group = attributes.get("class")

    def handle_data(self, data):
        self.text += data
        if self.lasttag == "text" and data.strip():
            self.ticks[self.title].append(data)


@pytest.fixture
def report(tmp_path):
    """Writes the report of a history that no run made, and reads it."""
    (tmp_path / MANIFEST).write_text("{format_version: 2, stage: sft}")

    def write(history, pairs=()):
        state = TrainerState(log_history=history)
        directory, scores = RunDirectory(tmp_path, overwrite=False, writes=True), PairScores(list(pairs))
        RunReport(directory, state, {}, [], ["loss"], scores).write()
        return Page(tmp_path)

    return write


def test_it_draws_the_logged_curves_and_is_refreshed_at_each_checkpoint(train):
    seen = []

    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            page = Page(Path(args.output_dir))
            seen.append((len(page.charts["loss"][0]), "not finished" in page.text))

    result = train([Reader()], val_size=2, num_train_epochs=2, save_steps=2, hub_token="hf_not_for_readers")
    page, losses = Page(result.output_dir), curve(result.history)
    assert seen == [(2, True), (4, True)] and "not finished" not in page.text
    assert list(page.charts)[:2] == ["loss", "learning rate"]
    training, held_out = page.charts["loss"]
    assert len(held_out) == 2
    heights = [-y for _, y in training]
    assert sorted(range(4), key=heights.__getitem__) == sorted(range(4), key=losses.__getitem__)
    assert "8 examples from 8 records" in page.text and re.search(r"lora_rank\s*8", page.text)
    assert "hf_not_for_readers" not in page.text


def test_a_reward_run_shows_how_its_scores_are_spread(train):
    result = train(stage="rm", dataset=PAIRS, eval_dataset=PAIRS[:3])
    page = Page(result.output_dir)
    assert len(page.charts["scores of the last pairs trained on"]) == 2
    means = re.search(r"held-out pairs at step 2\s*chosen mean (\S+?)rejected mean (\S+)", page.text)
    assert float(means[1]) - float(means[2]) == pytest.approx(result.metrics["eval_margin"], abs=0.01)


def test_ppo_shows_its_completions_and_all_text_stays_text(ppo, tmp_path):
    data = write_records(tmp_path / "<script>.jsonl", [chat(HOSTILE)] * 4)
    run = ppo(dataset=data, output_dir=tmp_path / "<img src=y>", eval_dataset={'"><img>': data}).output_dir
    page = Page(run)
    assert list(page.charts)[:2] == ["reward", "kl"]
    assert page.text.count(HOSTILE) > len(read_records(run / "rollouts.jsonl")) and "<img src=y>" in page.text
    assert not page.tags & {"script", "img", "link", "src", "href"}


@pytest.mark.parametrize(
    "losses",
    [[1 / step for step in range(1, 100_000)], [0.0], [2e-4, 2e-4], [1e-30, math.nan, math.inf, 1e300]],
    ids=["long", "single", "flat", "diverged"],
)
def test_a_curve_stays_small_and_inside_its_picture(losses, report):
    page = report([{"step": step, "loss": loss} for step, loss in enumerate(losses)])
    (points,) = page.charts["loss"]
    assert 1 <= len(points) <= 400 and len(page.source) < 25_000
    assert 'viewBox="0 0 288 144"' in page.source and all(0 <= x <= 288 and 0 <= y <= 144 for x, y in points)
    assert 3 <= len(page.ticks["loss"]) <= 12


def test_a_chart_keeps_nothing_of_those_drawn_before_it(report):
    history = [{"step": step, "loss": 1000 * step, "grad_norm": -step / 8} for step in (1, 2, 3)]
    scores = [[50.0, 49.0], [51.5, 50.5], [51.5, 50.0]]
    together = report(history, scores)
    alone = [report([], scores), report([{"step": s, "grad_norm": -s / 8} for s in (1, 2, 3)])]
    for title, page in zip(("scores of the last pairs trained on", "grad norm"), alone, strict=True):
        assert (together.charts[title], together.ticks[title]) == (page.charts[title], page.ticks[title])


def test_the_summary_of_a_run_is_not_charted(report):
    steps = [{"step": step, "loss": 1.0, "train_runtime": 2.0} for step in (1, 2)]
    page = report([*steps, {"step": 2, "train_loss": 1.0, "total_flos": 9.0}])
    assert list(page.charts) == ["loss"] and len(page.charts["loss"][0]) == 2


@pytest.mark.filterwarnings("error")
def test_names_stay_text_and_the_callers_matplotlib_settings_are_left_alone(report, tmp_path):
    name = r"中文 $\frac$ <b>"
    history = [{"step": step, "loss": 1 / step, f"eval_{name}_loss": step} for step in (1, 2)]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path", "savefig.facecolor": "black"}):
        before = matplotlib.rcParams.copy()
        page = report([*history, {"step": 1, f"eval_{name}_runtime": 1.0}])
        charts.plot_loss(history, tmp_path)
        assert matplotlib.rcParams.copy() == before
    assert f"evaluation {name} 2" in page.text and page.ticks["loss"]
    pixels = imread(tmp_path / charts.PLOT)[..., :3]
    for colour in ("white", *charts.COLOURS[:2]):
        assert numpy.isclose(pixels, to_rgb(colour), atol=0.01).all(axis=-1).sum() > 300


def test_matplotlib_is_needed_only_for_charts_and_its_failure_stops_nothing(report, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert not report([]).charts and not caplog.text
    assert "not finished" in report([{"step": 1, "loss": 1.0}]).text and "has no charts" in caplog.text
