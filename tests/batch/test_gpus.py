from unittest.mock import Mock

import pyarrow as pa
import pytest

from cnewscls.batch import worker
from cnewscls.batch.labelling import JobPlan, Labeller
from cnewscls.bundle import read_manifest
from cnewscls.errors import DeviceError
from cnewscls.inference import sessions
from cnewscls.inference.scorer import Scorer
from cnewscls.settings.job import JobOptions
from cnewscls.settings.machine import ONNX_LOG_VARIABLE
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import ColumnOptions, RuntimeOptions


def plan_for(model):
    manifest = read_manifest(model)
    return JobPlan(
        manifest.task, (), manifest.model_hashes("fp32"), ReadOptions(), ColumnOptions(), JobOptions()
    )


def test_workers_take_free_gpus_first_and_share_evenly_after(tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "cache_folder", lambda: tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    claims = [worker.claim_gpu(3) for _ in range(5)]
    assert [index for index, _ in claims] == [0, 1, 2, 0, 1]
    claims[1][1].release()
    assert worker.claim_gpu(3)[0] == 1


def test_a_launchers_order_of_gpus_is_followed(tmp_path, monkeypatch):
    """dask-cuda shows every worker all the GPUs, with its own first."""
    monkeypatch.setattr(worker, "cache_folder", lambda: tmp_path)
    claims = []
    for visible in ("0,1,2", "1,2,0", "2,0,1"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        claims.append(worker.claim_gpu(3))
    assert [index for index, _ in claims] == [0, 0, 0]


def test_auto_still_falls_back_on_a_worker_with_two_gpus(tmp_path, monkeypatch, tiny_model):
    def refuse(graph, index, *limits):
        tried.append(index)
        raise DeviceError("the driver is too old")

    monkeypatch.setattr(worker, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(worker, "count_gpus", lambda device: 2)
    monkeypatch.setattr(sessions, "_open_on_cuda", refuse)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    tried, (_, taken) = [], worker.claim_gpu(2)
    plugin = worker.JobPlugin(str(tiny_model), RuntimeOptions(), plan_for(tiny_model))
    plugin.setup(Mock(local_directory=tmp_path, state=Mock(nthreads=1)))
    _, statistics = plugin.labeller().label(pa.array(["主队夺冠"], pa.large_string()))
    plugin.teardown(None)
    taken.release()
    assert (tried, statistics.devices) == ([1], {"cpu": 1})


@pytest.mark.parametrize(("device", "taper"), [("cpu", True), ("cuda:0", False)])
def test_only_a_cpu_gets_its_last_batches_in_pieces(monkeypatch, tiny_model, device, taper):
    scorer = Scorer.load(tiny_model, RuntimeOptions(device="cpu"))
    scorer.device = device
    monkeypatch.setattr(Scorer, "load", lambda *arguments: scorer)
    assert Labeller.load(str(tiny_model), RuntimeOptions(), plan_for(tiny_model), 1).taper is taper


@pytest.mark.parametrize(("level", "shown"), [(None, False), ("0", True)])
def test_onnxruntime_logs_only_when_asked(run_cli, tiny_model, level, shown):
    environment = {ONNX_LOG_VARIABLE: level} if level else {}
    done = run_cli("classify", "-", "-", "--model", tiny_model, input="主队夺冠", env=environment)
    assert done.returncode == 0 and (":onnxruntime" in done.stderr) is shown
    assert sessions.session_options().log_severity_level == 4  # 3 would print each failed run
