"""Other pkuseg models, and segmenters saved into a model folder."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from cnewscls.errors import ModelError
from cnewscls.text import pkuseg

SENTENCE = pa.array(["我爱北京天安门"], pa.large_string())
FOUR_TAGS = {"B": 0, "B_single": 1, "I": 2, "I_end": 3}


@pytest.fixture
def texts(corpus_words):
    random = np.random.default_rng(0)
    return ["".join(random.choice([*corpus_words, " ", "7", "龘"], random.integers(25))) for _ in range(200)]


@pytest.fixture
def saved(tmp_path):
    pkuseg.create(None, ["爱北京"]).save(tmp_path / "saved")
    yield tmp_path / "saved"
    shutil.rmtree(tmp_path / "saved")


@pytest.mark.parametrize(
    "kind", [{"decimals": 0}, {"decimals": 16, "pickled": True}], ids=["many ties", "full precision"]
)
def test_an_own_model_runs_in_the_kernel(own_model, reference_for, texts, caplog, kind):
    folder = own_model(**kind)
    assert reference_for(folder).check(pkuseg.create(str(folder), []), texts) == 0
    assert "library" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "reason"),
    [({"tags": FOUR_TAGS, "pickled": True}, "tags"), ({"extra": "ww.l.**noWord*北京"}, "absent words")],
)
def test_an_unusual_model_runs_in_the_library(
    own_model, reference_for, texts, tmp_path, caplog, kind, reason
):
    folder, words = own_model(**kind), tmp_path / "words.txt"
    words.write_text("民银\n", "utf-8")
    reference = reference_for(folder).with_user_dict(words)
    pkuseg.create(str(folder), ["民银"]).save(tmp_path / "saved")
    assert reason in caplog.text
    assert caplog.records[-1].levelname == "WARNING"
    shutil.rmtree(folder)

    segmenter = pkuseg.load(tmp_path / "saved")
    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda part: reference.check(segmenter, texts[part::4]), range(4))) == 0
    assert {path.suffix for path in (tmp_path / "saved").iterdir()} == {".json", ".msgpack", ".npy", ".npz"}

    (tmp_path / "saved" / "features.msgpack").rename(tmp_path / "saved" / "features.pkl")
    with pytest.raises(ModelError, match=r"features\.msgpack: the file is missing"):
        pkuseg.load(tmp_path / "saved")


def test_two_runs_that_start_together_build_the_tables_once(own_model, tmp_path):
    script = "import logging, sys; logging.basicConfig(level='INFO'); from cnewscls.text import pkuseg; "
    command = [sys.executable, "-c", script + "pkuseg.create(sys.argv[1], [])", own_model()]
    env = {**os.environ, "CNEWSCLS_CACHE": str(tmp_path / "cache")}
    runs = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    logs = "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0], logs
    assert logs.count("Building") == 1
    assert len(list(tmp_path.glob("cache/*/pkuseg.json"))) == 1


def test_a_folder_without_a_model_is_named(tmp_path):
    with pytest.raises(ModelError, match=r"no pkuseg model in it.*weights\.npz"):
        pkuseg.create(str(tmp_path), [])


@pytest.mark.parametrize("name", ["weights.npz", "features.msgpack", "features.pkl"])
def test_a_truncated_model_is_refused(own_model, name):
    path = own_model(pickled=name.endswith("pkl")) / name
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(ModelError, match="not a usable pkuseg model"):
        pkuseg.create(str(path.parent), [])


def test_a_pickle_of_more_than_plain_data_is_refused(own_model):
    folder = own_model(pickled=True)
    (folder / "features.pkl").write_bytes(pickle.dumps({"unigram": range(3)}))
    with pytest.raises(ModelError, match=r"asks to run builtins\.range"):
        pkuseg.create(str(folder), [])


def test_a_saved_segmenter_is_small_plain_and_whole(saved):
    files = list(saved.iterdir())
    assert sum(path.stat().st_size for path in files) <= 64_000_000
    assert {(path.suffix, path.lstat().st_nlink) for path in files} == {(".json", 1), (".npy", 1)}
    segmenter = pkuseg.load(saved)
    segmenter.save(saved)
    for loaded in (segmenter, pkuseg.load(saved)):
        assert loaded.segment(SENTENCE).to_lists() == [["我", "爱北京", "天安门"]]


def test_loading_imports_nothing_heavy(saved):
    script = "import pathlib, sys; from cnewscls.text import pkuseg; pkuseg.load(pathlib.Path(sys.argv[1])); "
    command = [sys.executable, "-c", script + "print(*sys.modules)", saved]
    modules = set(subprocess.run(command, capture_output=True, text=True, check=True).stdout.split())
    assert "cnewscls.text.pkuseg" in modules
    assert not modules & {"spacy_pkuseg", "pypi_simple", "requests", "scipy.sparse", "scipy.linalg", "srsly"}


def test_newer_tables_are_refused(saved):
    header = json.loads((saved / "pkuseg.json").read_text())
    (saved / "pkuseg.json").write_text(json.dumps({**header, "version": header["version"] + 1}))
    with pytest.raises(ModelError, match="Upgrade cnewscls"):
        pkuseg.load(saved)


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "pkuseg-grams.npy", 1000),
        lambda folder: (folder / "pkuseg-user.npy").unlink(),
        lambda folder: (folder / "pkuseg.json").write_text("{"),
        lambda folder: shutil.copyfile(folder / "pkuseg-user.npy", folder / "pkuseg-links.npy"),
        lambda folder: np.load(folder / "pkuseg-symbols.npy", "r+").fill(65535),
    ],
    ids=["truncated", "missing", "bad header", "mixed up", "overwritten"],
)
def test_damaged_tables_are_refused(saved, damage):
    damage(saved)
    with pytest.raises(ModelError, match="missing or damaged"):
        pkuseg.load(saved)
