"""Labelling a crawl from a few labelled rows, old rows or the classes' names, for a fast model to learn from.

`teachers.py` reads the crawl, and `self_training.py` joins that with the labelled rows. This module chooses
the teachers, and measures how far their labels can be believed.
"""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from cnewscls.errors import InputError, without_secrets
from cnewscls.evaluation.metrics import measure, named
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress
from cnewscls.settings.training import TrainSettings
from cnewscls.training.calibration import fit_mix
from cnewscls.training.corpus import Corpus, Origin
from cnewscls.training.self_training import Knowledge, Labelling
from cnewscls.training.splits import FEW_LABELS, Probe, Splits, fair_sample, folds, score_name
from cnewscls.training.svm import Problem
from cnewscls.training.teachers import RANDOM_TOKENS, Encoder, OldRows, Teacher, Topics, without_banners

logger = logging.getLogger(__name__)

FEWEST_CRAWL_ROWS = 20
UNSEEN_ROWS = 1000  # of the crawl, a tenth at most, which the student does not learn from
CHECKED_ROWS = 300  # of the validation rows, which the teacher is calibrated on
FOLDS = 5
FEW_ROWS = 10  # a named class with fewer labelled rows needs its name as a teacher too
AGREEMENT_ROWS = 10  # the teachers' agreement with each other counts as much as this many labelled rows


class Taught(NamedTuple):
    splits: Splits  # with the crawl in them
    unseen: Corpus  # a part of the crawl that the student is validated on
    metrics: dict[str, Any]
    settings: dict[str, Any]  # the encoder that was used


class Checked(NamedTuple):
    """Labelled rows, and the scores that the teacher gave them without knowing their labels."""

    rows: Corpus
    scores: np.ndarray


