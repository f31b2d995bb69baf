import json
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from cnewscls.evaluation.comparison import compare
from cnewscls.evaluation.metrics import (
    AGREEMENT,
    TRAINING_FIT,
    Answers,
    class_scores,
    interval,
    mcnemar,
    measure,
)
from cnewscls.evaluation.thresholds import precision_thresholds, recall_thresholds, threshold_for
from cnewscls.task import MultiLabelTask, Task
from tests.conftest import one_each

LABELS = ["体育", "财经", "科技"]
TASK = Task(tuple(LABELS))


def answers_of(right, confidence):
    """Rows of one class, answered rightly or not with these confidences."""
    probabilities = np.eye(3, dtype=np.float32)[np.where(right, 0, 1)] * np.float32(confidence)[:, None]
    return Answers.of(one_each(["体育"] * len(right)), probabilities, TASK)


@pytest.mark.parametrize("classes", [LABELS, LABELS[:2], [*LABELS, "星座"], ["星座"]])
def test_scores_equal_scikit_learns_whichever_classes_the_file_has(classes):
    random = np.random.default_rng(0)
    gold, probabilities = random.choice(classes, 300), random.dirichlet([1, 1, 1], 300).astype(np.float32)
    probabilities[::17] = np.nan
    predicted = np.where(
        np.isnan(probabilities[:, 0]), "none", np.array(LABELS)[probabilities.argmax(axis=1)]
    )

    metrics = json.loads(json.dumps(measure(one_each(gold), probabilities, TASK), allow_nan=False))

    names = list(metrics["per_class"])
    assert (metrics["rows"], metrics["unscored"]) == (300, 18)
    assert metrics["accuracy"] == reference.accuracy_score(gold, predicted)
    assert metrics["macro_f1"] == pytest.approx(
        reference.f1_score(gold, predicted, labels=classes, average="macro")
    )
    expected = reference.precision_recall_fscore_support(gold, predicted, labels=names, zero_division=0)
    for key, values in zip(("precision", "recall", "f1", "support"), expected, strict=True):
        assert [scores[key] for scores in metrics["per_class"].values()] == pytest.approx(values)
    matrix = reference.confusion_matrix(gold, predicted, labels=[*names, "none"])[:-1]
    assert metrics["confusion"]["counts"] == matrix[:, :3].tolist()
    assert metrics["confusion"]["unscored"] == matrix[:, -1].tolist()
    assert metrics["unknown_labels"] == [name for name in classes if name not in LABELS]
    assert metrics["absent_labels"] == [name for name in LABELS if name not in classes]


def test_a_row_of_weight_three_scores_as_three_rows_do_but_tells_less():
    random = np.random.default_rng(0)
    gold, probabilities = random.choice(LABELS, 200), random.dirichlet([1, 1, 1], 200)
    weights = random.integers(1, 9, 200)
    weighted = measure(one_each(gold), probabilities, TASK, weights=weights)
    repeated = measure(one_each(gold.repeat(weights)), probabilities.repeat(weights, axis=0), TASK)

    def shares(metrics):
        classes = metrics["per_class"].values()
        return [
            *(metrics[key] for key in ("accuracy", "macro_f1", "micro_f1", "ece")),
            *(scores[key] for scores in classes for key in ("precision", "recall", "predicted_share")),
            *(kept[key] for kept in metrics["coverage"][:4] for key in ("coverage", "accuracy")),
        ]

    assert shares(weighted) == pytest.approx(shares(repeated))
    plain = measure(one_each(gold), probabilities, TASK)
    assert weighted["rows"] == 200 and weighted["confusion"] == plain["confusion"]
    assert np.ptp(weighted["accuracy_interval"]) > 1.05 * np.ptp(plain["accuracy_interval"])


