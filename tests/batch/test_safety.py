"""A job harms no file, loses no row and shows no secret."""

import errno
import json
import os
import shutil
import subprocess

import filelock
import pyarrow.parquet as pq
import pytest

from cnewscls.batch.labelling import Labeller
from cnewscls.errors import InputError, OutputError, UsageError, without_secrets
from tests.batch.jobs import names_in, start_cli, wait_until, write


@pytest.fixture
def crawl(tmp_path, rows, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write(rows(5), tmp_path / "in" / "a.parquet").parent


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "summary",
    [
        "in/a.parquet",
        "link",
        "out/a.parquet",
        "out/gone.parquet",
        "out/_SUCCESS",
        "m/manifest.json",
        "m/serving/folding.npy",
        "classes",
    ],
)
def test_the_summary_replaces_no_input_output_or_model_file(tmp_path, classify, crawl, tiny_model, summary):
    shutil.copytree(tiny_model, "m")
    shutil.copy("in/a.parquet", "in/gone.parquet")
    (tmp_path / "classes").write_text("体育\n", "utf-8")
    classify("in", "out", model="m", class_list="classes")
    os.remove("in/gone.parquet")
    os.symlink("in/a.parquet", "link")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="and the summary"):
        classify("in", "out", model="m", class_list="classes", summary=summary)
    assert contents(tmp_path) == before


def test_a_summary_may_lie_beside_the_outputs_and_the_model(classify, crawl, tiny_model):
    shutil.copytree(tiny_model, "m")
    for summary in ("out/summary.json", "m/summary.json") * 2:
        assert classify("in", "out", model="m", summary=summary)["files"]["total"] == 1


def test_other_commands_follow_the_same_rule(tmp_path, run_cli, tiny_model, sample_rows):
    (tmp_path / "lab").mkdir()
    for name in ("d.html", "lab/a.tsv"):
        (tmp_path / name).write_text("".join(f"{label}\t{text}\n" for label, text in sample_rows), "utf-8")
    before = contents(tmp_path)
    for command in (
        ["evaluate", "d.html", "--report", "d.html", "--model", tiny_model],
        ["audit", "lab", "lab/a.tsv", "--overwrite"],
    ):
        done = run_cli(*command, cwd=tmp_path)
        assert done.returncode == 2 and "is both the input and the" in done.stderr
    assert contents(tmp_path) == before


def test_the_summary_replaces_no_file_of_another_kind(tmp_path, classify, crawl):
    (tmp_path / "mine.json").write_text('{"rows": 1}')
    with pytest.raises(OutputError, match="is not a summary"):
        classify("in", "out", summary="mine.json", overwrite=True)
    assert names_in(tmp_path) == ["in/a.parquet", "mine.json"]


def test_classify_cannot_be_told_to_leave_out_rows(classify, crawl):
    with pytest.raises(UsageError, match="no setting 'skip_bad_rows'"):
        classify("in", "out", skip_bad_rows=True)


def test_a_folder_job_removes_a_dead_writers_file_and_spares_a_living_ones(
    tmp_path, classify, crawl, tiny_model
):
    other = start_cli("classify", "-", "out/x.csv", "--model", tiny_model, stdin=subprocess.PIPE)
    other.stdin.write("球队赢得比赛\n" * 15_000)
    other.stdin.flush()
    wait_until(lambda: list(tmp_path.glob("out/.x.csv.*.tmp")), other)
    (tmp_path / "out/.y.csv.0123abcd.tmp").write_text("half")
    classify("in", "out")
    errors = other.communicate(timeout=120)[1]
    assert other.returncode == 0, errors
    assert names_in(tmp_path / "out") == ["_SUCCESS", "a.parquet", "x.csv"]


