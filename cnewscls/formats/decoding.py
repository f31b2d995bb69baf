"""A text file in any encoding, as blocks of whole lines of valid UTF-8."""

import codecs
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from cnewscls.errors import InputError
from cnewscls.formats.arrays import is_utf8
from cnewscls.formats.streams import HEAD_BYTES, Stream
from cnewscls.formats.suffixes import named_format
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

MAX_LINE_BYTES = 256 << 20
BLOCK_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "gb18030", "utf_16"]  # the earlier wins where several fit
_SAMPLE_BYTES = 1024

# Damage in any encoding becomes the byte 0xFF, which UTF-8 never has, so one check finds its line.
codecs.register_error("cnewscls.mark", lambda error: ("\udcff", error.end))


class Block(NamedTuple):
    data: bytes  # ends with a line feed
    first_line: int


def detect_encoding(head: bytes) -> str | None:
    """Asks about the first bytes that are not ASCII, cut where no character can be split."""
    from charset_normalizer import from_bytes

    start = 0 if head.isascii() else int((np.frombuffer(head, np.uint8) >= 0x80).argmax())
    # A pair that ends in a byte below 0x30 ends a character in all three encodings.
    ends = start + 2 + 2 * np.flatnonzero(np.frombuffer(head, np.uint8)[start + 1 :: 2] < 0x30)
    ends = ends[ends >= start + _SAMPLE_BYTES]
    sample = head[start : ends[0]] if len(ends) else head[start:] if len(head) < HEAD_BYTES else b""
    found = from_bytes(sample, 1, 16, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False)
    return min((match.encoding for match in found), key=_ENCODINGS.index, default=None)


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

    def blocks(self) -> Iterator[Block]:
        """NUL, 0x1A and U+2028 end no line, and nor does a lone CR in a file that has line feeds."""
        line, pending, size = 1, list[bytes](), 0
        for chunk in self._chunks():
            end = chunk.rfind(b"\n") + 1
            if size + (chunk.find(b"\n") if end else len(chunk)) > MAX_LINE_BYTES:
                raise InputError(
                    f"{self.name}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MiB. "
                    "Put one document on each line."
                )
            if end:
                data, pending, size = b"".join([*pending, memoryview(chunk)[:end]]), [], 0
                yield Block(self._checked(data, line), line)
                line += int(np.count_nonzero(np.frombuffer(chunk, np.uint8) == 10))
            pending.append(chunk[end:])
            size += len(chunk) - end
        if size and (data := self._checked(b"".join([*pending, b"\n"]), line)) not in (b"\n", b"\x1a\n"):
            yield Block(data, line)

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, without its line feed."""
        for block in self.blocks():
            yield from enumerate(block.data.decode().split("\n")[:-1], block.first_line)

    def _chunks(self) -> Iterable[bytes]:
        chunks = self.stream.chunks(BLOCK_BYTES)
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
        text = data.decode(errors="replace")
        line += data.count(b"\n", 0, _first_damage(data))
        problem = f"{self.name}, line {line}: bytes that are not valid {self.encoding.upper()}"
        if self.options.encoding_errors != "replace":
            raise InputError(
                f"{problem}. Pass --encoding if it is in another encoding (gb18030 for GBK), "
                "or --encoding-errors replace if it is damaged."
            )
        if not self.options.encoding and text.count("\ufffd") > max(16, len(text) // 4):
            raise InputError(f"{problem}, too many to be damage. Pass --encoding (gb18030 for GBK).")
        if not self._warned:
            log.warning("%s were replaced, as any later ones will be.", problem)
            self._warned = True
        return text.encode()


def _first_damage(data: bytes) -> int:
    try:
        return len(data.decode())
    except UnicodeDecodeError as error:
        return error.start
