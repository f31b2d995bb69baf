"""An input's bytes, unpacked if they are compressed, and its text as whole lines of valid UTF-8."""

import codecs
import io
import logging
import lzma
import os
import re
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.arrays import is_utf8
from cnewscls.formats.location import STREAM, beside, exists, is_remote, named_format, resolve
from cnewscls.settings.reading import ReadOptions

HEAD_BYTES = 1 << 18
_SIGNATURES = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "zstd": rb"\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18",
    "xz": rb"\xfd7zXZ\x00",
}


log = logging.getLogger(__name__)

MAX_LINE_BYTES = 256 << 20
BLOCK_BYTES = 1 << 20
REMOTE_BUFFER_BYTES = 8 << 20  # each read of a remote file is a request
# Most Big5 is valid GBK too, and some GBK is valid Big5. The rarer must read this much better to win.
_HANDICAPS = {"utf_16": 0, "gb18030": 0, "cp950": 0.2}
_SAMPLE_BYTES = 1024

# Damage in any encoding becomes the byte 0xFF, which UTF-8 never has, so one check finds its line.
codecs.register_error("cnewscls.mark", lambda error: ("\udcff", error.end))


class Stream:
    """An open input. Compression is told from the first bytes, so it works on stdin and under any name."""

    def __init__(self, path: str, stack: ExitStack) -> None:
        self.location = path
        self.name = "stdin" if path == STREAM else without_secrets(path)  # the one to show and to store
        self.buffer_size = REMOTE_BUFFER_BYTES if is_remote(path) else BLOCK_BYTES
        self._stack = stack
        self._file, self._size = self._open(path)
        self.head = b""  # the first unpacked bytes, from which format and encoding are told
        self._started = False
        self._start()

    def fraction(self) -> float | None:
        return self._raw.position / self._size if self._size else None

    def beside(self, name: str) -> "Stream | None":
        """The file of that name in the same folder, if there is one."""
        path = beside(self.location, name)
        return Stream(path, self._stack) if self.location != STREAM and exists(path) else None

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

    def buffered(self) -> Any:
        """`random_access` for a library that reads in small steps."""
        file = self.random_access()
        return io.BufferedReader(file, self.buffer_size) if self.buffer_size > BLOCK_BYTES else file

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
        self._raw = _Reader(self._file, self.buffer_size if is_remote(self.location) else 0)
        self._unpacked: Any = self._raw
        self._compression = None
        first = self._read(16)
        self._raw.put_back(first)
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
        except (OSError, EOFError, lzma.LZMAError, zlib.error, BadZipFile) as error:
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


class _Reader(io.RawIOBase):
    """Reads a file `at_least` bytes at a time, and can take bytes back, since a pipe cannot seek."""

    def __init__(self, file: Any, at_least: int) -> None:
        self._file, self._at_least, self._ahead, self.position = file, at_least, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def put_back(self, data: bytes) -> None:
        self._ahead = memoryview(data + self._ahead)
        self.position -= len(data)

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size:
            # One system call a turn: `read` would hold back a signal that came between two of its own.
            self._ahead = self._ahead or memoryview(self._file.read1(max(size, self._at_least)))
            if not self._ahead:
                break
            parts.append(self._ahead[:size])
            self._ahead, size = self._ahead[size:], size - len(parts[-1])
        data = b"".join(parts)
        self.position += len(data)
        return data


