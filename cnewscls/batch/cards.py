"""Giving each worker process on a machine a GPU of its own."""

import itertools
import os
import socket
from urllib.parse import quote

import filelock

from cnewscls.errors import DeviceError
from cnewscls.inference.cuda import find_driver
from cnewscls.settings.machine import cache_folder


def count_cards(device: str) -> int:
    """The cards that `device` leaves a worker to choose from."""
    try:
        return len(find_driver().cards) if device in ("auto", "cuda") else 0
    except DeviceError:
        return 0


def claim_card(cards: int) -> tuple[int, filelock.BaseFileLock]:
    """The first card with the fewest workers, and a lock that holds it until released or this process dies.

    Cards are told apart by their names in CUDA_VISIBLE_DEVICES, which launchers set for each worker.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",")[:cards] if visible else [str(index) for index in range(cards)]
    folder = cache_folder() / "cards" / socket.gethostname()  # a cluster may share its home folders
    folder.mkdir(parents=True, exist_ok=True)
    for seat in itertools.count():
        for index, name in enumerate(names):
            lock = filelock.FileLock(folder / f"{quote(name, safe='')}.{seat}.lock", thread_local=False)
            try:
                lock.acquire(timeout=0)
            except filelock.Timeout:
                continue
            return index, lock
    raise AssertionError("unreachable")
