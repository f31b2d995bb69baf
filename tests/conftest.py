import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

import cnewscls
from cnewscls import bundle

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "jobs" / "demo" / "sample"
# The PATH on which a shell script finds this environment's commands.
SCRIPT_PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("CNEWSCLS_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "cnews").is_dir():
        pytest.skip("needs the real data in CNEWSCLS_DATA")
    return folder


def read_sample(split):
    lines = (SAMPLE / f"cnews.{split}.txt").read_text("utf-8").splitlines()
    return [tuple(line.split("\t")) for line in lines]


@pytest.fixture(scope="session")
def sample_rows():
    return read_sample("train")


@pytest.fixture(scope="session")
def train_tiny():
    """Train a small character model on the sample, in a second or two. Returns the metrics."""

    def train(model, **settings):
        data = {split: SAMPLE / f"cnews.{split}.txt" for split in ("train", "val", "test")}
        small = {"segmenter": "char", "embedding_dim": 24, "hidden_size": 12, "epochs": 6, "batch_size": 16}
        return cnewscls.train(model=model, **data | small | {"learning_rate": 0.02} | settings)

    return train


@pytest.fixture(scope="session")
def model_of(tmp_path_factory, train_tiny):
    """An exported model of an architecture, or "cascade". Shared: copy it before changing it."""

    @functools.cache
    def model(arch):
        folder = tmp_path_factory.mktemp(arch) / "model"
        train_tiny(folder, **({"cascade": True} if arch == "cascade" else {"arch": arch}))
        if arch == "cascade":
            open_gate(folder)
        cnewscls.export_onnx(folder)
        return folder

    return model


def open_gate(folder):
    """On so few rows the network seldom earns its place, and tests need some rows to reach it."""
    manifest = bundle.read_manifest(folder)
    gate = dataclasses.replace(manifest.ngram, pass_below=0.9)
    bundle.write_manifest(folder, dataclasses.replace(manifest, stages=(gate, manifest.network)))


@pytest.fixture(scope="session")
def tiny_model(model_of):
    return model_of("textrnn-att")


@pytest.fixture(scope="session")
def tiny_cascade(model_of):
    return model_of("cascade")


@pytest.fixture(scope="session")
def run_cli():
    def run(*args, input=None, cwd=None, env=None):
        command = [sys.executable, "-m", "cnewscls", *map(str, args)]
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        return subprocess.run(
            command, input=input, cwd=cwd, env=environment, capture_output=True, encoding="utf-8", timeout=600
        )

    return run
