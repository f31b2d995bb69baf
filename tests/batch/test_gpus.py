from cnewscls.batch import worker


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
