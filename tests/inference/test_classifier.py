import multiprocessing
import pickle
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cnewscls
from cnewscls import Classifier, CnewsclsError, Prediction, bundle
from cnewscls.inference import classifier as module
from cnewscls.inference.scorer import Scorer
from cnewscls.text.cleaning import MAX_TEXT_BYTES

EMPTY = Prediction(None, None, "empty")


@pytest.fixture(scope="module")
def classifier(tiny_model):
    return Classifier.load(tiny_model, device="cpu")


@pytest.fixture(scope="module")
def texts(sample_rows):
    return [text for _, text in sample_rows]


@pytest.fixture
def own_model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def labels_of(predictions):
    return [prediction.label for prediction in predictions]


def rename_labels(folder):
    manifest = bundle.read_manifest(folder)
    bundle.write_manifest(folder, replace(manifest, labels=manifest.labels[::-1]))


def test_predictions_are_the_most_probable_labels_and_mostly_right(classifier, texts, sample_rows):
    predictions, probabilities = classifier.predict(texts), classifier.predict_proba(texts)
    assert probabilities.dtype == np.float32
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    assert predictions == [(classifier.labels[row.argmax()], row.max(), "ok") for row in probabilities]
    assert np.mean(np.array(labels_of(predictions)) == [label for label, _ in sample_rows]) > 0.6


def test_a_prediction_below_the_threshold_is_unsure_and_keeps_its_label(classifier, texts):
    plain = classifier.predict(texts)
    threshold = np.median([prediction.confidence for prediction in plain])
    expected = [row._replace(status="unsure") if row.confidence < threshold else row for row in plain]
    assert classifier.predict(texts, min_confidence=threshold) == expected != plain
    with pytest.raises(CnewsclsError, match="at most 1"):
        classifier.predict(texts, min_confidence=90)


def test_missing_and_blank_texts_are_empty(classifier):
    missing = [None, "", " \u3000\n", float("nan"), np.float32("nan"), pd.NA]
    assert classifier.predict(missing) == [EMPTY] * len(missing)
    assert np.isnan(classifier.predict_proba([None, "比赛"])).all(axis=1).tolist() == [True, False]


def test_no_texts_give_no_rows(classifier):
    assert classifier.predict([]) == []
    assert classifier.predict_proba([]).shape == (0, len(classifier.labels))
    empty = pa.record_batch({"text": pa.array([], pa.string())})
    assert (
        classifier.label_batch(empty).schema
        == classifier.label_batch(pa.record_batch({"text": ["球"]})).schema
    )


def test_an_oversized_text_is_an_error_row(classifier):
    predictions = classifier.predict(["比赛", "a" * (MAX_TEXT_BYTES + 1), "股票"])
    assert [prediction.status for prediction in predictions] == ["ok", "error", "ok"]


def test_half_a_surrogate_pair_is_read_as_a_replacement_character(classifier):
    assert classifier.predict(["球队\ud83d夺冠"]) == classifier.predict(["球队\ufffd夺冠"]) != [EMPTY]


@pytest.mark.parametrize(
    "kind",
    [
        *(tuple, iter, np.array, pd.Series, pl.Series, pa.array),
        lambda texts: pd.Series(texts, index=[7, 7, 0], dtype="string"),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pa.chunked_array([texts[:1], texts[1:]]),
    ],
)
def test_any_column_of_texts_is_taken(classifier, texts, kind):
    some = [texts[0], None, texts[-1]]
    assert classifier.predict(kind(some)) == classifier.predict(some)


@pytest.mark.parametrize("wrong", ["比赛", b"match", {"text": ["比赛"]}, pd.DataFrame({"text": ["比赛"]})])
def test_one_text_or_a_whole_table_is_refused(classifier, wrong):
    with pytest.raises(TypeError, match=r"Expected a list of texts.*Pass \[text\]"):
        classifier.predict(wrong)


def test_an_item_that_is_not_text_is_named(classifier):
    with pytest.raises(TypeError, match="Text 1 is of type int"):
        classifier.predict_proba(["比赛", 7])


def test_memory_follows_the_batch_and_not_the_list(tiny_model, texts):
    classifier = Classifier.load(tiny_model, device="cpu")
    classifier._scorer.batch_bytes = 1 << 20
    padded = texts[0] + " " * 100_000
    expected = classifier.predict_proba([padded])
    tracemalloc.start()
    probabilities = classifier.predict_proba([padded] * 400)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10_000_000  # the list is 40 MB
    np.testing.assert_allclose(probabilities, expected.repeat(400, axis=0), atol=1e-5)