@pytest.mark.parametrize("name", [AGREEMENT, TRAINING_FIT])
def test_a_score_against_other_labels_than_people_s_is_nowhere_called_accuracy(name):
    task = Task(("体育-足球", "财经-股票"), "-")
    metrics = measure(one_each(task.labels), np.eye(2), task, score_name=name)
    assert metrics[name] == metrics["parent"][name] == 1 and "accuracy" not in json.dumps(metrics)
    assert ("interval" in json.dumps(metrics)) == (name == AGREEMENT)


def test_calibration_error_weighs_each_bins_gap_by_its_rows():
    probabilities = np.array([[1, 0, 0]] * 3 + [[0.55, 0.45, 0]] * 2 + [[np.nan] * 3])
    metrics = measure(one_each(["体育", "体育", "财经", "体育", "体育", "体育"]), probabilities, TASK)
    assert metrics["ece"] == pytest.approx((3 * (1 / 3) + 2 * 0.45) / 5)
    kept = {part["threshold"]: (part["coverage"], part["accuracy"]) for part in metrics["coverage"]}
    assert (kept[0], kept[0.6]) == ((5 / 6, 4 / 5), (3 / 6, 2 / 3))


def test_a_file_with_no_scored_row_has_zero_accuracy_and_no_nan():
    metrics = measure([("体育",)], np.full((1, 3), np.nan), TASK)
    json.dumps(metrics, allow_nan=False)
    assert (metrics["accuracy"], metrics["coverage"][0]["accuracy"]) == (0, None)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (5, 5), (1597, 1631)])
def test_the_interval_is_wilsons(right, rows):
    assert interval(right / rows, rows) == pytest.approx(
        binomtest(right, rows).proportion_ci(method="wilson"), abs=1e-6
    )


def test_the_threshold_is_the_lowest_that_works_though_a_higher_one_fails():
    answers = answers_of([0, 1, 1, 1, 0], [0.99, 0.9, 0.8, 0.7, 0.5])
    kept = threshold_for(answers, 0.75)
    assert (kept["threshold"], kept["rows"], kept["accuracy"]) == (0.5001, 4, 0.75)
    assert threshold_for(answers, 0.6)["threshold"] == 0
    assert threshold_for(answers, 0.8) is None


def test_no_threshold_parts_rows_of_equal_confidence():
    assert threshold_for(answers_of([1, 0], [1, 1]), 0.9) is None


@pytest.mark.parametrize(("fixed", "broken"), [(0, 5), (0, 6), (7, 7), (30, 12), (50_000, 50_700)])
def test_mcnemar_is_the_exact_binomial_test(fixed, broken):
    assert mcnemar(fixed, broken) == pytest.approx(binomtest(fixed, fixed + broken).pvalue)


@pytest.mark.parametrize(
    ("fixed", "broken", "verdict"),
    [(0, 0, "undecided"), (0, 5, "undecided"), (0, 6, "worse"), (6, 0, "better")],
)
def test_only_a_significant_difference_gets_a_verdict(fixed, broken, verdict):
    new, old = [1] * fixed + [0] * broken + [1, 0] * 9, [0] * fixed + [1] * broken + [1, 0] * 9
    result = compare(answers_of(new, [1] * len(new)), answers_of(old, [1] * len(old)))
    assert (result["fixed"], result["broken"], result["verdict"]) == (fixed, broken, verdict)


def test_models_are_compared_by_label_and_not_by_column():
    gold = one_each(["体育", "财经"])
    new = Answers.of(gold, np.eye(2), Task(("体育", "财经")))
    old = Answers.of(gold, np.eye(3)[[2, 0]], Task(("财经", "科技", "体育")))
    result = compare(new, old)
    assert (result["accuracy"], result["fixed"], result["broken"], result["p_value"]) == (1, 0, 0, 1)


def test_a_threshold_that_keeps_almost_nothing_is_not_advised():
    assert threshold_for(answers_of([1, 0], [1, 0.99995]), 0.99) is None
    assert threshold_for(answers_of([1] * 3 + [0] * 30, [0.9] * 3 + [0.6] * 30), 0.99) is None


