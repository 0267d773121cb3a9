import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from transformers import TrainerCallback

from llmtune.runs import charts
from reference import curve
from tiny import PAIRS, chat, read_records, write_records

HOSTILE = '</td><script>alert(1)</script><img src="x">{{ 7*7 }}'


class Page(HTMLParser):
    def __init__(self, run):
        super().__init__()
        self.tags, self.text, self.charts = set(), "", {}
        self.feed((run / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}
        if tag == "svg":
            self.lines = self.charts[dict(attributes)["aria-label"]] = []
        if tag == "polyline":
            self.lines.append(
                [tuple(map(float, each.split(","))) for each in dict(attributes)["points"].split()]
            )

    def handle_data(self, data):
        self.text += data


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
    assert "8 examples from 8 rows" in page.text and re.search(r"lora_rank\s*8", page.text)
    assert "hf_not_for_readers" not in page.text


def test_a_reward_run_shows_how_its_scores_are_spread(train):
    result = train(stage="rm", dataset=PAIRS, eval_dataset=PAIRS[:3])
    page = Page(result.output_dir)
    assert len(page.charts["scores of the last pairs trained on"]) == 2
    means = re.search(r"held-out pairs at step 2\s*chosen mean (\S+?)rejected mean (\S+)", page.text)
    assert float(means[1]) - float(means[2]) == pytest.approx(result.metrics["eval_margin"], abs=0.01)


def test_ppo_shows_its_answers_and_all_text_stays_text(ppo, tmp_path):
    data = write_records(tmp_path / "<script>.jsonl", [chat(HOSTILE)] * 4)
    run = ppo(dataset=data, output_dir=tmp_path / "<img src=y>", eval_dataset={'"><img>': data}).output_dir
    page = Page(run)
    assert list(page.charts)[:2] == ["reward", "kl"]
    assert page.text.count(HOSTILE) > len(read_records(run / "rollouts.jsonl")) and "<img src=y>" in page.text
    assert not page.tags & {"script", "img", "link", "src", "href"}


def test_a_long_or_flat_curve_stays_small_and_inside_its_picture():
    long = [(step, 1 / step) for step in range(1, 100_000)]
    for points in (long, [(0, 0.0)], [(1, 2e-4), (2, 2e-4)]):
        chart = charts.curves("x", {"line": points})
        assert len(chart.series[0].points) <= 400 and 2 <= len(chart.y_ticks) <= 8
        assert all(0 <= x <= 400 and 0 <= y <= 200 for x, y in chart.series[0].points)
