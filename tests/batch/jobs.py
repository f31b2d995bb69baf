"""Making inputs, comparing outputs, and real processes to kill."""

import subprocess
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH = 8192  # the reader's rows a batch


def make_table(sample_rows, rows, first=0):
    picks = np.random.default_rng(first).integers(len(sample_rows), size=rows)
    texts = pa.array([text for _, text in sample_rows]).take(picks)
    return pa.table({"id": np.arange(first, first + rows), "text": texts})


def write(table, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)
    return path


def assert_same(found, expected):
    """Row for row, with confidences to the tolerance that batching is allowed."""
    assert found.drop_columns("pred_confidence").equals(expected.drop_columns("pred_confidence"))
    np.testing.assert_allclose(found["pred_confidence"], expected["pred_confidence"], atol=1e-5)


def names_in(folder):
    """Every file but the completion markers, hidden ones too."""
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(path.as_posix() for path in paths if path.parts[0] != "_receipts")


def size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def start_cli(*args, **popen):
    command = [sys.executable, "-m", "cnewscls", *map(str, args)]
    return subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", **popen)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not (found := condition()):
        assert process.poll() is None, f"it ended first: {process.stderr and process.stderr.read()}"
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def interrupt_after(rows):
    """A progress callback that acts as Ctrl-C does."""

    def progress(text, fraction):
        if int(text.split(" rows")[0].split()[-1].replace(",", "")) >= rows:
            raise KeyboardInterrupt

    return progress
