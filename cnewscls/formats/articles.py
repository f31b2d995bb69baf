"""Whole web pages to their titles and articles, with trafilatura.

trafilatura is Python, so threads would share one core. Each calling thread therefore borrows a worker
process, which runs this file. They are plain subprocesses: multiprocessing would run the caller's script
again and cannot start within a Dask worker, and here a page that takes too long ends only its own worker.
"""

import atexit
import contextlib
import os
import signal
import struct
import subprocess
import sys
from typing import IO

MAX_PAGE_BYTES = 8 << 20
MAX_PAGE_TAGS = 100_000
MAX_PAGE_SECONDS = 5  # of CPU time, so a busy machine does not change the result
_SIZE = struct.Struct("<I")

_idle: list[subprocess.Popen[bytes]] = []


def extract_article(page: bytes) -> bytes:
    """The page's title and article. Empty if none is found, or if the page is past a limit."""
    if len(page) > MAX_PAGE_BYTES or page.count(b"<") > MAX_PAGE_TAGS:
        return b""
    try:
        worker = _idle.pop()
    except IndexError:
        worker = _start()
    assert worker.stdin and worker.stdout
    _send(worker.stdin, page)
    article = _receive(worker.stdout)
    if article is not None:
        _idle.append(worker)
    elif _stop(worker) != -getattr(signal, "SIGPROF", 0):
        raise ChildProcessError(f"A process that extracts articles ended with status {worker.returncode}")
    return article or b""


def _start() -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-W", "ignore", __file__]
    # Its own session keeps Ctrl-C from it. It ends when this process does, and so closes the pipe.
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)


def _stop(worker: subprocess.Popen[bytes]) -> int:
    worker.communicate()
    return worker.returncode


@atexit.register
def _stop_all() -> None:
    for worker in _idle:
        worker.kill()
        _stop(worker)


def _send(pipe: IO[bytes], data: bytes) -> None:
    with contextlib.suppress(BrokenPipeError):  # the reader has ended, which the next read shows
        pipe.write(_SIZE.pack(len(data)) + data)
        pipe.flush()


def _receive(pipe: IO[bytes]) -> bytes | None:
    head = pipe.read(_SIZE.size)
    return pipe.read(*_SIZE.unpack(head)) if len(head) == _SIZE.size else None


def _article(page: str) -> str:
    import trafilatura
    from trafilatura.metadata import extract_title

    tree = trafilatura.load_html(page)
    if tree is None:
        return ""
    title = extract_title(tree) or ""
    body = trafilatura.extract(tree, include_comments=False) or ""
    return f"{title}\n{body}" if body and not body.startswith(title) else body


def _serve() -> None:
    import trafilatura  # noqa: F401  (loading it is no part of the first page's time)

    while (page := _receive(sys.stdin.buffer)) is not None:
        if hasattr(signal, "setitimer"):
            signal.setitimer(signal.ITIMER_PROF, MAX_PAGE_SECONDS)  # its signal ends the process
        try:
            article = _article(page.decode(errors="replace"))
        except Exception:  # whatever odd markup does to the library, the page falls back and is counted
            article = ""
        _send(sys.stdout.buffer, article.encode(errors="replace"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)  # two processes cannot share a worker
if __name__ == "__main__":
    _serve()
