"""What one thread can feed a GPU: host_feed.py MODEL IN.parquet

It reads, cleans, segments and pads into CUDA-sized batches, runs none of them, and prints its seconds.
"""

import sys
import time

from bare_onnx import feeds

from cnewscls.inference.runners import CUDA_ROWS, CUDA_WORDS
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.scoring import RuntimeOptions


def main(model: str, path: str) -> None:
    scorer = Scorer.load(model, RuntimeOptions("cpu"))
    start = time.perf_counter()
    for _ in feeds(scorer, path, CUDA_WORDS, CUDA_ROWS):
        pass
    print(time.perf_counter() - start)


if __name__ == "__main__":
    main(*sys.argv[1:])
