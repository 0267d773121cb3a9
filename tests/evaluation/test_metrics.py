import numpy
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from llmtune.evaluation.items import Item, add_up, intervals
from llmtune.evaluation.text_metrics import CompletionMetrics, summarise

ENGLISH = [
    ("The cat sat on the mat, and slept.", "A cat sat on the red mat and then slept."),
    ("", "Nothing at all."),
    ("It costs $3.50 in Paris", "In Paris it costs $3.50."),
]
CHINESE = [
    ("今天天气很好，我们去公园。", "今天天气不错，我们去公园玩。"),
    ("我用 Python 写代码", "我用Python写程序"),
]


def measure(pairs, pattern=None):
    metrics = CompletionMetrics([reference for _, reference in pairs], pattern)
    return summarise(add_up(metrics.sums(*pair) for pair in pairs))


@pytest.mark.parametrize(("pairs", "tokenize"), [(ENGLISH, "13a"), (CHINESE, "zh")])
def test_bleu_is_sacrebleus_over_the_whole_set(pairs, tokenize):
    completions, references = zip(*pairs, strict=True)
    expected = sacrebleu.corpus_bleu(completions, [references], tokenize=tokenize).score
    assert measure(pairs)["bleu_4"] == pytest.approx(expected) and expected > 5


def test_rouge_in_english_is_rouge_scores_own():
    found = measure(ENGLISH)
    for ours, theirs in {"rouge_1": "rouge1", "rouge_2": "rouge2", "rouge_l": "rougeL"}.items():
        scores = [
            RougeScorer([theirs]).score(reference, completion)[theirs].fmeasure
            for completion, reference in ENGLISH
        ]
        assert found[ours] == pytest.approx(100 * numpy.mean(scores))


def test_rouge_counts_chinese_by_character_and_keeps_other_scripts():
    found = measure([("我爱北京", "我爱上海")])
    assert (found["rouge_1"], found["rouge_2"]) == pytest.approx((50, 100 / 3))
    assert measure([("Привет, мир", "привет друг")])["rouge_1"] == pytest.approx(50)


@pytest.mark.parametrize(
    ("completion", "reference", "pattern", "matches"),
    [
        ("So 9 * 2.\n#### 18", "She makes 18.\n#### 18", None, True),
        ("#### $1,200.00 a day", "#### 1200", None, True),
        ("#### 18.", "#### 18", None, True),
        ("#### 180", "#### 18", None, False),
        ("#### 1/2", "#### 1", None, False),
        ("#### -18", "#### 18", None, False),
        ("It is 18.", "#### 18", None, False),
        ("Either 3 or 18", "18", r"\d+", True),
        ("Answer: b", "Thus, Answer: B", r"Answer: (\w)", True),
        ("<think>Rome?</think> paris.", "Paris", None, True),
        ("#### 1 Start\nHere", "#### 1 Start\nThere", None, False),
    ],
)
def test_exact_match(completion, reference, pattern, matches):
    assert measure([(completion, reference)], pattern)["exact_match"] == matches


def test_an_interval_is_paired_and_agrees_with_a_t_test():
    generator = numpy.random.default_rng(1)
    difficulty = generator.normal(0, 10, 300)
    own, other = (difficulty + generator.normal(mean, 1, 300) for mean in (0.3, 0))
    items = [[Item(str(key), {"x": value}) for key, value in enumerate(side)] for side in (own, other)]
    found = intervals(items[0], items[1][::-1], lambda sums: {"mean": sums["x"] / sums["count"]})
    assert found["mean"] == pytest.approx(tuple(stats.ttest_rel(own, other).confidence_interval()), abs=0.015)


def mean_and_sum(sums):
    return {"mean": sums["x"] / sums["count"], "sum": sums["x"]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 50])
def test_identical_items_give_an_interval_of_no_width(count):
    own, other = ([Item(str(key), {"x": value}) for key in range(count)] for value in (3, 1))
    assert intervals(own, other, mean_and_sum) == {"mean": (2, 2), "sum": (2 * count, 2 * count)}


def test_each_group_has_its_own_interval_which_is_the_same_every_time():
    own = [Item(str(key), {"x": key % 2}, groups=("", "few" if key < 2 else "many")) for key in range(400)]
    other = [Item(item.key, {"x": 0}) for item in own]
    found = intervals(own, other, mean_and_sum)
    assert found["few/mean"] == (0, 1) and found == intervals(own, other, mean_and_sum)
    assert found["many/sum"] == pytest.approx(stats.binom.interval(0.95, 398, 0.5), abs=2)
