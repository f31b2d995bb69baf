import csv

import pytest

from cnewscls.inference.scorer import Scorer
from cnewscls.settings.scoring import RuntimeOptions


@pytest.fixture
def scorer_of(model_of):
    return lambda arch: Scorer.load(model_of(arch), RuntimeOptions(device="cpu"))


@pytest.fixture
def write_csv(tmp_path):
    def write(rows, header=("label", "text"), name="rows.csv"):
        with open(tmp_path / name, "w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def shifted_rows(sample_rows):
    """Every text under the next class's label."""
    labels = sorted({label for label, _ in sample_rows})
    return [(labels[labels.index(label) - 1], text) for label, text in sample_rows]
