"""onnxruntime alone on the batches of ids that the job would make: bare_onnx.py MODEL IN.parquet THREADS

It prints the seconds spent running them; making them is not counted.
"""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from cnewscls.formats.reader import open_input
from cnewscls.inference.runners import CPU_ROWS, CPU_WORDS, Feed, by_length
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import RuntimeOptions


def feeds(scorer: Scorer, path: str, max_words: int, max_rows: int) -> Iterator[Feed]:
    with open_input(path, ReadOptions(), batch_bytes=scorer.batch_bytes) as source:
        for batch in source.batches():
            texts = scorer.cleaner(source.texts(batch), scorer.max_chars).texts
            ids = scorer.stages[0].tokenizer(texts, np.arange(len(texts))).ids
            yield from (ids.feed(rows) for rows in by_length(ids.lengths, max_words, max_rows))


def main(model: str, path: str, threads: str) -> None:
    scorer = Scorer.load(model, RuntimeOptions("cpu"))
    ready = list(feeds(scorer, path, CPU_WORDS, CPU_ROWS))
    start = time.perf_counter()
    with ThreadPoolExecutor(int(threads)) as pool:
        list(pool.map(lambda arrays: scorer.stages[0].runner.session.run(None, arrays), ready))
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
