"""Labelling a crawl from a few labelled rows or the classes' names, so that a fast model can learn from it.

1. Each text gets features: the crawl's topics and, for a sample, a pretrained encoder's states.
2. A ridge regression on the labelled rows, and the encoder's scores for the names, give first labels.
3. Self-training refits the regression on the surest of its own labels.
4. An n-gram model carries those labels to the rest of the crawl.

The features depend on no label, so the labels can be cross-validated, and more labels need no more encoding.
"""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse
from sklearn.cluster import KMeans
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd

from cnewscls.errors import InputError
from cnewscls.evaluation.metrics import measure, named
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress
from cnewscls.settings.training import TrainSettings
from cnewscls.task import Task
from cnewscls.text.ngrams import Hashing, NgramModel, term_weights
from cnewscls.text.rows import excerpts
from cnewscls.training.calibration import fit_mix
from cnewscls.training.corpus import Corpus
from cnewscls.training.recipe import Recipe, make_recipe
from cnewscls.training.splits import FEW_LABELS, Splits, folds
from cnewscls.training.svm import Problem

if TYPE_CHECKING:
    from cnewscls.training.prompting import PromptedEncoder

logger = logging.getLogger(__name__)

FEWEST_CRAWL_ROWS = 20
UNSEEN_ROWS = 1000  # of the crawl, a tenth at most, which the student is validated on
FOLDS = 5
LABELLED_WEIGHT = 3.0  # against a row that the teacher labelled

RANDOM_TOKENS = 320_000  # encoded of the crawl's random rows
CHOSEN_SHARE = 0.6  # as many again of short texts, from those on which n-grams and the encoder would differ
STATE_DIMENSIONS = 256
TOPICS, TOPIC_CHARS, TOPIC_NGRAMS, TOPIC_ENTRIES = 300, 600, 60_000, 5_000_000
TOPIC_WEIGHT = 0.7  # against the encoder's states

ROUNDS = 4
SURE_SHARE = 0.8  # of each class's rows, which self-training learns from
KEPT_SHARE = 0.95  # of each class's rows, which the student learns from
SEED_SHARE = 0.3  # the labelled rows together count this much, against all self-labelled ones
ANCHOR, NAMES_ANCHOR = 0.5, 0.15  # how much of the first scores each round keeps, which stops it drifting
TOPICS_ANCHOR, TOPICS_SURE_SHARE = 0.35, 0.9  # with topics alone, only the n-gram rounds leave any row out
NGRAM_WEIGHT = 0.5


def teach(
    settings: TrainSettings,
    splits: Splits,
    own_rows: int,
    crawl: Corpus,
    encoder: "PromptedEncoder | None",
    progress: Progress,
) -> tuple[Splits, Corpus, dict[str, Any]]:
    """The first `own_rows` of the training rows are the user's; the others are a base model's.

    Returns the splits with the crawl in them, a part of the crawl that is held out, and any scores.
    """
    seeds = _seed_rows(splits, own_rows)
    known = np.logical_or.reduce(
        [crawl.shared_with(part) for part in (splits.train, splits.val, splits.test or splits.val)]
    )
    if np.count_nonzero(~known) < FEWEST_CRAWL_ROWS:
        raise InputError(
            f"{settings.unlabelled[0]} has {np.count_nonzero(~known)} texts that are not labelled rows, "
            f"and {FEWEST_CRAWL_ROWS} are the least to learn from. Pass a larger crawl."
        )
    teacher = Teacher.build(settings, splits.task, splits.train.take(seeds), crawl, known, encoder, progress)
    progress("Labelling the crawl", None)
    taught, unseen = teacher.label(np.arange(len(seeds)))
    logger.info("The teacher labelled %d rows of the crawl.", len(taught) + len(unseen))
    train = dataclasses.replace(splits.train, facts=splits.train.facts.copy())
    train.facts["weight"][seeds] = np.maximum(train.weights[seeds], LABELLED_WEIGHT)
    splits, metrics = dataclasses.replace(splits, train=train), {}
    if not splits.val:
        soft_targets = splits.task.encode(unseen.labels)
        if len(seeds) >= FOLDS:
            metrics["validation"], soft_targets = _cross_validate(
                settings, teacher, splits, seeds, unseen, progress
            )
        splits = dataclasses.replace(splits, val=unseen, soft_targets=soft_targets)
    splits = splits.with_rows(taught)
    return dataclasses.replace(splits, train=Corpus.join([splits.train, unseen])), unseen, metrics


