"""`train`, from labelled files to a finished model folder."""

import dataclasses
import logging
import os
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls import bundle
from cnewscls.errors import InputError
from cnewscls.evaluation.metrics import measure
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import rates
from cnewscls.settings.fields import default_model, reject_unknown
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import TrainSettings, read_config
from cnewscls.text.cleaning import Cleaned, Cleaner
from cnewscls.training.corpus import Corpus
from cnewscls.training.defaults import make_plan, reading_limit
from cnewscls.training.parent import Parent
from cnewscls.training.splits import read_splits, with_default_paths
from cnewscls.training.stages import Stages
from cnewscls.training.workspace import Workspace, attached

logger = logging.getLogger(__name__)

ROWS_A_CALL = 4096
ROWS_KEPT_FOR_EXPORT = 4000


def train(
    train: Any = None,
    *,
    model: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    resume: bool = False,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> dict[str, Any]:
    """Do what `cnewscls train` does. `train` is a path or several; `options` are its flags and TOML keys.

    Returns the metrics by split: "validation", and "test" if there is one.
    """
    given = (read_config(config) if config else {}) | options | ({"train": train} if train else {})
    reject_unknown(given, TrainSettings, ReadOptions)
    workspace = Workspace(Path(model or default_model()))
    with workspace.locked():
        workspace.check(resume, overwrite)
        if resume and workspace.ready:
            workspace.publish()
        elif resume and workspace.has_model and not workspace.interrupted:
            logger.info("%s is already finished; there is nothing to resume.", workspace.model)
        else:
            _train(
                workspace,
                workspace.resumed(given) if resume and workspace.interrupted else given,
                resume,
                progress,
            )
            workspace.publish()
        return bundle.read_manifest(workspace.model).metrics


def _train(workspace: Workspace, given: dict[str, Any], resume: bool, progress: Progress) -> None:
    parent = Parent.open(given["init_from"]) if given.get("init_from") else None
    settings = with_default_paths(TrainSettings.pick(parent.inherited(given) if parent else given))
    reading = ReadOptions.pick(given)
    _check_early(settings, parent)
    cleaner = (
        Cleaner.load(parent.folder / bundle.SERVING, settings.clean)
        if parent
        else Cleaner.create(settings.clean)
    )
    progress("Reading", None)
    early = BufferingHandler(capacity=100_000)
    with attached(early):
        splits = read_splits(settings, reading, cleaner, parent.manifest.labels if parent else ())
        records = list(early.buffer)
    workspace.begin(
        given, dataclasses.asdict(settings) | dataclasses.asdict(reading), splits.fingerprint(), resume
    )
    folder = workspace.folder
    with workspace.log_file(records):
        cleaner.save(folder / bundle.SERVING)
        _keep_sample(splits.val, folder)
        plan = make_plan(settings, splits.train, len(splits.labels))
        stages = Stages(settings, plan, splits, parent, folder, progress)
        stages.fit()
        columns = splits.train.text_columns or (parent.manifest.text_columns if parent else ())
        manifest = bundle.Manifest(
            splits.labels, columns, settings.clean, reading_limit(settings), stages.all
        )
        progress("Scoring", None)
        metrics, seen = _evaluate("validation", Scorer(folder, manifest, stages.runner), splits.val)
        stages.refit_gate()
        manifest = dataclasses.replace(manifest, stages=stages.all)
        if splits.test:
            metrics |= _evaluate("test", Scorer(folder, manifest, stages.runner), splits.test)[0]
    _finish(manifest, stages, metrics, seen)


def _check_early(settings: TrainSettings, parent: Parent | None) -> None:
    """What would otherwise fail only after minutes of work."""
    if settings.has_network and settings.device.startswith("cuda"):
        from cnewscls.training.checkpoint_scorer import torch_device

        torch_device(settings.device)
    for path in (settings.vectors, *(() if parent else (settings.user_dict, settings.pkuseg_model))):
        if path and not Path(path).exists():
            raise InputError(f"{path} does not exist. Check the path.")


def _evaluate(name: str, scorer: Scorer, corpus: Corpus) -> tuple[dict[str, Any], dict[str, float]]:
    spans = [slice(at, at + ROWS_A_CALL) for at in range(0, len(corpus), ROWS_A_CALL)]
    parts = [scorer.score_cleaned(Cleaned(corpus.texts[span], corpus.cut[span].copy())) for span in spans]
    metrics = measure(corpus.labels, np.concatenate([part.probabilities for part in parts]), scorer.labels)
    logger.info("%s accuracy: %.4f on %d rows.", name.capitalize(), metrics["accuracy"], len(corpus))
    return {name: metrics}, rates(sum((part.counts for part in parts), Counter()))


def _keep_sample(val: Corpus, folder: Path) -> None:
    """The rows on which an export is compared with the checkpoint."""
    rows = np.unique(np.linspace(0, len(val) - 1, ROWS_KEPT_FOR_EXPORT).astype(np.int64))
    pq.write_table(pa.table({"text": val.texts.take(rows)}), folder / bundle.VALIDATION, compression="zstd")


def _finish(
    manifest: bundle.Manifest, stages: Stages, metrics: dict[str, Any], seen: dict[str, float]
) -> None:
    folder = stages.folder
    settings = dataclasses.asdict(stages.settings)
    if stages.network:
        settings |= {name: getattr(stages.network.shape, name) for name in ("embedding_dim", "hidden_size")}
    manifest = dataclasses.replace(
        manifest,
        files=bundle.hash_files(folder, (folder / bundle.SERVING).rglob("*")),
        checkpoint=bundle.hash_files(folder, [folder / bundle.CHECKPOINT]),
        rates=seen,
        metrics=metrics | ({"cascade": stages.cascade.report} if stages.cascade else {}),
        history=stages.history,
        settings=settings,
    )
    bundle.write_manifest(folder, manifest)
    (folder / bundle.TRAINING_STATE).unlink(missing_ok=True)
