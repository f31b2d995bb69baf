import contextlib
import logging
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cnewscls.batch.file import FINISHED
from cnewscls.batch.journal import Journal
from cnewscls.errors import InputError, OutputError
from cnewscls.inference.scorer import Scorer
from tests.batch.jobs import BATCH, assert_same, interrupt_after, names_in, size, start_cli, wait_until, write


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.parquet"


@pytest.fixture
def journal(tmp_path):
    return tmp_path / ".out.parquet.journal"


@pytest.fixture
def small_batches(monkeypatch):
    """Sets the bytes a batch, as another device would."""
    load = Scorer.load

    def choose(batch_bytes):
        def load_small(*args):
            scorer = load(*args)
            scorer.batch_bytes = batch_bytes
            return scorer

        monkeypatch.setattr(Scorer, "load", load_small)

    choose(20_000)
    return choose


@pytest.fixture
def interrupted(tmp_path, output, classify, rows, small_batches):
    """An input of many small batches, whose job was stopped halfway."""
    source = write(rows(2000), tmp_path / "in.parquet")
    with pytest.raises(KeyboardInterrupt):
        classify(source, output, progress=interrupt_after(1000))
    return source


@pytest.fixture
def expected(tmp_path_factory, classify, interrupted):
    path = tmp_path_factory.mktemp("expected") / "out.parquet"
    summary = classify(interrupted, path)
    return pq.read_table(path), summary


@pytest.mark.parametrize("seed", [1, 2])
def test_a_job_killed_again_and_again_gives_an_uninterrupted_runs_rows(
    seed, tmp_path, output, journal, classify, tiny_model, big, big_labelled
):
    chance = random.Random(seed)
    output.write_text("yesterday's")
    for signum in chance.sample([signal.SIGKILL, signal.SIGTERM, signal.SIGINT], 3):
        goal = size(journal) + chance.randrange(100, 30_000)
        job = start_cli(
            *("classify", big, output, "--model", tiny_model, "--overwrite", "--workers", 1),
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's `&` turns it off
        )
        wait_until(lambda goal=goal: size(journal) >= goal, job)
        job.send_signal(signum)
        errors = job.communicate(timeout=120)[1]
        assert job.returncode != 0 and "Traceback" not in errors
        assert output.read_text() == "yesterday's"

    summary = classify(big, output, overwrite=True, workers=2)
    assert 2 * BATCH <= summary["resumed_rows"] < summary["rows"]
    assert_same(pq.read_table(output), big_labelled)
    assert names_in(tmp_path) == ["out.parquet"]


def test_a_full_disk_is_a_clear_error_and_costs_no_finished_work(
    tmp_path, output, classify, tiny_model, big, big_labelled
):
    resource = pytest.importorskip("resource")
    limit = size(big.with_name("expected.parquet")) // 2
    job = start_cli(
        *("classify", big, output, "--model", tiny_model),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    errors = job.communicate(timeout=300)[1]
    assert job.returncode == 1 and "Traceback" not in errors
    assert "out.parquet" in errors.splitlines()[-1] and "File too large" in errors
    assert names_in(tmp_path) == [".out.parquet.journal"]
    assert classify(big, output)["resumed_rows"] >= BATCH
    assert_same(pq.read_table(output), big_labelled)


def test_only_unfinished_rows_are_scored_even_with_other_batches(
    output, classify, interrupted, expected, small_batches, monkeypatch
):
    scored, score = [], Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda self, texts: scored.append(len(texts)) or score(self, texts))
    small_batches(47_000)
    summary = classify(interrupted, output, workers=3)
    assert sum(scored) == 2000 - summary["resumed_rows"] <= 1000
    assert_same(pq.read_table(output), expected[0])
    assert [summary[key] for key in ("labels", "rates")] == [expected[1][key] for key in ("labels", "rates")]


