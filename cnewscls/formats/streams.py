"""An input's bytes, unpacked if they are compressed."""

import io
import lzma
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.location import STREAM, is_remote, resolve

HEAD_BYTES = 1 << 18
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
}


class Stream:
    """An open input. Compression is told from the first bytes, so it works on stdin and under any name."""

    def __init__(self, path: str, stack: ExitStack) -> None:
        self.name = "stdin" if path == STREAM else path
        self._stack = stack
        self._file, self._size = self._open(path)
        self.head = b""  # the first unpacked bytes, from which format and encoding are told
        self._started = False
        self._start()

    def fraction(self) -> float | None:
        return self._raw.position / self._size if self._size else None

    def chunks(self, size: int) -> Iterator[bytes]:
        """All the bytes, `head` first. Call `make_repeatable` first to go through them twice."""
        if self._started:
            self._file.seek(0)
            self._start()
        self._started = True
        yield self.head
        while chunk := self._read(size):
            yield chunk

    def make_repeatable(self) -> None:
        if self._size is None:
            self._spool()

    def random_access(self) -> Any:
        """The unpacked bytes as a file that can seek."""
        if self._size is None or self._compression:
            self._spool()
        self._file.seek(0)
        return self._file

    def _open(self, path: str) -> tuple[Any, int | None]:
        try:
            if path == STREAM:
                return sys.stdin.buffer, None
            if is_remote(path):
                system, inner = resolve(path)
                file = system.open_input_file(inner)
            elif os.path.isfile(path):
                file = pa.OSFile(os.fsencode(path))
            else:
                return self._stack.enter_context(open(path, "rb")), None  # a pipe, or an error
        except FileNotFoundError:
            raise InputError(f"{path}: no such file. Check the path.") from None
        except OSError as error:
            raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error
        return self._stack.enter_context(file), file.size()

    def _start(self) -> None:
        first = self._file.read(16)
        self._raw = _Rejoined(first, self._file)
        self._compression = next((name for name, sign in _SIGNATURES.items() if re.match(sign, first)), None)
        raw: Any = self._raw
        if self._compression == "xz":  # pyarrow has no xz
            raw = lzma.LZMAFile(raw)  # noqa: SIM115
        elif self._compression:
            raw = pa.CompressedInputStream(pa.PythonFile(raw, "r"), self._compression)
        self._unpacked = raw
        self.head = self._read(HEAD_BYTES)

    def _read(self, size: int) -> bytes:
        try:
            return self._unpacked.read(size)
        except (OSError, EOFError, lzma.LZMAError) as error:
            cause = (
                f"the {self._compression} archive is cut off or damaged"
                if self._compression
                else "unreadable"
            )
            place = f"{self.name}, near byte {self._raw.position}"
            raise InputError(f"{place}: {cause} ({str(error).strip()}). Copy the file again.") from error

    def _spool(self) -> None:
        copy = self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        copy.writelines(self.chunks(1 << 20))
        self._file, self._size = copy, copy.tell()


class _Rejoined(io.RawIOBase):
    """A file with the bytes that were already read from it put back, since a pipe cannot seek."""

    def __init__(self, first: bytes, file: Any) -> None:
        self._first, self._file, self.position = first, file, 0

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        parts, self._first = [self._first[:size]], self._first[size:]
        left = size - len(parts[0])
        # One system call a turn: `read` would hold back a signal that came between two of its own.
        while left and (part := self._file.read1(left)):
            parts.append(part)
            left -= len(part)
        data = b"".join(parts)
        self.position += len(data)
        return data
