"""`train`, from labelled files or a crawl to a finished model folder."""

import dataclasses
import logging
import os
import shlex
from collections import Counter
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls import bundle
from cnewscls.errors import InputError
from cnewscls.evaluation.metrics import describe_unlabelled, measure
from cnewscls.formats.labelled import LabelRules
from cnewscls.inference.scorer import Scorer, calibrated
from cnewscls.inference.scores import rates
from cnewscls.settings.fields import as_flags, default_model, reject_unknown
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.training import TrainSettings, read_config
from cnewscls.task import MultiLabelTask
from cnewscls.text.cleaning import Cleaned, Cleaner
from cnewscls.training import rehearsal
from cnewscls.training.base import BaseModel
from cnewscls.training.calibration import fit_thresholds
from cnewscls.training.cascade import ROWS_A_CALL, Model, fit_model, logits_of
from cnewscls.training.corpus import Corpus, CorpusReader
from cnewscls.training.recipe import make_recipe, reading_limit
from cnewscls.training.splits import read_splits, with_default_paths
from cnewscls.training.stages import Job
from cnewscls.training.workspace import RUN_VERSION, Workspace, attached, storable

logger = logging.getLogger(__name__)

ROWS_KEPT_FOR_EXPORT = {"encoder": 1000}
USUAL_ROWS_KEPT_FOR_EXPORT = 4000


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

    Returns the metrics by split: "validation" if any row has a label, and "test" and "unlabelled" if given.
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
            resume = resume and workspace.interrupted
            _train(workspace, workspace.resumed(given) if resume else given, resume, progress)
            workspace.publish()
        return bundle.read_manifest(workspace.model).metrics


def _train(workspace: Workspace, given: dict[str, Any], resume: bool, progress: Progress) -> None:
    base = BaseModel.open(given["init_from"]) if given.get("init_from") else None
    settings = with_default_paths(TrainSettings.pick(base.inherited(given) if base else given))
    reading, current = ReadOptions.pick(given), not resume or workspace.version == RUN_VERSION
    workspace.check_inputs([*settings.inputs, reading.class_list])
    early = BufferingHandler(capacity=100_000)
    with attached(early):
        device, encoder = _check_early(settings, base)
        reader = _reader(settings, reading, base)
        progress("Reading", None)
        columns = base.manifest.text_columns if base else ()
        splits = read_splits(settings, reader, columns, group_duplicates=current)
        columns = splits.train.text_columns or columns
        reader = dataclasses.replace(reader, labels=splits.task.labels)
        crawl = reader.crawl(settings.unlabelled, columns, progress) if settings.unlabelled else None
        records = list(early.buffer)
    # What an encoder is fine-tuned on depends on the kind of device.
    data = splits.fingerprint() + (f" {crawl.digests.sum()}" if crawl else "")
    data += f" {device.type}" if settings.arch == "encoder" else ""
    workspace.begin(given, dataclasses.asdict(settings) | dataclasses.asdict(reading), data, resume)
    with workspace.log_file(records):
        reader.cleaner.save(workspace.folder / bundle.SERVING)
        own_rows, used, metrics, unseen = len(splits.train), {}, dict[str, Any](), None
        if base and current:
            splits = rehearsal.with_rehearsal(splits, base)
        if crawl:
            from cnewscls.training.teaching import teach

            splits, unseen, metrics = teach(settings, splits, own_rows, crawl, encoder, progress)
            columns = columns or crawl.text_columns
        if encoder:
            used = {"encoder": encoder.pretrained.name, "encoder_revision": encoder.pretrained.revision}
        if base and base.manifest.multi_label and base.manifest.multi_label.allows_none:
            splits = dataclasses.replace(splits, task=dataclasses.replace(splits.task, allows_none=True))
        recipe = make_recipe(settings, splits.train, len(splits.task.labels))
        job = Job(settings, recipe, splits, base, workspace.folder, device, progress)
        model = fit_model(job)
        manifest = _assemble(job, model, reader.cleaner, columns, unseen)
        _advise(job, model, manifest, given, workspace.model)
        _keep_rows(job)
    used = (
        dataclasses.asdict(recipe)
        | used
        | {k: v for stage in model.stages for k, v in stage.settings.items()}
    )
    del used["short"]
    files, checkpoint = workspace.hashes()
    workspace.finish(
        dataclasses.replace(
            manifest,
            files=files,
            checkpoint=checkpoint,
            metrics=metrics | manifest.metrics | model.metrics,
            history=model.stages[-1].history,
            settings=storable(dataclasses.asdict(settings) | used),
        )
    )


def _check_early(settings: TrainSettings, base: BaseModel | None) -> tuple[Any, Any]:
    """Find what would fail only after minutes of work. Returns torch's device, and the teaching encoder."""
    for path in (settings.vectors, *(() if base else (settings.user_dict, settings.pkuseg_model))):
        if path and not Path(path).exists():
            raise InputError(f"{path} does not exist. Check the path.")
    if settings.arch == "ngram" and not settings.taught_by_encoder:
        return None, None
    from cnewscls.networks.pretrained import Pretrained
    from cnewscls.training.devices import choose_device, encoder_precision
    from cnewscls.training.prompting import PromptedEncoder

    device = choose_device(settings.device)
    if not settings.taught_by_encoder:
        if settings.arch == "encoder" and not base:
            Pretrained.find(settings.encoder_name)
        return device, None
    encoder = PromptedEncoder(Pretrained.find(settings.encoder_name), device, encoder_precision(device))
    if settings.from_names:
        encoder.check_names(settings.label_names)
    return device, encoder


