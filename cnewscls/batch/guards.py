"""What keeps a job from harming files: telling that an input has changed, and one writer for each output."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import pyarrow as pa
import xxhash

from cnewscls.batch.mirror import real_path
from cnewscls.errors import OutputError, UsageError
from cnewscls.formats.atomic import NAME_KEPT, TEMPORARY, writing
from cnewscls.formats.location import STREAM, is_remote, resolve

SAMPLES, SAMPLE_BYTES = 8, 16 << 10


def is_stream(path: str) -> bool:
    """Whether it can be read or written only once, as a pipe can."""
    return path == STREAM or (os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)))


def fingerprint(path: str) -> str:
    """A file's size, time and a hash of samples from its start to its end."""
    if is_remote(path):
        filesystem, inner = resolve(path)
        info = filesystem.get_file_info(inner)
        file, modified, samples = filesystem.open_input_file(inner), info.mtime_ns, 2  # each is a request
    else:
        file, modified, samples = pa.OSFile(os.fsencode(path)), os.stat(path).st_mtime_ns, SAMPLES
    with file:
        size, digest = file.size(), xxhash.xxh3_64()
        last = max(size - SAMPLE_BYTES, 0)
        for offset in sorted({last * step // (samples - 1) for step in range(samples)}):
            digest.update(file.read_at(SAMPLE_BYTES, offset))
    return f"{size}-{modified}-{digest.hexdigest()}"


def refuse_same(first: str, second: str, roles: str) -> None:
    if is_stream(first) or is_stream(second):
        return
    linked = os.path.exists(first) and os.path.exists(second) and os.path.samefile(first, second)
    if linked or real_path(first) == real_path(second):
        raise UsageError(f"{second} is both {roles}. Choose another name.")


def hidden_file(output: str, suffix: str) -> Path:
    """A hidden file that belongs to a local output."""
    path = Path(os.path.realpath(output))
    return path.with_name(f".{path.name}.{suffix}")


@contextlib.contextmanager
def locked(output: str, waiting: Callable[[], None] | None = None) -> Iterator[None]:
    """Be a local output's only writer. The system frees the lock when its holder dies.

    With `waiting`, wait for the holder, and call it now and then; it may raise.
    """
    if is_remote(output) or is_stream(output):
        yield
        return
    path = hidden_file(output, "lock")
    with writing(output):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    lock = filelock.FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=0.2 if waiting else 0)
        except filelock.Timeout:
            if not waiting:
                raise OutputError(
                    f"Another run is writing {output}. Wait for it, or choose another output."
                ) from None
            waiting()
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot remove an open file; there, release does it
            path.unlink()
        lock.release()


def remove_leftovers(output: str) -> None:
    """Remove what killed runs left half written. Call it under the output's lock."""
    if is_remote(output) or is_stream(output):
        return
    lock = hidden_file(output, "lock")
    final = Path(os.path.realpath(output)).name
    names = [name for name in os.listdir(lock.parent) if name.startswith(f".{final[:NAME_KEPT]}")]
    if len(final) >= NAME_KEPT and any(name.endswith(".lock") and name != lock.name for name in names):
        return  # they may belong to a running job whose output's name starts the same
    for name in names:
        if (found := TEMPORARY.fullmatch(name)) and found[1] == final[:NAME_KEPT]:
            lock.with_name(name).unlink(missing_ok=True)