class Block(NamedTuple):
    data: bytes  # ends with a line feed
    first_line: int

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, without its line feed."""
        return enumerate(self.data.decode().split("\n")[:-1], self.first_line)


def detect_encoding(head: bytes) -> str | None:
    """Asks about the first bytes that are not ASCII, cut where no character can be split."""
    start = 0 if head.isascii() else int((np.frombuffer(head, np.uint8) >= 0x80).argmax())
    # A pair that ends in a byte below 0x30 ends a character in all these encodings.
    ends = start + 2 + 2 * np.flatnonzero(np.frombuffer(head, np.uint8)[start + 1 :: 2] < 0x30)
    ends = ends[ends >= start + _SAMPLE_BYTES]
    sample = head[start : ends[0]] if len(ends) else head[start:] if len(head) < HEAD_BYTES else b""
    if _is_utf8_up_to_a_cut(sample.rstrip(b"\r\n")):
        return "utf_8"
    from charset_normalizer import from_bytes

    found = from_bytes(
        sample, 1, _SAMPLE_BYTES, 100, cp_isolation=list(_HANDICAPS), preemptive_behaviour=False
    )
    best = min(found, key=lambda match: match.chaos + _HANDICAPS[match.encoding], default=None)
    return best.encoding if best else None


def _is_utf8_up_to_a_cut(sample: bytes) -> bool:
    """Chinese in UTF-8 that lacks the end of its last character is damaged, though it may be valid GBK."""
    try:
        text, used = codecs.utf_8_decode(sample, "strict", False)
    except UnicodeDecodeError:
        return False
    return used == len(sample) or max(text, default="") >= "\u0800"


class Text:
    def __init__(self, stream: Stream, options: ReadOptions, usual: str = "utf-8") -> None:
        self.stream, self.name, self.options = stream, stream.name, options
        self.encoding = codecs.lookup(options.encoding or detect_encoding(stream.head) or usual).name
        if self.encoding in ("gbk", "gb2312"):  # files so named often hold characters of the superset
            self.encoding = "gb18030"
        head = stream.head.decode(self.encoding, "replace").removeprefix("\ufeff")
        table = (options.format or named_format(self.name)) in ("csv", "tsv")
        self._old_mac = "\n" not in head and (head.endswith("\r") or head.count("\r") > (0 if table else 100))
        self.head = head.replace("\r", "\n") if self._old_mac else head
        self._warned = False

    def blocks(self, size: int = BLOCK_BYTES, *, whole_lines: bool = True) -> Iterator[Block]:
        """NUL, 0x1A and U+2028 end no line, and nor does a lone CR in a file that has line feeds.

        Without `whole_lines`, a block may end after any character, and only the last with a line feed.
        """
        line, pending, held = 1, list[bytes](), 0
        for chunk in self._chunks(size):
            end = chunk.rfind(b"\n") + 1 if whole_lines else _last_character(chunk)
            if held + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.name}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                    "Put one document on each line."
                )
            if end:
                data, pending, held = b"".join([*pending, memoryview(chunk)[:end]]), [], 0
                yield Block(self._checked(data, line), line)
                line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8, end) == ord("\n")))
            pending.append(chunk[end:])
            held += len(chunk) - end
        last = self._checked(b"".join([*pending, b"\n"]), line)
        if last not in (b"\n", b"\x1a\n") or not whole_lines:
            yield Block(last.removeprefix(b"\x1a") if len(last) == 2 else last, line)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, without its line feed."""
        for block in self.blocks():
            yield from block.lines()

    def _chunks(self, size: int) -> Iterable[bytes]:
        chunks = self.stream.chunks(size)
        if not self.encoding.startswith("utf-8"):
            chunks = self._transcoded(chunks)
        return (chunk.replace(b"\r", b"\n") for chunk in chunks) if self._old_mac else chunks

    def _transcoded(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        try:
            for text in codecs.iterdecode(chunks, self.encoding, "cnewscls.mark"):
                yield text.encode("utf-8", "surrogateescape")
        except UnicodeError as error:
            raise InputError(f"{self.name}: {error}. Pass another --encoding, such as utf-16-le.") from error

    def _checked(self, data: bytes, line: int) -> bytes:
        if line == 1:
            data = data.removeprefix(codecs.BOM_UTF8)
        if is_utf8(data):
            return data
        text, before = data.decode(errors="replace"), data.count(b"\n", 0, _first_damage(data))
        problem = f"{self.name}, line {line + before}: bytes that are not valid {self.encoding.upper()}"
        if not self.options.encoding and text.count("\ufffd") > max(16, len(text) // 4):
            raise InputError(
                f"{problem}, too many to be damage. Pass --encoding (gb18030 for GBK). "
                "If files in two encodings were joined, convert each before joining them."
            )
        if self.options.encoding_errors != "replace":
            damaged = text.split("\n", before + 1)[before]
            if self.encoding == "utf-8" and damaged.count("\ufffd") > max(8, len(damaged) // 3):
                raise InputError(
                    f"{problem}. That line is in another encoding. Pass --encoding if all lines are "
                    "(gb18030 for GBK), or else convert the line."
                )
            raise InputError(
                f"{problem}. Pass --encoding if it is in another encoding (gb18030 for GBK), "
                "or --encoding-errors replace if it is damaged."
            )
        if not self._warned:
            log.warning("%s were replaced, as any later ones will be.", problem)
            self._warned = True
        return text.encode()


def _last_character(chunk: bytes) -> int:
    """Where the last character starts, which the next chunk may complete."""
    tail = chunk[-4:]
    return max(len(chunk) - len(tail) + len(tail.rstrip(bytes(range(0x80, 0xC0)))) - 1, 0)


def _first_damage(data: bytes) -> int:
    try:
        return len(data.decode())
    except UnicodeDecodeError as error:
        return error.start