def teach(
    settings: TrainSettings,
    names: dict[str, str],
    splits: Splits,
    crawl: Corpus,
    progress: Progress,
) -> Taught:
    """`names` has the meaning of each class that the user has named."""
    fresh = _unlabelled_rows(crawl, splits, settings.unlabelled[0])
    seeds, old = _seeds_and_old_rows(splits)
    labelled = splits.train.take(seeds)
    _check_classes(splits)
    # Where corrections are given, the validation rows are old ones, and say little about the crawl.
    checked = splits.val.take(np.argsort(splits.val.digests)[: 0 if len(old) else CHECKED_ROWS])
    rows, first = Corpus.join([labelled, checked, crawl]), len(labelled) + len(checked)

    teachers: list[Teacher] = [
        Topics(),
        *([OldRows(splits.train.take(old), splits.task)] if len(old) else []),
    ]
    used = {}
    if encoded := settings.taught_by_encoder or _needs_names(names, splits):
        teachers.insert(0, encoder := _encoder(settings, names, splits, progress))
        pretrained = encoder.encoder.pretrained
        used = {"encoder": pretrained.name, "encoder_revision": pretrained.revision}
    progress("Reading the crawl", None)
    plain = without_banners(rows)
    evidence = [teacher.read(plain) for teacher in teachers]
    knowledge = Knowledge.of(splits.task, plain, evidence, encoded)

    progress("Labelling the crawl", None)
    usable = np.concatenate([np.zeros(first, np.bool_), fresh])
    candidates = knowledge.read[usable[knowledge.read]]
    unseen, seen = np.array_split(candidates[: 2 * min(UNSEEN_ROWS, max(len(candidates) // 10, 1))], 2)
    usable[unseen] = False
    lesson = Lesson(rows, Labelling(knowledge, np.arange(len(labelled)), usable))
    taught, held = lesson.taught(), lesson.labelled(unseen)
    logger.info("The teacher labelled %d rows of the crawl.", len(taught) + len(held))

    metrics: dict[str, Any] = {}
    tests = Checked(checked, lesson.labelling.scores[len(labelled) : first])
    # Examples of a topic alone cannot show how much else would be taken for it.
    if not checked and not lesson.labelling.lacks_other and fair_sample(labelled).sum() >= FOLDS:
        tests, metrics = _cross_validate(lesson, splits, seeds, settings.seed, progress)
    # A student is surer of the rows that it has learnt, and it will be used on both kinds.
    both = np.concatenate([unseen, seen])
    probe = Probe(rows.take(both), _probabilities(lesson.labelling, tests, both))
    splits = dataclasses.replace(splits, val=splits.val or held, crawl_probe=probe).with_rows(taught)
    return Taught(dataclasses.replace(splits, train=Corpus.join([splits.train, held])), held, metrics, used)


@dataclass(frozen=True)
class Lesson:
    """A labelling, as rows for a student. Their texts are whole, as the student will meet them."""

    rows: Corpus
    labelling: Labelling

    def labelled(self, places: np.ndarray) -> Corpus:
        labels = self.labelling.knowledge.task.labels
        chosen = self.labelling.decide(self.labelling.scores)[places, : len(labels)]
        return Corpus.of(self.rows.texts.take(places), named(labels, chosen), Origin.TEACHER)

    def taught(self) -> Corpus:
        return self.labelled(self.labelling.worth_learning())


def _unlabelled_rows(crawl: Corpus, splits: Splits, path: str) -> np.ndarray:
    """Marks the crawl's texts that are not among the labelled rows."""
    labelled = (splits.train, splits.val, splits.test or splits.val)
    fresh = ~np.logical_or.reduce([crawl.shared_with(part) for part in labelled])
    if fresh.sum() < FEWEST_CRAWL_ROWS:
        raise InputError(
            f"{without_secrets(path)} has {fresh.sum()} texts that are not labelled rows, "
            f"and {FEWEST_CRAWL_ROWS} are the least to learn from. Pass a larger crawl."
        )
    return fresh


def _seeds_and_old_rows(splits: Splits) -> tuple[np.ndarray, np.ndarray]:
    """Many old rows would outvote the corrections of a new feed, so they become a teacher of their own."""
    facts = splits.train.facts[splits.rows]
    old, corrected = facts["inherited"], facts["origin"] == Origin.CORRECTION
    if (corrected & ~old).any() and np.count_nonzero(~splits.train.facts["inherited"]) >= FEW_LABELS:
        old = old | ~corrected
    return splits.rows[~old], splits.rows[old]


def _check_classes(splits: Splits) -> None:
    task = splits.task
    shown = [
        label
        for label, rows in zip(task.labels, task.encode(splits.train.labels).T, strict=True)
        if rows.any()
    ]
    if len(shown) == 1 and len(task.labels) == 2 and not (task.other or task.multi_label):
        (rest,) = set(task.labels) - set(shown)
        raise InputError(
            f"Every labelled row is {shown[0]!r}, so nothing shows where that class ends. "
            f"If {rest!r} means everything else, pass --other {rest}. If not, label some rows of it."
        )


def _needs_names(names: dict[str, str], splits: Splits) -> bool:
    """Whether a class would be lost if its name went unread. An LLM has read the names already."""
    task, counts = splits.task, splits.task.encode(splits.train.labels).sum(axis=0)
    scarce = {label for label, count in zip(task.labels, counts, strict=True) if count < FEW_ROWS}
    return bool(scarce & set(names) - {task.other}) and not (splits.train.origins == Origin.LLM).any()


def _encoder(settings: TrainSettings, names: dict[str, str], splits: Splits, progress: Progress) -> Encoder:
    from cnewscls.networks.pretrained import Pretrained  # these import torch
    from cnewscls.training.devices import choose_device, encoder_precision
    from cnewscls.training.prompting import PromptedEncoder

    task, device = splits.task, choose_device(settings.device)
    encoder = PromptedEncoder(Pretrained.find(settings.encoder_name), device, encoder_precision(device))
    meanings = {label: names.get(label, label) for label in task.labels if label != task.other}
    shown = {label for labels in set(splits.train.labels) for label in labels}
    if by_name := {label: meaning for label, meaning in meanings.items() if label not in shown}:
        encoder.check_names(by_name)
    tokens = settings.teacher_tokens or RANDOM_TOKENS
    return Encoder(encoder, [meanings.get(label, "") for label in task.labels], tokens, progress)


def _cross_validate(
    lesson: Lesson, splits: Splits, seeds: np.ndarray, seed: int, progress: Progress
) -> tuple[Checked, dict[str, Any]]:
    """Label the crawl again without each fold of the labelled rows.

    Where there are no validation rows, an n-gram student of each fold gives the model its score too.
    """
    task, labelled = splits.task, splits.train.take(seeds)
    fair = np.flatnonzero(fair_sample(labelled))
    tested, fold = labelled.take(fair), np.full(len(seeds), -1)
    targets = task.encode(tested.labels)
    fold[fair] = folds(targets, tested.facts["story"], FOLDS, seed)
    scores = np.zeros((len(seeds), lesson.labelling.scores.shape[1]), np.float32)
    logits = np.zeros((len(seeds), len(task.labels)), np.float32)

    def run(held: int) -> None:
        out = np.isin(labelled.facts["story"], labelled.facts["story"][fold == held])
        if out.all() or not out.any():
            return
        rest = dataclasses.replace(lesson.labelling, seeds=np.flatnonzero(~out))
        scores[out] = rest.scores[np.flatnonzero(out)]
        if not splits.val:
            own = splits.train.take(np.setdiff1d(splits.rows, seeds[out]))
            rows = Corpus.join([own, Lesson(lesson.rows, rest).taught()])
            student = Problem.usual(rows, task.encode(rows.labels), rows.weights).fit(np.arange(len(rows)))
            logits[out] = student.score(labelled.texts, np.flatnonzero(out))[0]

    progress("Cross-validating", 0)
    with ThreadPoolExecutor(min(FOLDS, usable_cores())) as pool:
        for done, _ in enumerate(pool.map(run, range(FOLDS)), 1):
            progress("Cross-validating", done / FOLDS)
    checked = Checked(tested, scores[fair])
    if splits.val:
        return checked, {}
    name, weights = score_name(tested), tested.facts["stands_for"]
    probabilities = task.probabilities(fit_mix(task, [logits[fair]], targets, weights)(logits[fair]))
    metrics = measure(tested.labels, probabilities, task, weights=weights, score_name=name)
    logger.info("Cross-validated %s: %.4f on %d rows.", name, metrics[name], len(tested))
    return checked, {"validation": metrics | {"cross_validation": {"folds": FOLDS}}}


def _probabilities(labelling: Labelling, checked: Checked, rows: np.ndarray) -> np.ndarray:
    """The teacher's scores for these rows, calibrated.

    Besides the checked rows, the measure is how often the final labels agree with the first opinion, which
    the teachers gave before self-training. Without labelled rows it is the only measure.
    """
    task, read = labelling.knowledge.task, labelling.knowledge.read
    opinion = labelling.decide(labelling.first_scores)[np.searchsorted(read, rows), : len(task.labels)]
    weights = checked.rows.facts["stands_for"]
    mix = fit_mix(
        task,
        [np.concatenate([checked.scores, labelling.scores[rows]])[:, : len(task.labels)]],
        np.concatenate([task.encode(checked.rows.labels), opinion]),
        np.concatenate(
            [
                weights * len(weights) / max(weights.sum(), 1e-9),
                np.full(len(rows), AGREEMENT_ROWS / len(rows)),
            ]
        ),
    )
    return task.probabilities(mix(labelling.scores[rows, : len(task.labels)]))
