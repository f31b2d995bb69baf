"""Outputs that appear whole or not at all."""

import os
import posixpath
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from cnewscls.errors import OutputError
from cnewscls.formats.location import STREAM, exists, is_many, is_remote, resolve

NAME_KEPT = 50  # characters of the final name, which fit the 255 bytes that a name may have
TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")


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
