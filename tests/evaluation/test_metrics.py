import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as reference

from cnewscls.evaluation.metrics import Answers, compare, interval, mcnemar, measure, threshold_for, top_label

LABELS = ["体育", "财经", "科技"]


def answers_of(right, confidence):
    """Rows of one class, answered rightly or not with these confidences."""
    gold = np.full(len(right), "体育")
    return Answers.of(gold, np.where(right, 0, 1), np.array(confidence, np.float32), LABELS)


@pytest.mark.parametrize("classes", [LABELS, LABELS[:2], [*LABELS, "星座"], ["星座"]])
def test_scores_equal_scikit_learns_whichever_classes_the_file_has(classes):
    random = np.random.default_rng(0)
    gold, probabilities = random.choice(classes, 300), random.dirichlet([1, 1, 1], 300).astype(np.float32)
    probabilities[::17] = np.nan
    predicted = np.where(
        np.isnan(probabilities[:, 0]), "none", np.array(LABELS)[probabilities.argmax(axis=1)]
    )

    metrics = json.loads(json.dumps(measure(gold, probabilities, LABELS), allow_nan=False))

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


def test_calibration_error_weighs_each_bins_gap_by_its_rows():
    probabilities = np.array([[1, 0, 0]] * 3 + [[0.55, 0.45, 0]] * 2 + [[np.nan] * 3])
    metrics = measure(np.array(["体育", "体育", "财经", "体育", "体育", "体育"]), probabilities, LABELS)
    assert metrics["ece"] == pytest.approx((3 * (1 / 3) + 2 * 0.45) / 5)
    kept = {part["threshold"]: (part["coverage"], part["accuracy"]) for part in metrics["coverage"]}
    assert (kept[0], kept[0.6]) == ((5 / 6, 4 / 5), (3 / 6, 2 / 3))


def test_a_file_with_no_scored_row_has_zero_accuracy_and_no_nan():
    metrics = measure(np.array(["体育"]), np.full((1, 3), np.nan), LABELS)
    json.dumps(metrics, allow_nan=False)
    assert (metrics["accuracy"], metrics["coverage"][0]["accuracy"]) == (0, None)


@pytest.mark.parametrize(("right", "rows"), [(0, 1), (5, 5), (1597, 1631)])
def test_the_interval_is_wilsons(right, rows):
    assert interval(right, rows) == pytest.approx(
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
    new, old = [1] * fixed + [0] * broken + [1, 0], [0] * fixed + [1] * broken + [1, 0]
    result = compare(answers_of(new, [1] * len(new)), answers_of(old, [1] * len(old)))
    assert (result["fixed"], result["broken"], result["verdict"]) == (fixed, broken, verdict)


def test_models_are_compared_by_label_and_not_by_column():
    gold = np.array(["体育", "财经"])
    new = Answers.of(gold, *top_label(np.eye(2)), ["体育", "财经"])
    old = Answers.of(gold, *top_label(np.eye(3)[[2, 0]]), ["财经", "科技", "体育"])
    result = compare(new, old)
    assert (result["accuracy"], result["fixed"], result["broken"], result["p_value"]) == (1, 0, 0, 1)