def test_rows_keep_their_order_across_batches(tiny_model, classifier, texts, monkeypatch):
    texts = [None, *texts, None]
    expected = labels_of(classifier.predict(texts))
    small = Classifier.load(tiny_model, device="cpu")
    small._scorer.batch_bytes = 1000
    monkeypatch.setattr(module, "BATCH_ROWS", 50)
    assert labels_of(small.predict(texts)) == expected
    assert small.label_batch(pa.record_batch({"text": texts}))["pred_label"].to_pylist() == expected


def test_label_batch_gives_what_classify_writes(classifier, tiny_model, texts, tmp_path):
    table = pa.table({"id": range(4), "title": [*texts[:2], None, None], "body": [None, *texts[-2:], None]})
    pq.write_table(table, tmp_path / "in.parquet")
    options = {"text_columns": ["title", "body"], "top_k": 2, "min_confidence": 0.5, "probabilities": True}
    cnewscls.classify(
        tmp_path / "in.parquet", tmp_path / "out.parquet", model=tiny_model, prefix="p_", **options
    )
    labelled = classifier.label_batch(table.to_batches()[0], prefix="p_", **options)
    assert isinstance(labelled, pa.RecordBatch)
    pd.testing.assert_frame_equal(labelled.to_pandas(), pd.read_parquet(tmp_path / "out.parquet"), atol=1e-5)


def test_a_table_keeps_its_columns_and_metadata(classifier, texts):
    part = pa.table(
        {"tags": [["a"], None], "body": pa.array(texts[:2]).dictionary_encode()}, metadata={"k": "v"}
    )
    table = pa.concat_tables([part, part.slice(0, 0), part.slice(1)])
    labelled = classifier.label_batch(table, text_columns="body")
    assert labelled.select(["tags", "body"]).equals(table, check_metadata=True)
    assert labelled["pred_label"].to_pylist() == labels_of(classifier.predict([*texts[:2], texts[1]]))


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame, lambda data: pl.DataFrame(data).to_arrow()])
def test_a_data_frame_gives_a_table(classifier, texts, frame):
    some = [texts[0], None, texts[-1]]
    labelled = classifier.label_batch(frame({"text": some}))
    assert isinstance(labelled, pa.Table)
    assert labelled["pred_label"].to_pylist() == labels_of(classifier.predict(some))


def test_a_wrong_column_or_a_clash_is_named(classifier):
    with pytest.raises(CnewsclsError, match="headline"):
        classifier.label_batch(pa.table({"headline": ["比赛"]}))
    with pytest.raises(CnewsclsError, match="already has a column 'pred_label'"):
        classifier.label_batch(pa.table({"text": ["比赛"], "pred_label": ["体育"]}))


@pytest.mark.parametrize("model", ["tiny_model", "tiny_cascade"])
def test_threads_can_share_one(model, request, texts):
    classifier = Classifier.load(request.getfixturevalue(model), device="cpu")
    parts = [texts[start::16] for start in range(16)] * 2
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(classifier.predict, parts)) == [classifier.predict(part) for part in parts]


def test_a_pickle_is_small_and_its_copies_load_the_model_once(own_model, texts, monkeypatch):
    monkeypatch.chdir(own_model.parent)
    monkeypatch.delenv("CNEWSCLS_MODEL", raising=False)
    original = Classifier.load(device="cpu")
    pickled, loads, load = pickle.dumps(original), [], Scorer.load
    assert len(pickled) < 1000
    monkeypatch.chdir(own_model)
    monkeypatch.setattr(Scorer, "load", lambda *arguments: loads.append(arguments) or load(*arguments))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: pickle.loads(pickled).predict(texts[:5]), range(8)))
    assert answers == [original.predict(texts[:5])] * 8
    assert len(loads) == 1


def test_other_processes_give_the_same_answers_or_report_a_changed_model(classifier, own_model, texts):
    stale = Classifier.load(own_model, device="cpu")
    rename_labels(own_model)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        with pytest.raises(CnewsclsError, match="has changed since this Classifier was loaded"):
            pool.apply_async(stale.predict, [texts]).get(timeout=300)
        assert pool.apply(classifier.predict, [texts]) == classifier.predict(texts)


def test_a_copy_keeps_its_model_when_a_link_is_switched(own_model, tmp_path):
    newer, link = shutil.copytree(own_model, tmp_path / "newer"), tmp_path / "current"
    rename_labels(newer)
    link.symlink_to(own_model)
    original = Classifier.load(link, device="cpu")
    link.unlink()
    link.symlink_to(newer)
    assert pickle.loads(pickle.dumps(original)).labels == original.labels != Classifier.load(link).labels
