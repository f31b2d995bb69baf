import os
from pathlib import Path

import pytest

import cnewscls  # noqa: F401  (turns onnxruntime's telemetry off before any test imports it)

ROOT = Path(__file__).parent.parent


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("CNEWSCLS_DATA", ROOT.parent / "shared" / "data"))
    if not (folder / "cnews").is_dir():
        pytest.skip("needs the real data in CNEWSCLS_DATA")
    return folder