def test_several_labels_score_as_scikit_learn_does_at_both_levels():
    random, labels = np.random.default_rng(0), ("体育-足球", "体育-篮球", "财经-股票", "科技")
    task, targets = MultiLabelTask(labels, "-", allows_none=True), random.random((300, 4)) < 0.3
    probabilities = (0.3 * targets + 0.7 * random.random((300, 4))).astype(np.float32)
    gold = [tuple(np.array(labels)[row].tolist()) for row in targets]
    metrics = measure(gold, probabilities, task)
    for found, merge in ((metrics, np.eye(4)), (metrics["parent"], np.eye(3)[[0, 0, 1, 2]])):
        true, given = targets @ merge > 0, (probabilities >= 0.5) @ merge > 0
        assert found["accuracy"] == pytest.approx(reference.accuracy_score(true, given))
        for average in ("micro", "macro"):
            assert found[f"{average}_f1"] == pytest.approx(reference.f1_score(true, given, average=average))
    assert list(metrics["parent"]["per_class"]) == ["体育", "财经", "科技"]


def test_answers_with_different_unknown_labels_join():
    parts = [Answers.of([(name,), ("体育",)], np.eye(3)[[1, 0]], TASK) for name in ("星座", "彩票")]
    joined = Answers.join(parts)
    assert [joined.classes[place] for place in joined.gold.indices] == ["星座", "体育", "彩票", "体育"]
    assert joined.right.tolist() == [False, True] * 2


def test_each_labels_threshold_holds_on_other_rows_and_a_hopeless_label_keeps_none():
    random = np.random.default_rng(0)

    def draw():
        best, confidence = random.integers(3, size=9000), random.uniform(0.4, 1, 9000)
        right = random.random(9000) < confidence ** np.array([0.3, 1, 1])[best] * np.array([1, 1, 0.5])[best]
        gold = one_each(np.array(LABELS)[np.where(right, best, best - 1)])
        return Answers.of(gold, np.eye(3)[best] * confidence[:, None], TASK)

    found, other = precision_thresholds(draw(), 0.9), draw()
    assert found["科技"] == {"threshold": 1.0, "rows": 0, "precision": None}
    assert found["体育"]["threshold"] < 0.6 < 0.78 < found["财经"]["threshold"] < 0.88
    for place, label in enumerate(LABELS[:2]):
        kept = (other.best == place) & (other.confidence >= found[label]["threshold"])
        assert interval(other.right[kept].mean(), kept.sum())[1] >= 0.9


def test_a_model_that_is_better_in_all_but_has_lost_a_class_is_worse():
    gold = np.repeat([0, 1, 2], [8, 100, 100])
    old, new = np.where(np.arange(208) < 158, gold, 1), np.maximum(gold, 1)
    result = compare(
        *(Answers.of(one_each(np.array(LABELS)[gold]), np.eye(3)[said], TASK) for said in (new, old))
    )
    assert (result["fixed"], result["broken"], result["verdict"]) == (50, 8, "worse")
    assert result["lost_classes"] == {"体育": {"old_recall": 1, "recall": 0}}


def test_a_threshold_for_recall_lets_a_topic_overtake_the_other_class():
    random, task = np.random.default_rng(0), Task(("体育", "其他"), other="其他")

    def answers(task):
        chance = random.beta(0.5, 3, 4000)
        gold = np.where(random.random(4000) < chance, "体育", "其他")
        return Answers.of(one_each(gold), np.column_stack([chance, 1 - chance]).astype(np.float32), task)

    threshold = recall_thresholds(answers(task), 0.9)["体育"]["threshold"]
    usual, lowered = (
        class_scores(answers(one))["体育"]["recall"]
        for one in (task, replace(task, thresholds=(threshold, 0)))
    )
    assert usual < 0.5 and 0.88 < lowered < 0.95
