"""Finished output folders and half-written journals, as releases left them. Never regenerate them.

Those of formats 1 and 3 were made with the model `cascade`, and format 2's with `several`
and `early-exit`.
"""

import dataclasses
import json
import os
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import cnewscls
from cnewscls import bundle
from cnewscls.batch.file import FINISHED
from cnewscls.errors import InputError, OutputError
from cnewscls.settings.fields import setting, stored
from cnewscls.settings.scoring import ColumnOptions
from tests.annotating.server import serving
from tests.batch.jobs import assert_same, names_in


def unpack(*names):
    for name in names:
        with tarfile.open(Path(__file__).parent / f"{name}.tar.xz") as archive:
            archive.extractall(filter="data")
    found = json.loads(Path("jobs/about.json").read_bytes())
    for path, time in found["mtime_ns"].items():  # tar rounds them
        os.utime(path, ns=(time, time))
    return found


@pytest.fixture
def about(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("format-1", "format-1-jobs")


@pytest.fixture
def second(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return unpack("format-2/models", "format-2/jobs")


def done_and_skipped(output, model, **options):
    files = cnewscls.classify("jobs/crawl", output, model=model, **options)["files"]
    return files["done"], files["skipped"]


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


@pytest.mark.parametrize("name", ["plain", "options", "skipping"])
def test_format_2_s_folder_is_skipped_whatever_defaults_have_changed(second, name):
    for flags in ({}, {"overwrite": True}):
        assert done_and_skipped(f"jobs/{name}", "several", **second["options"][name], **flags) == (0, 2)
    assert bundle.read_manifest("several").model_hash("fp32") == second["model_hash"]


def test_format_2_s_journal_is_resumed(second):
    summary = cnewscls.classify("jobs/in.parquet", "jobs/out.parquet", model="several", keep_columns="id")
    assert 250 <= summary["resumed_rows"] < summary["rows"] == 600
    found, expected = (pq.read_table(f"jobs/{name}.parquet") for name in ("out", "expected"))
    assert found["pred_labels"].equals(expected["pred_labels"])
    assert sum(summary["labels"].values()) == sum(map(len, expected["pred_labels"]))


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_format_2_s_finished_file_is_not_labelled_again(second):
    os.setxattr("jobs/finished.csv", FINISHED, second["seal"].encode())
    summary = cnewscls.classify("jobs/crawl/b.csv", "jobs/finished.csv", model="several")
    assert (summary["files"]["skipped"], summary["rows"]) == (1, 8)


def test_work_with_an_early_exit_is_another_model_s(second):
    with pytest.raises(OutputError, match="another model"):
        done_and_skipped("jobs/early-exit", "early-exit")
    assert done_and_skipped("jobs/early-exit", "early-exit", keep_finished=True) == (0, 2)
    assert done_and_skipped("jobs/early-exit", "early-exit", overwrite=True) == (2, 0)
    assert not cnewscls.classify("jobs/in.parquet", "jobs/early-exit.parquet", model="early-exit")[
        "resumed_rows"
    ]


def test_an_older_folder_s_output_is_replaced_unasked_only_once_its_input_is_known(second):
    shutil.copytree("jobs/crawl", "other", copy_function=shutil.copy)
    with pytest.raises(InputError, match="2 of 2 files failed"):
        cnewscls.classify("other", "jobs/plain", model="several")
    assert done_and_skipped("jobs/plain", "several") == (0, 2)
    os.utime("jobs/crawl/b.csv")
    assert done_and_skipped("jobs/plain", "several") == (1, 1)


def test_an_older_folder_is_written_in_another_format_without_doubling_its_rows(second):
    assert done_and_skipped("jobs/plain", "several", output_format="jsonl", overwrite=True) == (2, 0)
    assert names_in(Path("jobs/plain")) == ["_SUCCESS", "b.jsonl", "day=1/a.jsonl"]


def test_format_3_s_folder_journal_and_saved_answers_are_taken_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack("format-3/models", "format-3/jobs")
    assert done_and_skipped("jobs/plain", "cascade") == (0, 2)
    summary = cnewscls.classify("jobs/in.parquet", "jobs/out.parquet", model="cascade")
    assert 0 < summary["resumed_rows"] < summary["rows"]
    assert_same(*(pq.read_table(f"jobs/{name}.parquet") for name in ("out", "expected")))
    with serving(lambda text: "体育") as server:
        settings = {"classes": "jobs/classes.csv", "llm": "replay", "llm_url": server.url, "rows": 25}
        assert cnewscls.annotate("train.txt", "jobs/answers.csv", **settings)["rows"] == 25
    assert len(server.asked) == 5


def test_a_new_option_is_stored_only_when_it_is_set():
    @dataclasses.dataclass(frozen=True)
    class Later(ColumnOptions):
        added: int = setting(0, "An option of a later release.")

    assert (stored(Later(top_k=2)), stored(Later(added=1))) == ({"top_k": 2}, {"added": 1})
