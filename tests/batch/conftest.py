import functools

import pyarrow.parquet as pq
import pytest

import cnewscls
from tests.batch.jobs import BATCH, make_table, write


@pytest.fixture(scope="session")
def classify(tiny_model):
    return functools.partial(cnewscls.classify, model=tiny_model, device="cpu")


@pytest.fixture(scope="session")
def rows(sample_rows):
    return functools.partial(make_table, sample_rows)


@pytest.fixture(scope="session")
def big(tmp_path_factory, rows):
    """A file of many batches. Shared: do not change it."""
    return write(rows(9 * BATCH + 5), tmp_path_factory.mktemp("big") / "in.parquet")


@pytest.fixture(scope="session")
def big_labelled(big, classify):
    """What one uninterrupted thread makes of it."""
    classify(big, big.with_name("expected.parquet"), workers=1)
    return pq.read_table(big.with_name("expected.parquet"))