@pytest.mark.parametrize("damage", ["cut", "flipped", "zeros", "doubled"])
def test_a_torn_journal_is_survived(damage, output, journal, classify, interrupted, expected):
    sound, chance = journal.read_bytes(), random.Random(damage)
    resumed = set()
    for at in [5, *(chance.randrange(len(sound)) for _ in range(4))]:
        damaged = {
            "cut": sound[:at],
            "flipped": sound[:at] + bytes([sound[at] ^ 0x80]) + sound[at + 1 :],
            "zeros": sound[:at] + bytes(len(sound) - at),
            "doubled": sound + sound[sound.index(b"\n") + 1 :],
        }
        journal.write_bytes(damaged[damage])
        with pytest.raises(KeyboardInterrupt):
            classify(interrupted, output, overwrite=True, progress=interrupt_after(1500))
        resumed.add(classify(interrupted, output, overwrite=True)["resumed_rows"])
        assert_same(pq.read_table(output), expected[0])
    assert min(resumed) >= 1500


def test_another_input_with_the_same_size_and_time_is_noticed(
    tmp_path, output, classify, small_batches, sample_rows
):
    source, lines = tmp_path / "in.txt", [f"{text}\n" for _, text in sample_rows] * 8
    source.write_text("".join(lines), "utf-8")
    with pytest.raises(KeyboardInterrupt):
        classify(source, output, progress=interrupt_after(1))
    before = source.stat()
    source.write_text("".join(reversed(lines)), "utf-8")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert classify(source, output)["resumed_rows"] == 0


def test_another_option_or_model_starts_over_with_a_message(
    output, journal, classify, interrupted, tiny_cascade, caplog
):
    kept = journal.read_bytes()
    for change in (
        {"min_confidence": 0.5},
        {"top_k": 2},
        {"text_columns": ["text", "text"]},
        {"model": tiny_cascade},
    ):
        journal.write_bytes(kept)
        caplog.clear()
        with caplog.at_level(logging.WARNING, "cnewscls"):
            assert classify(interrupted, output, overwrite=True, **change)["resumed_rows"] == 0
        assert "Starting over" in caplog.text


def test_a_mistyped_command_or_a_moved_model_costs_no_work(
    tmp_path, output, classify, interrupted, tiny_model
):
    with pytest.raises(InputError):
        classify(interrupted, output, text_columns="txet")
    moved = shutil.copytree(tiny_model, tmp_path / "moved")
    assert classify(interrupted, output, model=moved, keep_columns="id")["resumed_rows"] >= 1000


def test_a_kill_just_after_the_rename_needs_no_overwrite(
    tmp_path, output, classify, interrupted, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "__exit__", lambda self, *failure: self._file.close())
        classify(interrupted, output)
    with contextlib.suppress(AttributeError):
        os.removexattr(output, FINISHED)
    assert classify(interrupted, output)["resumed_rows"] == 2000
    assert names_in(tmp_path) == ["in.parquet", "out.parquet"]


def test_an_input_that_grows_during_the_run_is_not_published(tmp_path, output, classify):
    source = tmp_path / "in.txt"
    source.write_text("球队赢得比赛\n", "utf-8")
    with pytest.raises(InputError, match="changed while it was being read"):
        classify(source, output, progress=lambda *_: source.write_text("球队赢得比赛\n股市上涨\n", "utf-8"))
    assert not output.exists()
    assert classify(source, output)["rows"] == 2


def test_a_second_run_on_one_output_is_refused_and_harms_nothing(
    tmp_path, output, classify, interrupted, expected
):
    refusals = []

    def second_run(text, fraction):
        with pytest.raises(OutputError, match="Another run is writing") as refusal:
            classify(interrupted, output, overwrite=True, top_k=2)
        refusals.append(refusal)

    classify(interrupted, output, progress=second_run)
    assert refusals
    assert_same(pq.read_table(output), expected[0])


@pytest.mark.skipif(not Path("/proc/self/wchan").exists(), reason="needs Linux to see the wait")
def test_sigterm_ends_a_job_that_waits_for_stdin(tmp_path, output, tiny_model):
    job = start_cli(
        "classify", "-", output, "--model", tiny_model, "--format", "lines", stdin=subprocess.PIPE
    )
    job.stdin.write("球队赢得比赛\n" * 300_000)  # more than a pipe holds, so the job is reading
    job.stdin.flush()
    wait_until(lambda: Path(f"/proc/{job.pid}/wchan").read_text().endswith("pipe_read"), job)
    job.terminate()
    assert job.wait(timeout=120) == 1
    assert names_in(tmp_path) == []
    job.stderr.close()
