from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import sacrebleu
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats

from llmtune.core.config.stage_options import MetricOptions
from llmtune.core.config.types import METRIC_NAMES
from llmtune.data.encoders.prompts import PromptWithReference, Reference
from llmtune.generation.completion import Completion
from llmtune.rewards.items import Item, add_up, intervals
from llmtune.rewards.metrics.built_in import METRICS, default_metrics

ENGLISH = [
    ("The cat sat on the mat, and slept.", "A cat sat on the red mat and then slept."),
    ("", "Nothing at all."),
    ("It costs $3.50 in Paris", "In Paris it costs $3.50."),
]
CHINESE = [
    ("今天天气很好，我们去公园。", "今天天气不错，我们去公园玩。"),
    ("我用 Python 写代码", "我用Python写程序"),
]


def graded(name, pairs, pattern=None):
    """Returns the metric and its grades, for pairs of a completion and a reference."""
    metric = METRICS[name](MetricOptions(answer_pattern=pattern), None)
    prompts = [PromptWithReference(0, [], [], None, True, {}, reference) for _, reference in pairs]
    metric.fit([prompt.wanted for prompt in prompts])
    made = [Completion(prompt, [], pair[0], True) for prompt, pair in zip(prompts, pairs, strict=True)]
    return metric, metric.grade(made)


def measure(pairs, pattern=None, name="text"):
    metric, grades = graded(name, pairs, pattern)
    return metric.summarise(add_up(grade.sums for grade in grades))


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


def test_the_options_know_every_built_in_metric():
    assert sorted(METRIC_NAMES) == sorted(METRICS)


def test_accuracy_and_macro_f1_are_scikit_learns():
    from sklearn.metrics import accuracy_score, f1_score

    generator, labels = numpy.random.default_rng(0), ["red", "green", "blue", "rare"]
    wanted = generator.choice(labels, 200, p=[0.5, 0.3, 0.17, 0.03]).tolist()
    predictions = [
        reference if generator.random() < 0.6 else str(generator.choice([*labels[:3], "I think so"]))
        for reference in wanted
    ]
    found = measure(
        [(f" {one.upper()}.", other) for one, other in zip(predictions, wanted, strict=True)], name="label"
    )
    f1 = f1_score(wanted, predictions, labels=labels, average="macro")
    assert found == pytest.approx({"accuracy": accuracy_score(wanted, predictions), "macro_f1": f1})


def test_a_label_is_found_by_the_pattern_and_after_reasoning():
    pairs = [("<think>spam?</think>Label: ham", "ham"), ("Label: eggs", "Label: spam")]
    _, grades = graded("label", pairs, r"Label: (\w+)")
    assert [graded.classes["label"] for graded in grades] == [("ham", "ham"), ("spam", "(other)")]


@pytest.mark.parametrize(
    ("completion", "results"),
    [
        ('{"b": {"c": [1.0, true]}, "a": "x"}', (1, 1, 1)),
        ('<think>Hm</think> {"a": "x", "b": {"c": [1, true]}}\n', (1, 1, 1)),
        ('{"a": "X", "b": {"c": [1, true]}}', (0, 1, 0.5)),
        ('{"a": "x", "b": {"c": [1, 1]}}', (0, 1, 0.5)),
        ('{"a": "x", "b": {"c": [1, true]}, "d": 0}', (0, 1, 1)),
        ('{"a": "x"}', (0, 1, 0.5)),
        ('"x"', (0, 1, 0)),
        ('```json\n{"a": "x", "b": {"c": [1, true]}}\n```', (0, 0, 0)),
        ('{"a": "x", "b": NaN}', (0, 0, 0)),
        ('{"a": "x", "b": {"c": [1, true]}', (0, 0, 0)),
        pytest.param("[" * 100_000, (0, 0, 0), id="deep"),
    ],
)
def test_json_is_graded_strictly(completion, results):
    metric, [grade] = graded("json", [(completion, '{"a": "x", "b": {"c": [1, true]}}')])
    assert tuple(grade.sums[key] for key in metric.keys) == results
    assert grade.score == pytest.approx(sum(results) / 3) and bool(grade.failure) != results[0]


def test_a_fields_accuracy_is_over_the_references_that_have_it():
    pairs = [
        ('{"a": 1, "b": null}', '{"a": 1, "b": null}'),
        ('{"a": 2}', '{"a": 1}'),
        ("{}", '{"a": 1, "b": null}'),
    ]
    found = measure(pairs, name="json")
    assert (found["field_accuracy/a"], found["field_accuracy/b"]) == pytest.approx((1 / 3, 1 / 2))


