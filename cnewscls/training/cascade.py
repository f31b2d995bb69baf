"""Fitting a model's stages in turn, each taught by the one before it, and joining them into one model."""

import dataclasses
import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cnewscls.inference.scorer import calibrated
from cnewscls.training.calibration import fit_cascade, fit_mix
from cnewscls.training.corpus import Corpus
from cnewscls.training.stages import Fitted, Job, trainer

logger = logging.getLogger(__name__)

ROWS_A_CALL = 4096


@dataclass
class Model:
    stages: list[Fitted] = field(default_factory=list)
    teacher: Fitted | None = None  # where it is not one of the stages
    metrics: dict[str, Any] = field(default_factory=dict)


def fit_model(job: Job) -> Model:
    model, kinds = Model(), job.settings.stages
    # A teacher fitted on a few new rows would know less than the base model that it is to teach.
    if "ngram" not in kinds and job.recipe.distill and not job.base:
        model.teacher = _calibrate(job, trainer("ngram").fit(job, None))
    for kind in kinds:
        earlier = model.stages[-1] if model.stages else None
        fitted = trainer(kind).fit(job, earlier or model.teacher)
        if earlier:
            model.metrics["cascade"] = _join(job, earlier, fitted)
        else:
            _calibrate(job, fitted)
        model.stages.append(fitted)
    return model


def logits_of(job: Job, fitted: Fitted, corpus: Corpus) -> np.ndarray:
    parts = []
    for at in range(0, len(corpus), ROWS_A_CALL):
        job.progress("Scoring the held-out rows", at / len(corpus) or None)
        parts.append(fitted.logits(corpus.texts[at : at + ROWS_A_CALL]))
    return np.concatenate(parts)


def _calibrate(job: Job, fitted: Fitted) -> Fitted:
    mix = fit_mix(job.task, [logits_of(job, fitted, job.splits.val)], job.splits.val_targets)
    fitted.spec = dataclasses.replace(fitted.spec, temperature=mix.temperature, offset=mix.offset)
    return fitted


def _join(job: Job, first: Fitted, second: Fitted) -> dict[str, float]:
    """Decide which rows the first stage passes on, and how the second's logits are mixed with its own."""
    splits, spare = job.splits, first.out_of_fold()
    held, targets = splits.val, splits.val_targets
    if splits.held:
        held = Corpus.join([held, splits.held])
        targets = job.task.encode(held.labels)
    cascade = fit_cascade(
        job.task,
        calibrated(logits_of(job, first, held), first.spec),
        logits_of(job, second, held),
        targets,
        None if spare is None else calibrated(spare, first.spec),
        job.recipe.network_share,
    )
    weight = cascade.mix.weights[0]
    first.spec = dataclasses.replace(first.spec, pass_below=cascade.pass_below)
    second.spec = dataclasses.replace(
        second.spec,
        temperature=cascade.mix.temperature,
        ngram_weight=weight / first.spec.temperature,
        offset=cascade.mix.offset + weight * first.spec.offset,
    )
    _log_cascade(cascade.report, second.spec.kind, splits.taught)
    measure = "agreement" if splits.taught else "accuracy"
    return {name.replace("accuracy", measure): value for name, value in cascade.report.items()}


def _log_cascade(report: dict[str, float], kind: str, taught: bool) -> None:
    logger.info(
        "{measure} on {rows:.0f} held-out rows: n-grams {ngram_accuracy:.2%}, {kind} {network_accuracy:.2%}, "
        "cascade {cascade_accuracy:.2%}; {network_share:.1%} of rows reach the {kind}.".format(
            measure="Agreement with the teacher" if taught else "Accuracy", kind=kind, **report
        )
    )
    if not report["network_share"]:
        logger.warning(
            "The {kind} does not help here: it fixes {mended:.0f} rows and breaks {spoiled:.0f}. "
            "No row will reach it, and --arch ngram would do as well.".format(kind=kind, **report)
        )