@pytest.mark.skipif(not hasattr(os, "setxattr"), reason="needs extended attributes")
def test_a_finished_output_is_recognised_until_anything_changes(classify, crawl, rows, monkeypatch):
    classify("in/a.parquet", "out.parquet")
    with monkeypatch.context() as patch:
        patch.setattr(Labeller, "load", None)
        assert classify("in/a.parquet", "out.parquet")["files"]["skipped"] == 1
    with pytest.raises(OutputError, match="already exists"):
        classify("in/a.parquet", "out.parquet", top_k=2)
    write(rows(6), crawl / "a.parquet")
    with pytest.raises(OutputError, match="already exists"):
        classify("in/a.parquet", "out.parquet")


def test_the_longest_legal_names_work(tmp_path, classify, crawl):
    longest = "长" * 82 + "a.parquet"
    os.rename("in/a.parquet", f"in/{longest}")
    for last in "ab":
        (crawl / f"{'n' * 250}{last}.txt").write_text("球队赢了\n", "utf-8")
    assert classify(f"in/{longest}", longest)["rows"] == 5
    assert classify("in", "out")["files"]["done"] == classify("in", "out")["files"]["skipped"] == 3
    assert len(pq.read_table(f"out/{longest}")) == 5
    os.remove(f"in/{longest}")
    assert classify("in", "out")["files"]["orphans"] == [longest]


@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_file_system_without_locks_works_or_is_named(tmp_path, classify, crawl, monkeypatch):
    def failing(code):
        def flock(*arguments):
            raise OSError(code, os.strerror(code))

        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)

    failing(errno.ENOSYS)
    assert filelock.FileLock is not filelock.SoftFileLock
    assert classify("in/a.parquet", "out.parquet")["rows"] == 5
    assert names_in(tmp_path) == ["in/a.parquet", "out.parquet"]
    failing(errno.ENOLCK)
    with pytest.raises(OutputError, match=r"other\.parquet lies on a file system that gives no locks"):
        classify("in/a.parquet", "other.parquet")


def test_an_output_is_synced_before_and_its_folder_after_the_rename(tmp_path, classify, crawl, monkeypatch):
    seen = []
    monkeypatch.setattr(
        os, "fsync", lambda file: seen.append((os.fstat(file).st_ino, os.path.exists("out.csv")))
    )
    classify("in/a.parquet", "out.csv")
    assert seen == [(os.stat("out.csv").st_ino, False), (tmp_path.stat().st_ino, True)]


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("read s3://key:se/cret@news/a.csv?region=x now", "read s3://news/a.csv?region=x now"),
        ("abfs://box/a.csv?sv=1&sig=secret&x=1", "abfs://box/a.csv?sv=1&sig=&x=1"),
        ("hdfs://host:9000/a@b.csv", "hdfs://host:9000/a@b.csv"),
        ("abfs://box@account/a.csv", "abfs://box@account/a.csv"),
    ],
)
def test_only_secrets_are_left_out_of_a_name(text, shown):
    assert without_secrets(text) == str(InputError(text)) == shown


def test_the_report_is_plain_text_with_unsure_rows_apart(tmp_path, run_cli, train_tiny, sample_rows):
    rows = "".join(f"\x1b[2J{label}\t{text}\n" for label, text in sample_rows)
    (tmp_path / "rows.txt").write_text(rows, "utf-8")
    western = {"cwd": tmp_path, "env": {"PYTHONIOENCODING": "cp1252"}}
    trained = run_cli("train", "--train", "rows.txt", "--arch", "ngram", **western)
    run_cli("export-onnx", **western)
    done = run_cli("classify", "rows.txt", "out.csv", "--min-confidence", 1, "--summary", "s.json", **western)
    for text in (trained.stdout, trained.stderr, done.stderr):
        assert "[2J体育" in text and "\x1b" not in text
    assert "Labels of the unsure rows:" in done.stderr and "Labels:" not in done.stderr
    summary = json.loads((tmp_path / "s.json").read_bytes())
    assert summary["unsure_labels"] == summary["labels"]