@pytest.mark.parametrize(
    ("completion", "reference", "is_right"),
    [
        ("First 9, so she makes $18.", "9 * 2 = <<9*2=18>>18\n#### 18", True),
        ("18 at first, then 19.", "#### 18", False),
        *((text, "#### 18", True) for text in ("It is 18.", "So 18", "A: 18", "**18**", "答案是18")),
        ("#### 1,200", "#### 1200", True),
        ("So it is $\\boxed{0.5}$.", "\\frac{1}{2}", True),
        ("1/2", "We halve it, which gives $\\boxed{\\frac{1}{2}}$.", True),
        ("2", "2\\pi", False),
        ("$\\boxed{\\pi \\cdot 2}$", "2\\pi", True),
        ("<think>It is 7.</think>I cannot say.", "7", False),
    ],
)
def test_mathematics_is_compared_by_value(completion, reference, is_right):
    assert measure([(completion, reference)], name="math") == {"math_accuracy": is_right}
    with ThreadPoolExecutor(1) as pool:  # where no alarm can be set
        assert (
            pool.submit(measure, [(completion, reference)], name="math").result()["math_accuracy"] == is_right
        )


@pytest.mark.parametrize(
    ("references", "name"),
    [
        (['{"a": 1}', '{"a": 2}', "unknown"], "json"),
        (["card_arrival", "Lost card", "3"], "label"),
        (["好评", "差评"], "label"),
        (["So 9 * 2.\n#### 18", "It is $\\boxed{3}$."], "math"),
        ([reference for _, reference in ENGLISH], "text"),
        ([reference for _, reference in CHINESE[:1]], "text"),
    ],
)
def test_the_default_metric_follows_the_references(references, name):
    assert (
        default_metrics([Reference(text, []) for text in references], MetricOptions(), None)[0].name == name
    )


def test_one_models_interval_agrees_with_the_binomial():
    items = [Item(str(key), {"x": 1} if key % 4 else {}) for key in range(400)]
    found = intervals(items, None, mean_and_sum)
    assert found["sum"] == pytest.approx(stats.binom.interval(0.95, 400, 0.75), abs=2)


def test_an_interval_is_paired_and_agrees_with_a_t_test():
    generator = numpy.random.default_rng(1)
    difficulty = generator.normal(0, 10, 300)
    first, other = (difficulty + generator.normal(mean, 1, 300) for mean in (0.3, 0))
    items = [[Item(str(key), {"x": value}) for key, value in enumerate(side)] for side in (first, other)]
    found = intervals(items[0], items[1][::-1], lambda sums: {"mean": sums["x"] / sums["count"]})
    assert found["mean"] == pytest.approx(
        tuple(stats.ttest_rel(first, other).confidence_interval()), abs=0.015
    )


def mean_and_sum(sums):
    return {"mean": sums["x"] / sums["count"], "sum": sums["x"]}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("count", [1, 2, 50])
def test_identical_items_give_an_interval_of_no_width(count):
    first, other = ([Item(str(key), {"x": value}) for key in range(count)] for value in (3, 1))
    assert intervals(first, other, mean_and_sum) == {"mean": (2, 2), "sum": (2 * count, 2 * count)}


def test_each_group_has_its_own_interval_which_is_the_same_every_time():
    items = [Item(str(key), {"x": key % 2}, groups=("", "few" if key < 2 else "many")) for key in range(400)]
    other = [Item(item.key, {"x": 0}) for item in items]
    found = intervals(items, other, mean_and_sum)
    assert found["few/mean"] == (0, 1) and found == intervals(items, other, mean_and_sum)
    assert found["many/sum"] == pytest.approx(stats.binom.interval(0.95, 398, 0.5), abs=2)


@pytest.mark.parametrize(("completion", "reference"), [("1.10", "1.1"), ("007", "7")])
def test_a_label_that_is_another_numeral_is_wrong(completion, reference):
    assert measure([(completion, reference), (reference, reference)], name="label")["accuracy"] == 0.5


@pytest.mark.parametrize(("text", "other"), [("\U0001f44d", "\U0001f44e"), ("?!", "...")])
def test_rouge_sees_texts_without_words(text, other):
    assert (measure([(text, text)])["rouge_l"], measure([(other, text)])["rouge_l"]) == (100, 0)