def _seed_rows(splits: Splits, own_rows: int) -> np.ndarray:
    """Those that the teacher learns from. Many old rows would outvote the corrections of a new feed."""
    rows = splits.rows[splits.rows < own_rows]
    corrected = rows[splits.train.weights[rows] > 1]
    return corrected if len(corrected) and own_rows >= FEW_LABELS else rows


def _cross_validate(
    settings: TrainSettings,
    teacher: "Teacher",
    splits: Splits,
    seeds: np.ndarray,
    unseen: Corpus,
    progress: Progress,
) -> tuple[dict[str, Any], np.ndarray]:
    """The scores of n-gram students that never saw a row's label, and their probabilities for `unseen`."""
    task, labelled = splits.task, splits.train.take(seeds)
    targets = task.encode(labelled.labels)
    fold, logits = folds(targets, labelled.digests, FOLDS, settings.seed), np.empty(targets.shape, np.float32)

    def run(held: int) -> np.ndarray:
        rows = Corpus.join(
            [
                splits.train.take(np.setdiff1d(splits.rows, seeds[fold == held])),
                teacher.label(np.flatnonzero(fold != held))[0],
            ]
        )
        problem = Problem.of(
            rows.texts, task.encode(rows.labels), rows.weights, teacher.recipe, settings.seed
        )
        student = problem.fit(np.arange(len(rows)))
        logits[fold == held] = student.score(labelled.texts, np.flatnonzero(fold == held))[0]
        return student.score(unseen.texts)[0]

    others = []
    progress("Cross-validating", 0)
    with ThreadPoolExecutor(min(FOLDS, usable_cores())) as pool:
        for found in pool.map(run, range(FOLDS)):
            others.append(found)
            progress("Cross-validating", len(others) / FOLDS)
    mix = fit_mix(task, [logits], targets)
    metrics = measure(labelled.labels, task.probabilities(mix(logits)), task)
    logger.info("Cross-validated accuracy: %.4f on %d rows.", metrics["accuracy"], len(labelled))
    return metrics | {"cross_validation": {"folds": FOLDS}}, task.probabilities(mix(np.mean(others, axis=0)))


