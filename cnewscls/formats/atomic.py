"""Writing safely: which paths may be written, one writer for each, and outputs that appear whole."""

import os
import posixpath
import re
import secrets
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock
import pyarrow as pa
import xxhash

from cnewscls.errors import OutputError, UsageError
from cnewscls.formats.location import STREAM, exists, is_many, is_remote, real_path, resolve

NAME_KEPT = 50  # characters of the final name, which fit the 255 bytes that a name may have
TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


SAMPLES, SAMPLE_BYTES = 8, 16 << 10


@contextmanager
def replacing(path: str, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A sink whose bytes become `path` when the block succeeds. Until then an older file stays whole."""
    if path == STREAM:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if not is_remote(path) and (Path(path).is_char_device() or Path(path).is_fifo()):
        with open(path, "wb") as device:  # /dev/null or a pipe, which a rename would destroy
            yield device
        return
    if exists(path) and is_many(path):
        raise OutputError(f"{path} is a folder. Name a file to write.")
    if exists(path) and not overwrite:
        raise OutputError(f"{path} already exists. Pass --overwrite to replace it.")
    with (_remote if is_remote(path) else _local)(path) as sink:
        yield sink


@contextmanager
def writing(path: str) -> Iterator[None]:
    """Names the output in a failure such as a full disk."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error.strerror or error}.") from error


def _temporary(name: str) -> str:
    return f".{name[:NAME_KEPT]}.{secrets.token_hex(4)}.tmp"


@contextmanager
def _local(path: str) -> Iterator[BinaryIO]:
    final = Path(os.path.realpath(path))  # write through a link, not over it
    temporary = final.with_name(_temporary(final.name))
    with writing(path):
        final.parent.mkdir(parents=True, exist_ok=True)
        sink = temporary.open("xb")
    try:
        with suppress(OSError):  # a private file stays private
            temporary.chmod(final.stat().st_mode)
        yield sink
        with writing(path):
            sink.flush()
            os.fsync(sink.fileno())
            sink.close()
            temporary.replace(final)
    finally:
        with suppress(OSError):
            sink.close()
        temporary.unlink(missing_ok=True)


@contextmanager
def _remote(path: str) -> Iterator[BinaryIO]:
    """An object store commits a stream even when its writer fails, so that stream has a hidden name."""
    system, final = resolve(path)
    folder, name = posixpath.split(final)
    temporary = posixpath.join(folder, _temporary(name))
    with writing(path):
        if system.type_name == "local":  # object stores need no folders
            system.create_dir(folder)
        sink = system.open_output_stream(temporary, compression=None)
    try:
        yield sink
        with writing(path):
            sink.close()
            system.move(temporary, final)
    except BaseException:
        with suppress(OSError):
            sink.close()
        with suppress(OSError):
            system.delete_file(temporary)
        raise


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


@contextmanager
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
        with suppress(OSError):  # Windows cannot remove an open file; there, release does it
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
