"""`export-onnx`: write each stage's graph, check it, and only then enter it in the manifest."""

import dataclasses
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pyarrow as pa

from cnewscls import bundle
from cnewscls.errors import InputError, UsageError
from cnewscls.exporting import parity
from cnewscls.exporting.network_graph import network_graph
from cnewscls.exporting.ngram_graph import ngram_graph
from cnewscls.formats.reader import open_input
from cnewscls.inference.runners import Runner
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import OK
from cnewscls.inference.sessions import open_graph
from cnewscls.inference.stages import load_ngram
from cnewscls.networks.checkpoint import load_network
from cnewscls.settings.fields import default_model
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import RuntimeOptions


def export_onnx(
    model: str | os.PathLike[str] | None = None,
    *,
    precision: str = "fp32",
    val: str | os.PathLike[str] | None = None,
) -> dict[str, dict[str, Any]]:
    """Do what `cnewscls export-onnx` does. fp32 is exported too, if it has not been.

    Returns, by precision: the files' `paths` and `bytes`, their largest `difference` from the checkpoint's
    scores and, below fp32, their `agreement` with it on `rows` validation rows.
    """
    RuntimeOptions(precision=precision)
    folder = Path(model or default_model())
    bundle.read_manifest(folder)
    with bundle.locked(folder):
        manifest = bundle.read_manifest(folder)
        if precision != "fp32" and not manifest.network:
            raise UsageError(
                f"{folder} is an n-gram model, whose table is int16 already: --precision is for networks."
            )
        bundle.verify(folder, manifest.files)
        wanted = [precision] if "fp32" in manifest.exports else list(dict.fromkeys(["fp32", precision]))
        return {each: _export(folder, each, val) for each in wanted}


def _export(folder: Path, precision: str, val: str | os.PathLike[str] | None) -> dict[str, Any]:
    manifest = bundle.read_manifest(folder)
    paths, differences, report = [], [], {}
    if manifest.ngram and precision == "fp32":
        paths += [folder / bundle.NGRAM_TABLE, folder / bundle.NGRAM_GRAPH]
        table = load_ngram(folder, manifest.ngram)
        with _on_trial(paths[-1], ngram_graph(table)) as trial:
            differences.append(parity.check_ngram(trial, table))
    if manifest.network:
        paths.append(folder / bundle.network_graph(precision))
        network = load_network(folder, manifest)
        weights = {name: value.numpy() for name, value in network.state_dict().items()}
        graph = network_graph(
            manifest.network.shape, weights, np.float16 if precision == "fp16" else np.float32
        )
        with _on_trial(paths[-1], graph) as trial:
            if precision == "int8":
                _quantise(trial, manifest.network.shape.cell)
            runner = open_graph(trial, "cpu", precision, 1)
            differences.append(parity.check_network(runner, network, precision))
            if precision != "fp32":
                report = _agreement(folder, manifest, runner, precision, val)
    exports = manifest.exports | {precision: bundle.hash_files(folder, paths)}
    bundle.write_manifest(folder, dataclasses.replace(manifest, exports=exports))
    size = sum(path.stat().st_size for path in paths)
    return {"paths": [str(path) for path in paths], "bytes": size, "difference": max(differences)} | report


@contextmanager
def _on_trial(path: Path, graph: onnx.ModelProto) -> Iterator[Path]:
    """The graph under a hidden name, which becomes `path` only if the block raises nothing."""
    trial = path.with_name(f".{path.name}")
    try:
        trial.write_bytes(graph.SerializeToString())
        yield trial
        trial.replace(path)
    finally:
        trial.unlink(missing_ok=True)


def _quantise(path: Path, cell: str) -> None:
    if cell != "lstm":
        raise UsageError(
            f"onnxruntime has int8 kernels for LSTM only, and this model's cell is {cell}. Use fp32."
        )
    from onnxruntime.quantization import quantize_dynamic

    logging.disable(logging.WARNING)  # it advises, on the root logger, a step that these graphs do not need
    try:
        # Without reduce_range, AVX2's multiply-add saturates.
        quantize_dynamic(path, path, ["LSTM"], per_channel=True, reduce_range=True)
    finally:
        logging.disable(logging.NOTSET)


def _agreement(
    folder: Path,
    manifest: bundle.Manifest,
    runner: Runner,
    precision: str,
    val: str | os.PathLike[str] | None,
) -> dict[str, Any]:
    scorers = (Scorer(folder, manifest, runner), Scorer.load(folder, RuntimeOptions("cpu")))
    pairs = [
        [scorer.score(texts) for scorer in scorers] for texts in _validation_texts(folder, manifest, val)
    ]
    if not any((theirs.status == OK).any() for _, theirs in pairs):
        raise InputError(f"{val} has no text to compare {precision} with fp32 on.")
    found, expected = (
        np.concatenate([s.probabilities[s.status == OK] for s in side]) for side in zip(*pairs, strict=True)
    )
    return {"agreement": parity.check_agreement(found, expected, precision), "rows": len(found)}


def _validation_texts(
    folder: Path, manifest: bundle.Manifest, val: str | os.PathLike[str] | None
) -> Iterator[pa.LargeStringArray]:
    path = Path(folder, bundle.VALIDATION) if val is None else val
    if val is None and not Path(path).exists():
        raise InputError(f"{path} is missing. Pass --val with rows to compare the precisions on.")
    with open_input(
        os.fspath(path), ReadOptions(), labels=manifest.labels, trained_columns=manifest.text_columns
    ) as source:
        for batch in source.batches():
            yield source.texts(batch)
