import numpy as np
import pyarrow as pa
from scipy import sparse
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from cnewscls.text.ngrams import Hashing, term_weights
from cnewscls.training import linear
from cnewscls.training.calibration import fit_cascade, fit_temperature
from cnewscls.training.ngram import out_of_fold


def arrays(rows):
    return pa.array([text for _, text in rows], pa.large_string()), np.unique(
        [label for label, _ in rows], return_inverse=True
    )[1]


def test_the_fit_is_the_svm_that_scikit_learn_finds(sample_rows):
    texts, targets = arrays(sample_rows)
    targets = targets * 3 + np.arange(len(targets)) // 6 % 3  # 18 labels: more than one vector of lanes
    problem = linear.LinearProblem(
        texts, targets, np.ones(len(texts), np.float32), Hashing(14, 4), 18, True, None, 0
    )
    model = problem.fit(np.arange(len(texts)))
    buckets, weights = term_weights(texts, model.hashing)
    values = weights.values * model.table[buckets.values, 0]
    matrix = normalize(sparse.csr_matrix((values, buckets.values, buckets.offsets), (len(texts), 1 << 14)))
    reference = LinearSVC(C=1, intercept_scaling=linear.BIAS_FEATURE).fit(matrix, targets)
    np.testing.assert_allclose(model.score(texts)[0], reference.decision_function(matrix), atol=0.02)


def test_repeated_ngrams_count_sublinearly():
    weights = term_weights(pa.array(["甲乙甲乙甲"], pa.large_string()), Hashing(20, 0))[1].values
    np.testing.assert_allclose(sorted(weights), 1 + np.log([1, 2, 2, 2, 3]), rtol=1e-6)


def test_an_ngram_of_one_class_outweighs_an_equally_rare_one_of_all_and_new_ones_are_counted():
    texts, targets = arrays([("a", "甲丙"), ("a", "甲"), ("b", "乙丙"), ("b", "乙")] * 10)
    model = linear.LinearProblem(
        texts, targets, np.ones(40, np.float32), Hashing(16, 0), 2, False, None, 0
    ).fit(np.arange(40))
    buckets = term_weights(pa.array(["甲", "丙"], pa.large_string()), model.hashing)[0]
    own, shared = model.table[buckets.values[buckets.offsets[:2]], 0]
    assert own > 3 * shared
    assert model.score(pa.array(["甲丁"], pa.large_string()))[1:] == (4, 2)


def test_new_ngrams_are_noticed_in_a_table_that_training_has_filled(sample_rows):
    texts, targets = arrays(sample_rows)
    costs = np.ones(len(texts), np.float32)
    problem = linear.LinearProblem(texts, targets, costs, Hashing(10, 0), targets.max() + 1, False, None, 0)
    model = problem.fit(np.arange(len(texts)))
    garbled = pa.array([text.encode().decode("gb18030", "ignore") for _, text in sample_rows], texts.type)
    usual, strange = (unknown / read for _, read, unknown in map(model.score, (texts, garbled)))
    assert strange > usual + 0.1


def test_out_of_fold_scores_cannot_know_a_rows_own_label(sample_rows):
    texts, targets = arrays(sample_rows)
    shuffled = np.random.default_rng(0).permutation(targets)
    assert (out_of_fold(texts, targets, 6, 0).argmax(axis=1) == targets).mean() > 0.7
    assert (out_of_fold(texts, shuffled, 6, 0).argmax(axis=1) == shuffled).mean() < 0.3


def noisy(targets, random, signal):
    """Scores whose calibrated form is `signal` times themselves."""
    return np.eye(4)[targets] * signal + random.normal(size=(len(targets), 4))


def test_the_temperature_makes_scores_probabilities():
    random = np.random.default_rng(0)
    targets = random.integers(4, size=5000)
    assert abs(fit_temperature(noisy(targets, random, 2), targets) - 0.5) < 0.03


def test_a_cascade_keeps_to_its_budget_and_closes_on_a_useless_network():
    random = np.random.default_rng(0)
    targets = random.integers(4, size=5000)
    ngram, network, spare = (noisy(targets, random, 2) for _ in range(3))
    useful = fit_cascade(ngram, network, targets, 0.5, spare, 0.1)
    assert 0.08 < useful.report["network_share"] <= 0.1
    assert useful.report["cascade_accuracy"] > useful.report["ngram_accuracy"] + 0.02
    useless = fit_cascade(ngram, np.zeros_like(ngram), targets, 0.5, spare, 0.1)
    assert (useless.pass_below, useless.report["network_share"]) == (0, 0)
