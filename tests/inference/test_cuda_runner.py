"""CudaRunner's queue and its answer to a full GPU, around a real session on the CPU."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

from cnewscls.errors import DeviceError
from cnewscls.inference import runners
from cnewscls.inference.sessions import session_options, smallest_network
from cnewscls.text.rows import Ids, offsets_of

ARENA_FULL = "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 1073741824"
PATIENCE = 30  # seconds; spent only when a test fails


class Gpu:
    """Runs a real session, after showing each batch to `before`."""

    def __init__(self, before=lambda ids: None):
        self.session = ort.InferenceSession(smallest_network(), session_options(), ["CPUExecutionProvider"])
        self.get_inputs = self.session.get_inputs
        self.before = before
        self.shapes = []

    def run(self, outputs, arrays):
        self.before(arrays["ids"])
        self.shapes.append(arrays["ids"].shape)
        return self.session.run(outputs, arrays)


def holding(words, message=ARENA_FULL):
    def before(ids):
        if ids.size > words:
            raise RuntimeError(message)

    return Gpu(before)


def rows(seed=0, count=200):
    random = np.random.default_rng(seed)
    lengths = random.integers(1, 20, count)
    return Ids(random.integers(-2, 3, lengths.sum(), np.int32), offsets_of(lengths))


def assert_as_on_the_cpu(logits, ids):
    expected = runners.CpuRunner(Gpu())(ids)
    assert len(np.unique(expected)) > len(expected) / 2  # so that a wrong order shows
    np.testing.assert_allclose(logits, expected, atol=1e-6)


def runner_for(gpu, max_words):
    runner = runners.CudaRunner(gpu, "cuda:0")
    runner.max_words = max_words
    return runner


def test_batches_are_sized_by_words_and_rows_come_back_in_order():
    gpu = Gpu()
    assert_as_on_the_cpu(runner_for(gpu, 300)(rows()), rows())
    assert max(count * steps for count, steps in gpu.shapes) <= 300
    assert len({count for count, _ in gpu.shapes}) > 3


def test_later_batches_are_prepared_while_the_first_still_runs(monkeypatch):
    prepared, queued = [], threading.Event()

    def feed(*arguments, real=Ids.feed):
        prepared.append(real(*arguments))
        if len(prepared) == runners.RUNS_IN_FLIGHT + 2:
            queued.set()
        return prepared[-1]

    def before(ids):
        assert queued.wait(PATIENCE)

    monkeypatch.setattr(Ids, "feed", feed)
    assert_as_on_the_cpu(runner_for(Gpu(before), 300)(rows()), rows())


def test_two_runs_are_in_flight_at_once():
    both = threading.Barrier(2, timeout=PATIENCE)
    gpu = Gpu(lambda ids: both.wait())
    runner_for(gpu, 10)(Ids(np.ones(20, np.int32), np.array([0, 10, 20])))
    assert gpu.shapes == [(1, 10), (1, 10)]


def test_threads_that_share_a_gpu_get_their_own_rows():
    runner, batches = runner_for(holding(200), 1000), [rows(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        for logits, ids in zip(pool.map(runner, batches), batches, strict=True):
            assert_as_on_the_cpu(logits, ids)


@pytest.mark.parametrize(
    "message", [ARENA_FULL, "CUDA failure 2: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_a_full_gpu_halves_the_batch_and_the_smaller_size_is_kept(message, caplog):
    runner = runner_for(holding(500, message), 4000)
    assert_as_on_the_cpu(runner(rows()), rows())
    assert 250 <= runner.max_words <= 500
    assert "cuda:0 is out of memory" in caplog.text
    caplog.clear()
    assert_as_on_the_cpu(runner(rows(1)), rows(1))
    assert caplog.text == ""


def test_a_gpu_too_small_for_one_row_is_an_error():
    with pytest.raises(DeviceError, match=r"cuda:0 failed: .*Failed to allocate"):
        runner_for(holding(10), 4000)(rows())


def test_another_failure_is_one_line_and_does_not_shrink_the_batch():
    runner = runner_for(holding(0, "an illegal memory access\nat some source file"), 4000)
    with pytest.raises(DeviceError, match=r"^cuda:0 failed: an illegal memory access$"):
        runner(rows())
    assert runner.max_words == 4000


def test_warming_up_runs_the_largest_batch():
    gpu = Gpu()
    runner_for(gpu, 4096).warm_up(longest=512)
    assert gpu.shapes == [(8, 512)]
