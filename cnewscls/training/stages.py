"""Fitting a model's stages and their calibration, and writing them to the model folder."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cnewscls import bundle
from cnewscls.inference.runners import Runner
from cnewscls.settings.progress import Progress
from cnewscls.settings.training import TrainSettings
from cnewscls.text.ngrams import NgramModel
from cnewscls.training.calibration import Cascade, fit_cascade, fit_temperature
from cnewscls.training.defaults import Plan
from cnewscls.training.linear import LinearProblem
from cnewscls.training.ngram import fold_scores, linear_problem
from cnewscls.training.parent import Parent
from cnewscls.training.splits import Splits

logger = logging.getLogger(__name__)


@dataclass
class Stages:
    """`fit` sees only the rows that are not held out. `refit_gate` then gives the n-gram stage the rest."""

    settings: TrainSettings
    plan: Plan
    splits: Splits
    parent: Parent | None
    folder: Path
    progress: Progress
    gate: bundle.NgramStage | None = None
    network: bundle.NetworkStage | None = None
    runner: Runner | None = None
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)
    cascade: Cascade | None = None

    def __post_init__(self) -> None:
        self._targets = self.splits.train.targets(self.splits.labels)
        self._val_targets = self.splits.val.targets(self.splits.labels)
        counts = np.bincount(self._targets, minlength=len(self.splits.labels))
        self._class_weights = np.ones(len(counts))
        if self.settings.class_weights == "balanced":
            self._class_weights = counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)

    @property
    def all(self) -> tuple[bundle.NgramStage | bundle.NetworkStage, ...]:
        return tuple(stage for stage in (self.gate, self.network) if stage)

    def fit(self) -> None:
        settings, ngram, temperature = self.settings, None, 1.0
        # A teacher fitted on a few corrections would know less than the network that it is to teach.
        if settings.has_gate or (self.plan.distill and not self.parent):
            self.progress("Fitting the n-gram model", None)
            ngram = self._problem().fit(self.splits.rows)
            temperature = fit_temperature(ngram.score(self.splits.val.texts)[0], self._val_targets)
            if settings.has_gate:
                self._keep_gate(ngram, temperature, 0.0)
        if settings.has_network:
            self._fit_network(ngram, temperature)

    def refit_gate(self) -> None:
        if self.gate and len(self.splits.rows) < len(self._targets):
            self.progress("Fitting the n-gram model on all rows", None)
            model = self._problem().fit(np.arange(len(self._targets)))
            self._keep_gate(model, self.gate.temperature, self.gate.pass_below)

    def _problem(self) -> LinearProblem:
        start = self.parent.ngram if self.parent else None
        texts, seed = self.splits.train.texts, self.settings.seed
        return linear_problem(texts, self._targets, self._class_weights, self.plan, seed, start)

    def _keep_gate(self, model: NgramModel, temperature: float, pass_below: float) -> None:
        (self.folder / bundle.NGRAM_TABLE).write_bytes(model.table.data)
        numbers = (model.scale, model.bias.tolist(), temperature, pass_below)
        self.gate = bundle.NgramStage(model.hashing.bits, model.hashing.lead, *numbers)

    def _fit_network(self, ngram: NgramModel | None, temperature: float) -> None:
        from cnewscls.training.network import NetworkTraining  # an n-gram model is spared importing torch

        splits, teacher = self.splits, ngram if self.plan.distill else None
        job = (self.settings, self.plan, splits, self._class_weights, teacher, temperature, self.parent)
        trained = NetworkTraining(*job, self.progress).run(self.folder)
        self.runner, self.history = trained.runner, trained.history
        if not (self.gate and ngram):
            temperature = fit_temperature(trained.scores(splits.val), self._val_targets)
            self.network = dataclasses.replace(trained.stage, temperature=temperature)
            return
        self.progress("Fitting the cascade", None)
        held = [corpus for corpus in (splits.val, splits.held) if corpus]
        self.cascade = cascade = fit_cascade(
            np.concatenate([ngram.score(corpus.texts)[0] for corpus in held]),
            np.concatenate([trained.scores(corpus) for corpus in held]),
            np.concatenate([corpus.targets(splits.labels) for corpus in held]),
            temperature,
            fold_scores(self._problem(), splits.rows),
            self.plan.network_share,
        )
        self.gate = dataclasses.replace(self.gate, pass_below=cascade.pass_below)
        mix = {"temperature": 1 / cascade.network_weight, "ngram_weight": cascade.ngram_weight}
        self.network = dataclasses.replace(trained.stage, **mix)  # type: ignore[arg-type]
        _report(cascade)


def _report(cascade: Cascade) -> None:
    logger.info(
        "On {rows:.0f} held-out rows: n-grams {ngram_accuracy:.2%}, network {network_accuracy:.2%}, "
        "cascade {cascade_accuracy:.2%}; {network_share:.1%} of rows reach the network.".format(
            **cascade.report
        )
    )
    if not cascade.pass_below:
        logger.warning(
            "The network does not help here: it mends {mended:.0f} rows and spoils {spoiled:.0f}. "
            "No row will reach it, and --arch ngram would do as well.".format(**cascade.report)
        )
