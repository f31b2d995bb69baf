"""Rates on a CUDA GPU: a cnews epoch, and the default network from Parquet to Parquet.

python jobs/benchmarks/gpu.py DATA [--device cuda] [--rows 500000]
"""

import argparse
import re
from pathlib import Path

from datasets import RUNS, find, print_table, repeated, run, trained
from timing import interleave, ours


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=500_000)
    args = parser.parse_args()
    RUNS.mkdir(parents=True, exist_ok=True)
    splits = (f"--{split}={find(args.data, 'cnews', split)}" for split in ("train", "val", "test"))
    model = trained(f"on-{args.device.replace(':', '')}", "--device", args.device, *splits)
    print(run("export-onnx", "--model", model, "--precision", "fp16"))
    print(run("info", "--model", model))
    log = (model / "training" / "train.log").read_text("utf-8")
    print("Seconds an epoch:", ", ".join(re.findall(r"Epoch \d+ \((\d+) s\)", log)), end="\n\n")
    rows = repeated(args.data, "cnews", args.rows)
    jobs = {each: ours(model, rows, "--precision", each, device=args.device) for each in ("fp32", "fp16")}
    print_table(interleave(jobs, 3))


if __name__ == "__main__":
    main()
