"""Fitting and exporting the n-gram stage."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from cnewscls import __version__, bundle
from cnewscls.inference.stages.ngram import NgramStage, WeightedIds, load
from cnewscls.text.ngrams import NgramModel, term_weights
from cnewscls.text.rows import text_array
from cnewscls.training.stages import TRIALS, Fitted, Job, Traced
from cnewscls.training.svm import Problem

# There is no torch module to trace, so the graph is written out, in ONNX's text syntax.
_GRAPH = """
<ir_version: 9, opset_import: ["": 18], producer_name: "cnewscls", producer_version: "{version}">
ngram (int32[batch, buckets] ids, float[batch, buckets] weights) => (float[batch, {labels}] logits)
<int64 zero = {{0}}, int64[1] one = {{1}}, int64[1] end = {{{end}}}, float least = {{1}}>
{{
    stored = Gather(table, ids)
    rows = Cast<to = 1>(stored)
    importances = Gather<axis = 2>(rows, zero)
    values = Mul(weights, importances)
    norm = ReduceL2(values, one)
    length = Max(norm, least)
    unit = Div(values, length)
    across = Unsqueeze(unit, one)
    product = MatMul(across, rows)
    sums = Squeeze(product, one)
    labelled = Slice(sums, one, end, one)
    scaled = Mul(labelled, scale)
    logits = Add(scaled, bias)
}}
"""


@dataclass(kw_only=True)
class FittedNgram(Fitted):
    stage: NgramStage
    job: Job
    problem: Problem

    def finish(self) -> None:
        """This stage is cheap enough to fit again, on the held-out rows too."""
        if len(self.job.splits.rows) < len(self.job.targets):
            self.job.progress("Fitting the n-gram model on all rows", None)
            self.stage.model = self.problem.fit(np.arange(len(self.job.targets)))
            self.spec = dataclasses.replace(self.spec, **_numbers(self.stage.model))
        (self.job.folder / bundle.NGRAM_TABLE).write_bytes(self.stage.model.table.data)

    def out_of_fold(self) -> np.ndarray:
        return self._out_of_fold

    def word_scores(self, words: pa.LargeStringArray) -> np.ndarray:
        model = self.stage.model
        buckets, weights = term_weights(words, model.hashing._replace(lead=0))
        values = (weights.values * model.table[buckets.values, 0], buckets.values, buckets.offsets)
        return (
            sparse.csr_array(values, (len(words), len(model.table))) @ model.table[:, 1 : 1 + len(model.bias)]
        )

    @cached_property
    def _out_of_fold(self) -> np.ndarray:
        self.job.progress("Scoring the training rows out of fold", None)
        return self.problem.out_of_fold(self.job.splits.rows, self.job.splits.train.facts["story"])


def fit(job: Job, teacher: Fitted | None) -> Fitted:
    job.progress("Fitting the n-gram model", None)
    start = job.base.load(_load_model) if job.base else None
    problem = Problem.of(
        job.splits.train.texts, job.targets, job.weights, job.recipe, job.settings.seed, start
    )
    model = problem.fit(job.splits.rows)
    used = {"ngram_bits": model.hashing.bits, "ngram_lead": model.hashing.lead}
    stage = NgramStage(model, job.recipe.max_chars)
    return FittedNgram(
        bundle.NgramSpec(**_numbers(model)), stage=stage, settings=used, job=job, problem=problem
    )


def restore(folder: Path, manifest: bundle.Manifest, device: str) -> None:
    """Its table is its checkpoint."""


def trace(folder: Path, manifest: bundle.Manifest, precision: str) -> Traced:
    """The graph's weights are the table file that the CPU kernel maps, not a copy."""
    import onnx
    from onnx import numpy_helper, parser

    model = _load_model(folder, manifest)
    assert model
    labels = len(model.bias)
    graph = parser.parse_model(_GRAPH.format(version=__version__, labels=labels, end=labels + 1))
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.INT16, dims=model.table.shape)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value=PurePosixPath(bundle.NGRAM_TABLE).name)
    numbers = {"scale": np.array(model.scale, np.float32), "bias": model.bias}
    graph.graph.initializer.extend([table, *map(numpy_helper.from_array, numbers.values(), numbers)])
    random = np.random.default_rng(0)
    codes = (random.integers(0x4E00, 0x5000, length) for lengths in TRIALS for length in lengths)
    texts = text_array(["".join(map(chr, row)) for row in codes])
    trial = WeightedIds(*term_weights(texts, model.hashing)), model.score(texts)[0]
    return Traced(graph, [trial], (bundle.NGRAM_TABLE,))


def _load_model(folder: Path, manifest: bundle.Manifest) -> NgramModel | None:
    spec = manifest.stage(bundle.NgramSpec)
    return load(folder, manifest, spec, None).model if spec else None


def _numbers(model: NgramModel) -> dict[str, Any]:
    return model.hashing._asdict() | {"scale": model.scale, "bias": model.bias.tolist()}
