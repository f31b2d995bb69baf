"""Finished output folders and a half-written journal, as the first release left them. Never regenerate them.

They were made with the cascade in format-1.tar.xz.
"""

import dataclasses
import json
import os
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import cnewscls
from cnewscls import bundle
from cnewscls.errors import OutputError
from cnewscls.settings.fields import setting, stored
from cnewscls.settings.scoring import ColumnOptions
from tests.batch.jobs import assert_same


@pytest.fixture
def about(tmp_path, monkeypatch):
    for name in ("format-1", "format-1-jobs"):
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz")) as archive:
            archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    found = json.loads(Path("jobs/about.json").read_bytes())
    for path, time in found["mtime_ns"].items():  # tar rounds them
        os.utime(path, ns=(time, time))
    return found


def set_max_chars(count):
    bundle.write_manifest(
        Path("cascade"), dataclasses.replace(bundle.read_manifest("cascade"), max_chars=count)
    )


# The first release's hash left max_chars out, so a model with another limit made these very same records.
@pytest.mark.parametrize("max_chars", [10_000, 500])
@pytest.mark.parametrize("name", ["plain", "options"])
def test_a_finished_folder_is_skipped(about, name, max_chars):
    set_max_chars(max_chars)
    summary = cnewscls.classify("jobs/crawl", f"jobs/{name}", model="cascade", **about["options"][name])
    assert (summary["files"]["done"], summary["files"]["skipped"]) == (0, 2)


def test_a_finished_folder_is_kept_under_another_model(about):
    summary = cnewscls.classify("jobs/crawl", "jobs/plain", model="textrnn", keep_finished=True)
    assert (summary["files"]["done"], summary["files"]["skipped"]) == (0, 2)


@pytest.mark.parametrize("max_chars", [10_000, 500])
def test_a_half_written_journal_is_resumed(about, max_chars):
    set_max_chars(max_chars)
    summary = cnewscls.classify("jobs/in.parquet", "jobs/out.parquet", model="cascade", device="cpu")
    assert 500 <= summary["resumed_rows"] < summary["rows"] == 1200
    assert_same(pq.read_table("jobs/out.parquet"), expected := pq.read_table("jobs/expected.parquet"))
    assert summary["mean_confidence"] == pytest.approx(
        expected["pred_confidence"].to_pandas().mean(), abs=1e-5
    )


def test_a_stored_model_keeps_its_hash(about):
    assert bundle.read_manifest("cascade").model_hash("fp32") == about["model_hash"]


def test_models_that_differ_only_in_max_chars_are_told_apart(about):
    set_max_chars(500)
    cnewscls.classify("jobs/crawl", "new", model="cascade")
    set_max_chars(5000)
    with pytest.raises(OutputError, match="another model"):
        cnewscls.classify("jobs/crawl", "new", model="cascade")


def test_a_new_option_is_stored_only_when_it_is_set():
    @dataclasses.dataclass(frozen=True)
    class Later(ColumnOptions):
        added: int = setting(0, "An option of a later release.")

    assert stored(Later()) == {"top_k": 1, "min_confidence": 0.0, "probabilities": False, "prefix": "pred_"}
    assert stored(Later(added=1)) == stored(Later()) | {"added": 1}
