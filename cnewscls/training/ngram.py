"""Setting up the n-gram model's fit, and scoring rows by models that never saw them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from cnewscls.settings.machine import usable_cores
from cnewscls.settings.training import TrainSettings
from cnewscls.text.ngrams import Hashing, NgramModel
from cnewscls.training.corpus import Corpus
from cnewscls.training.defaults import Plan, make_plan
from cnewscls.training.linear import LinearProblem

FOLDS = 4


def linear_problem(
    texts: pa.LargeStringArray,
    targets: np.ndarray,
    class_weights: np.ndarray,
    plan: Plan,
    seed: int,
    parent: NgramModel | None = None,
) -> LinearProblem:
    costs = (plan.ngram_cost * class_weights[targets]).astype(np.float32)
    hashing = parent.hashing if parent else Hashing(plan.ngram_bits, plan.ngram_lead)
    return LinearProblem(texts, targets, costs, hashing, len(class_weights), plan.short, parent, seed)


def fold_scores(problem: LinearProblem, rows: np.ndarray) -> np.ndarray:
    """For each of these rows, the scores of a model fitted on the other folds."""
    shuffled = np.random.default_rng(problem.seed).permutation(len(rows))
    fold = np.empty(len(rows), np.int64)
    fold[shuffled[np.argsort(problem.targets[rows][shuffled], kind="stable")]] = np.arange(len(rows)) % FOLDS
    scores = np.empty((len(rows), problem.labels), np.float32)

    def score(held: int) -> None:
        scores[fold == held] = problem.fit(rows[fold != held]).score(problem.texts)[0][rows[fold == held]]

    with ThreadPoolExecutor(min(FOLDS, usable_cores())) as pool:
        list(pool.map(score, range(FOLDS)))
    return scores


def out_of_fold(texts: pa.LargeStringArray, targets: np.ndarray, labels: int, seed: int) -> np.ndarray:
    """Out-of-fold scores with the default settings."""
    plan = make_plan(
        TrainSettings(arch="ngram"), Corpus(texts, targets, np.zeros(len(texts), np.bool_)), labels
    )
    return fold_scores(linear_problem(texts, targets, np.ones(labels), plan, seed), np.arange(len(texts)))
