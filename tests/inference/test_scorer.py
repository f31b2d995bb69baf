import dataclasses

import numpy as np
import pyarrow as pa
import pytest

from cnewscls import bundle
from cnewscls.inference.batching import by_length
from cnewscls.inference.columns import prediction_columns
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import EMPTY, ERROR, OK, Scores, rates, softmax
from cnewscls.inference.sessions import open_graph
from cnewscls.settings.scoring import ColumnOptions, RuntimeOptions
from cnewscls.text import cleaning
from cnewscls.training.checkpoint_scorer import checkpoint_scorer

KINDS = ["textrnn", "textrnn-att", "textrcnn", "ngram", "cascade"]


def array(texts):
    return pa.array(texts, pa.large_string())


def load(folder):
    return Scorer.load(folder, RuntimeOptions("cpu"))


@pytest.fixture(scope="module")
def texts(sample_rows):
    return array([text[: 1 + row * 7 % 40] * (1 + row % 3) for row, (_, text) in enumerate(sample_rows[::3])])


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_scores_the_same_alone_in_a_batch_and_from_the_checkpoint(model_of, kind, texts):
    scorer = load(model_of(kind))
    together = scorer.score(texts).probabilities
    alone = np.concatenate([scorer.score(texts[row : row + 1]).probabilities for row in range(len(texts))])
    np.testing.assert_allclose(together, alone, atol=1e-5, equal_nan=False)
    np.testing.assert_allclose(
        together, checkpoint_scorer(model_of(kind), "cpu").score(texts).probabilities, atol=1e-5
    )


@pytest.mark.parametrize("kind", KINDS)
def test_blank_and_oversized_rows_get_a_status_and_no_scores(model_of, kind, monkeypatch):
    monkeypatch.setattr(cleaning, "MAX_TEXT_BYTES", 100)
    scorer = load(model_of(kind))
    scores = scorer.score(array(["", "球队", " <p> </p>", "长" * 50]))
    assert scores.status.tolist() == [EMPTY, OK, EMPTY, ERROR]
    assert np.isnan(scores.probabilities).all(axis=1).tolist() == [True, False, True, True]
    assert scorer.score(array([" "])).status.tolist() == [EMPTY]
    assert scorer.score(array([])).probabilities.shape == (0, 6)


def test_a_cascade_mixes_both_stages_for_the_unsure_rows_only(tiny_cascade, texts):
    both = load(tiny_cascade)
    gate, network = both.manifest.stages
    first, second = (
        Scorer(tiny_cascade, dataclasses.replace(both.manifest, stages=(stage,)), runner)
        .score(texts)
        .probabilities
        for stage, runner in ((gate, None), (network, both.runner))
    )
    unsure = first.max(axis=1) < gate.pass_below
    mixed = softmax(np.log(second) + network.ngram_weight * gate.temperature * np.log(first))
    scores = both.score(texts)
    assert 0 < unsure.sum() == scores.counts["passed_on"] < len(texts)
    np.testing.assert_allclose(scores.probabilities, np.where(unsure[:, None], mixed, first), atol=1e-4)


def test_the_ngram_graph_gives_what_the_kernel_gives(model_of, texts):
    folder, texts = model_of("ngram"), array(["", *texts.to_pylist()])
    graph = Scorer(
        folder, bundle.read_manifest(folder), open_graph(folder / bundle.NGRAM_GRAPH, "cpu", "fp32", 1)
    )
    np.testing.assert_allclose(
        graph.score(texts).probabilities, load(folder).score(texts).probabilities, atol=1e-5
    )


def test_rates_count_unknown_words_and_cut_texts(tiny_model):
    assert rates(load(tiny_model).score(array(["的" * 900, "ΩΩΩ" + "的" * 85, ""])).counts) == {
        "unknown_words": 3 / 888,
        "cut_texts": 0.5,
    }


def test_batches_hold_every_row_once_within_their_limits():
    lengths = np.random.default_rng(0).integers(1, 150, 500)
    batches = list(by_length(lengths, 100, 8))
    assert sorted(np.concatenate(batches)) == list(range(500))
    assert all(
        len(rows) == 1 or (len(rows) <= 8 and len(rows) * lengths[rows].max() <= 100) for rows in batches
    )


def test_columns_rank_labels_and_mark_unsure_rows():
    probabilities = np.array([[0.25, 0.75], [0.5, 0.5], [np.nan, np.nan]], np.float32)
    scores = Scores(probabilities, np.array([OK, OK, EMPTY], np.uint8), {}, {})
    assert prediction_columns(scores, ["甲", "7"], ColumnOptions(5, 0.6, True, "p_")).to_pydict() == {
        "p_label": ["7", "甲", None],
        "p_confidence": [0.75, 0.5, None],
        "p_status": ["ok", "unsure", "empty"],
        "p_label_2": ["甲", "7", None],
        "p_confidence_2": [0.25, 0.5, None],
        "p_prob_甲": [0.25, 0.5, None],
        "p_prob_7": [0.75, 0.5, None],
    }