def _reader(settings: TrainSettings, reading: ReadOptions, base: BaseModel | None) -> CorpusReader:
    cleaner = Cleaner.create(settings.clean)
    known = tuple(settings.label_names)
    if base:
        cleaner = base.load(lambda folder, _: Cleaner.load(folder / bundle.SERVING, settings.clean))
        known = tuple(dict.fromkeys([*base.manifest.labels, *known]))
    spellings = {
        spelling: label for label, name in settings.label_names.items() for spelling in (name, label)
    }
    rules = LabelRules(
        settings.multi_label, settings.label_separator, settings.levels, settings.sublabel_column, spellings
    )
    return CorpusReader(reading, rules, cleaner, reading_limit(settings), known, bool(settings.corrections))


def _assemble(
    job: Job, model: Model, cleaner: Cleaner, columns: tuple[str, ...], unseen: Corpus | None
) -> bundle.Manifest:
    """Fit what belongs to the whole model, and score it. `unseen` is the crawl's held-out part."""
    settings, splits, task = job.settings, job.splits, job.task
    manifest = bundle.Manifest(task.labels, columns, settings.clean, reading_limit(settings), ())
    manifest = dataclasses.replace(manifest, level_separator=task.level_separator)

    def score(corpus: Corpus, **changes: Any) -> tuple[np.ndarray, dict[str, float]]:
        nonlocal manifest
        manifest = dataclasses.replace(
            manifest, stages=tuple(stage.spec for stage in model.stages), **changes
        )
        scorer, parts = Scorer(manifest, cleaner, [stage.stage for stage in model.stages]), []
        for at in range(0, len(corpus), ROWS_A_CALL):
            job.progress("Scoring", at / len(corpus) or None)
            span = slice(at, at + ROWS_A_CALL)
            parts.append(scorer.score_cleaned(Cleaned(corpus.texts[span], corpus.facts["cut"][span].copy())))
        counts = sum((part.counts for part in parts), Counter[str]())
        return np.concatenate([part.probabilities for part in parts]), rates(counts)

    def measured(name: str, corpus: Corpus, probabilities: np.ndarray) -> dict[str, Any]:
        metrics = measure(corpus.labels, probabilities, manifest.task)
        logger.info("%s accuracy: %.4f on %d rows.", name.capitalize(), metrics["accuracy"], len(corpus))
        return {name: metrics}

    several = (
        bundle.MultiLabel(task.separator, [], task.allows_none) if isinstance(task, MultiLabelTask) else None
    )
    probabilities, seen = score(splits.val, multi_label=several)
    if several and isinstance(task, MultiLabelTask):
        several = dataclasses.replace(
            several, thresholds=fit_thresholds(task, probabilities, task.encode(splits.val.labels))
        )
        manifest = dataclasses.replace(manifest, multi_label=several)
    metrics = {} if splits.taught else measured("validation", splits.val, probabilities)
    if unseen:
        probabilities = probabilities if unseen is splits.val else score(unseen)[0]
        metrics["unlabelled"] = describe_unlabelled(unseen.texts, probabilities, manifest.task)
    for stage in model.stages:
        stage.finish()
    if splits.test:
        metrics |= measured("test", splits.test, score(splits.test)[0])
    return dataclasses.replace(
        manifest, stages=tuple(stage.spec for stage in model.stages), rates=seen, metrics=metrics
    )


def _advise(job: Job, model: Model, manifest: bundle.Manifest, given: dict[str, Any], folder: Path) -> None:
    if not (model.teacher and "validation" in manifest.metrics):
        return
    logits = calibrated(logits_of(job, model.teacher, job.splits.val), model.teacher.spec)
    theirs = measure(job.splits.val.labels, job.task.probabilities(logits), job.task)["accuracy"]
    if theirs > (ours := manifest.metrics["validation"]["accuracy"]):
        dropped = (
            "arch",
            "projection",
            "vectors",
            "max_chars",
            *(() if job.settings.unlabelled else ["encoder"]),
        )
        kept = storable({name: value for name, value in given.items() if name not in dropped})
        flags = [*as_flags(kept, TrainSettings, ReadOptions), "--arch", "ngram", "--model", str(folder)]
        logger.warning(
            "On the validation rows the n-gram model scores %.2f%%, and this %s %.2f%%. "
            "The n-gram model is also much faster. To use it, run: %s",
            *(100 * theirs, model.stages[0].spec.kind, 100 * ours),
            shlex.join(["cnewscls", "train", *flags, "--overwrite"]),
        )


def _keep_rows(job: Job) -> None:
    """Those on which an export is compared with the checkpoint, and those that a later model rehearses."""
    val, count = job.splits.val, ROWS_KEPT_FOR_EXPORT.get(job.settings.arch, USUAL_ROWS_KEPT_FOR_EXPORT)
    rows = np.unique(np.linspace(0, len(val) - 1, count).astype(np.int64))
    pq.write_table(
        pa.table({"text": val.texts.take(rows)}), job.folder / bundle.VALIDATION, compression="zstd"
    )
    rehearsal.keep_rows(job.splits, job.folder)
