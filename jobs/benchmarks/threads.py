"""How fast one Parquet file could go with many cores: threads.py MODEL IN.parquet

The job runs with the threads that a machine with twelve cores would have for reading and writing. Each kind
of thread's CPU time is measured, and gives the rate at which those threads would always be busy.
"""

import sys
import threading
import time
from collections import Counter

from datasets import print_table
from timing import OUT

import cnewscls
from cnewscls.formats import columnar

KINDS = {
    "cnewscls-parquet": ("Decoding row groups", columnar.MAX_THREADS),
    "cnewscls-read": ("Passing batches on", 1),
    "cnewscls-write": ("Compressing row groups", columnar.MAX_THREADS),
    "cnewscls-output": ("Writing", 1),
    "MainThread": ("Ordering and the journal", 1),
}


def thread_seconds(model: str, path: str, **options: object) -> tuple[int, Counter[str]]:
    spent, run = Counter[str](), threading.Thread.run

    def measured(thread: threading.Thread) -> None:
        run(thread)
        spent[thread.name.rpartition("_")[0]] += time.thread_time()

    OUT.unlink(missing_ok=True)
    threading.Thread.run, start = measured, time.thread_time()
    rows = cnewscls.classify(path, OUT, model=model, device="cpu", workers=1, **options)["rows"]
    threading.Thread.run, spent["MainThread"] = run, time.thread_time() - start
    return rows, spent


def main(model: str, path: str) -> None:
    columnar.usable_cores = lambda: columnar.CORES_PER_THREAD * columnar.MAX_THREADS
    thread_seconds(model, path)  # the imports are not a cost of each row
    runs = [thread_seconds(model, path), thread_seconds(model, path, keep_columns=["gold"])]
    table = [["Threads", "How many", "Microseconds a row", "Rows a second", "Without the text in the output"]]
    for kind, (title, count) in KINDS.items():
        rates = (f"{count * rows / spent[kind]:,.0f}" if spent[kind] else "" for rows, spent in runs)
        table.append([title, str(count), f"{1e6 * runs[0][1][kind] / runs[0][0]:.1f}", *rates])
    print_table(table)
    OUT.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