@dataclass(frozen=True)
class Teacher:
    """Its rows are the labelled ones and then the crawl. With several labels, its last class is "none"."""

    task: Task
    recipe: Recipe
    rows: Corpus
    targets: np.ndarray  # of the labelled rows
    usable: np.ndarray  # the crawl's rows that may be learnt from
    unseen: np.ndarray
    read: np.ndarray  # the rows that have features, in order
    features: np.ndarray
    name_scores: np.ndarray | None
    declared: np.ndarray  # the classes that the user named, which need no labelled row
    encoded: bool

    @classmethod
    def build(
        cls,
        settings: TrainSettings,
        task: Task,
        labelled: Corpus,
        crawl: Corpus,
        known: np.ndarray,
        encoder: "PromptedEncoder | None",
        progress: Progress,
    ) -> "Teacher":
        """`known` marks the crawl's rows that are labelled rows too."""
        rows, targets = Corpus.join([labelled, crawl]), task.encode(labelled.labels)
        recipe = make_recipe(
            TrainSettings(arch="ngram", multi_label=task.multi_label), crawl, len(task.labels)
        )
        if task.multi_label:
            targets = np.column_stack([targets, ~targets.any(axis=1)])
        usable = np.concatenate([np.zeros(len(labelled), np.bool_), ~known])
        unseen = np.flatnonzero(usable)[: min(UNSEEN_ROWS, np.count_nonzero(usable) // 10)]
        usable[unseen] = False
        progress("Finding the crawl's topics", None)
        read, features, scores = np.arange(len(rows)), _topics(rows, len(labelled)), None
        if encoder:
            budget = settings.teacher_tokens or RANDOM_TOKENS
            read, states = _encode(encoder, labelled, crawl, recipe, budget, len(task.labels), progress)
            unseen = unseen[np.isin(unseen, read)]
            features = np.hstack([_reduced(states), TOPIC_WEIGHT * features[read]])
            if encoder.predicts_words:
                names = [settings.label_names.get(label, label) for label in task.labels]
                scores = encoder.name_scores(states, names + [""] * task.multi_label)
                scores = _standardised(
                    scores - scores.mean(axis=0)
                )  # some words are likely whatever the text
        declared = np.array(
            [label in settings.label_names for label in task.labels] + [False] * task.multi_label
        )
        return cls(
            task, recipe, rows, targets, usable, unseen, read, features, scores, declared, bool(encoder)
        )

    def label(self, seeds: np.ndarray) -> tuple[Corpus, Corpus]:
        """The crawl's usable and unseen rows, labelled with the help of these labelled rows alone."""
        possible = self.targets[seeds].any(axis=0) | (self.declared & (self.name_scores is not None))
        run = Labelling(self, seeds, possible)
        scores = run.scores()
        # From topics alone, an unsure row is still worth learning from, unless it may lack a second label.
        share = KEPT_SHARE if self.encoded else SURE_SHARE if self.task.multi_label else 1
        chosen, sure = run.decide(scores), run.surest(scores, share)
        labels = named(self.task.labels, chosen[:, : len(self.task.labels)])
        taught, unseen = np.flatnonzero(self.usable & sure), self.unseen
        return Corpus.of(self.rows.texts.take(taught), labels[taught]), Corpus.of(
            self.rows.texts.take(unseen), labels[unseen]
        )


@dataclass(frozen=True)
class Labelling:
    """One labelling of a teacher's rows. Scores are [rows, classes], standardised so that they add up."""

    teacher: Teacher
    seeds: np.ndarray
    possible: np.ndarray  # the classes that there is a labelled row or a name for

    def scores(self) -> np.ndarray:
        teacher, read = self.teacher, self.teacher.read
        first = scores = self._first_scores()
        anchor, share = TOPICS_ANCHOR, 1.0
        if teacher.encoded:
            anchor, share = ANCHOR if len(self.seeds) else NAMES_ANCHOR, SURE_SHARE
        for _ in range(ROUNDS):
            scores = self._regression(self.decide(scores), self.surest(scores, share) & teacher.usable[read])
            scores += anchor * first
        if teacher.encoded:
            spread = self._ngram_scores(scores, teacher.usable[read], np.arange(len(teacher.rows)))
            spread[read] = _standardised(scores) + NGRAM_WEIGHT * spread[read]
            return spread
        # With topics alone, n-grams add what the topics miss. Each half of the crawl labels the other.
        for _ in range(2):
            sure, crossed = self.surest(scores, TOPICS_SURE_SHARE) & teacher.usable, np.empty_like(scores)
            for half in (read % 2 == 0, read % 2 == 1):
                crossed[half] = self._ngram_scores(scores, sure & ~half, read[half])
            scores = crossed + anchor * first
        return scores

    def decide(self, scores: np.ndarray) -> np.ndarray:
        """With several labels, those close enough to the best for rows to have as many as the labelled do."""
        scores = np.where(self.possible, scores, -np.inf)
        chosen = np.eye(len(self.possible), dtype=np.bool_)[scores.argmax(axis=1)]
        if self.teacher.task.multi_label and len(self.seeds):
            closeness = np.where(
                chosen | chosen[:, -1:], -np.inf, scores - 0.5 * scores.max(axis=1, keepdims=True)
            )
            extra = round((self.teacher.targets[self.seeds].sum(axis=1).mean() - 1) * len(scores))
            chosen |= closeness > np.partition(closeness.ravel(), -extra - 1)[-extra - 1]
        return chosen

    def surest(self, scores: np.ndarray, share: float) -> np.ndarray:
        """This share of each class's rows, so that an easy class does not swallow a hard one."""
        best = np.where(self.possible, scores, -np.inf).argmax(axis=1)
        margin = scores.max(axis=1) - np.where(self.decide(scores), scores.min(), scores).max(axis=1)
        sure = np.zeros(len(scores), np.bool_)
        for place in np.unique(best):
            rows = np.flatnonzero(best == place)
            sure[rows[np.argsort(-margin[rows], kind="stable")[: int(np.ceil(share * len(rows)))]]] = True
        return sure

    def _first_scores(self) -> np.ndarray:
        teacher, names = self.teacher, self.teacher.name_scores
        if not len(self.seeds):
            assert names is not None
            return names
        none = np.zeros(len(teacher.read), np.bool_)
        blank = np.zeros((len(none), len(self.possible)), np.float32)
        rows_a_class = len(self.seeds) / np.count_nonzero(self.possible)
        trust = NGRAM_WEIGHT * (min(1, rows_a_class / 200) if teacher.encoded and teacher.recipe.short else 1)
        scores = self._regression(blank, none) + trust * self._ngram_scores(blank, none, teacher.read)
        if names is not None:
            scores = _standardised(scores + 2 / (rows_a_class + 1) * names)
            scores = np.where(teacher.targets[self.seeds].any(axis=0) | ~self.possible, scores, names)
        return _standardised(scores)

    def _regression(self, chosen: np.ndarray, sure: np.ndarray) -> np.ndarray:
        """Ridge regression on the labelled rows, and on the `sure` ones with their `chosen` labels."""
        teacher = self.teacher
        places = np.flatnonzero(np.isin(teacher.read, self.seeds))
        targets, weights = chosen.astype(np.float32), sure.astype(np.float32)
        targets[places] = teacher.targets[teacher.read[places]]
        weights[places] = max(1, SEED_SHARE * sure.sum() / max(len(places), 1))
        rows = np.flatnonzero(weights)
        inputs, targets, weights = teacher.features[rows], targets[rows], weights[rows]
        centre, shares = weights @ inputs / weights.sum(), weights @ targets / weights.sum()
        inputs -= centre
        weighted = inputs.T * weights
        solution = np.linalg.solve(
            weighted @ inputs + np.eye(len(centre), dtype=np.float32), weighted @ (targets - shares)
        )
        return _standardised(teacher.features @ solution - centre @ solution + shares)

    def _ngram_scores(self, scores: np.ndarray, sure: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """For the `wanted` rows, from an SVM on the labelled rows and the `sure` ones among those read."""
        teacher = self.teacher
        targets, weights = (
            np.zeros((len(teacher.rows), len(self.possible)), np.bool_),
            np.ones(len(teacher.rows)),
        )
        targets[teacher.read] = self.decide(scores)
        targets[self.seeds], weights[self.seeds] = teacher.targets[self.seeds], LABELLED_WEIGHT
        weights *= 1 if teacher.encoded else 1 / LABELLED_WEIGHT  # noisier labels want a smoother fit
        problem = Problem.of(teacher.rows.texts, targets, weights, teacher.recipe, seed=0)
        model: NgramModel = problem.fit(np.union1d(self.seeds, teacher.read[sure]))
        return _standardised(model.score(teacher.rows.texts, wanted)[0])


def _standardised(scores: np.ndarray) -> np.ndarray:
    scores = scores - scores.mean(axis=1, keepdims=True)
    return scores / max(float(scores.std()), 1e-9)


def _topics(rows: Corpus, first: int) -> np.ndarray:
    """Latent semantic analysis of character n-grams, fitted on the rows from `first` on."""

    def counts(chosen: np.ndarray) -> sparse.csr_array:
        buckets, weights = term_weights(excerpts(rows.texts, chosen, TOPIC_CHARS, 0)[0], Hashing(20, 0))
        return sparse.csr_array((weights.values, buckets.values, buckets.offsets), (len(chosen), 1 << 20))

    entries = np.minimum(rows.sizes[first:] / 1.5, 1.5 * TOPIC_CHARS).cumsum()
    sample = counts(first + np.flatnonzero(entries <= TOPIC_ENTRIES))
    documents = np.bincount(sample.indices, minlength=sample.shape[1])
    kept = np.sort(
        np.argsort(-documents, kind="stable")[: np.clip(np.count_nonzero(documents > 2), 50, TOPIC_NGRAMS)]
    )
    weighting = TfidfTransformer().fit(sample[:, kept])
    size = min(TOPICS, len(kept), sample.shape[0] // 4)
    topics = randomized_svd(weighting.transform(sample[:, kept]), size, n_iter=2, random_state=0)[2].T
    topics = np.ascontiguousarray(topics, np.float32)
    parts = np.array_split(np.arange(len(rows)), len(rows) // 4000 + 1)
    return normalize(np.concatenate([weighting.transform(counts(part)[:, kept]) @ topics for part in parts]))


def _encode(
    encoder: "PromptedEncoder",
    labelled: Corpus,
    crawl: Corpus,
    recipe: Recipe,
    budget: int,
    classes: int,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the labelled rows and then the crawl's are encoded, in order, and their states."""
    own = encoder.within(labelled.texts, np.argsort(labelled.digests), max(budget, RANDOM_TOKENS) // 2)
    random = encoder.within(crawl.texts, np.arange(len(crawl)), budget)
    states = encoder.states([*own.values(), *random.values()], progress)
    chosen = {}
    if recipe.short and 4 * FEWEST_CRAWL_ROWS < len(random) < len(crawl):
        order = _hardest_first(crawl, _reduced(states[len(own) :]), recipe, classes)
        chosen = encoder.within(crawl.texts, order, round(CHOSEN_SHARE * budget))
        states = np.concatenate([states, encoder.states(list(chosen.values()), progress)])
    read = np.array([*own, *(len(labelled) + row for row in (*random, *chosen))])
    return np.sort(read), states[np.argsort(read)]


def _hardest_first(crawl: Corpus, features: np.ndarray, recipe: Recipe, classes: int) -> np.ndarray:
    """The rows after the encoded ones, by how unsure n-grams are of the encoder's cluster for them."""
    count, done = min(max(classes, 8), 30), len(features)
    targets = np.zeros((len(crawl), count), np.bool_)
    targets[np.arange(done), KMeans(count, n_init=2, random_state=0).fit_predict(features[:, :64])] = True
    model = Problem.of(crawl.texts, targets, crawl.weights, recipe, seed=0).fit(np.arange(done))
    scores = np.sort(model.score(crawl.texts, np.arange(done, len(crawl)))[0], axis=1)
    return done + np.argsort(scores[:, -1] - scores[:, -2], kind="stable")


def _reduced(states: np.ndarray) -> np.ndarray:
    """The masks' mean state beside the text's, standardised, on their principal components."""
    joined = np.hstack([states[:, :-1].mean(axis=1, dtype=np.float32), states[:, -1]])
    joined -= joined.mean(axis=0)
    joined /= np.maximum(joined.std(axis=0), 1e-6)
    left, sizes, _ = randomized_svd(joined, min(STATE_DIMENSIONS, *joined.shape), n_iter=3, random_state=0)
    return normalize(left * sizes)
