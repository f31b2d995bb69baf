"""Writing batches in the format, and with the compression, that a name asks for."""

import io
import lzma
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import pyarrow as pa

from cnewscls.errors import UsageError
from cnewscls.formats import parquet
from cnewscls.formats.atomic import writing
from cnewscls.formats.location import STREAM, named_compression, named_format
from cnewscls.formats.source import Source
from cnewscls.settings.reading import OUTPUT_FORMATS


class Writer(Protocol):
    def write(self, batch: pa.RecordBatch) -> None: ...


def output_format(name: str, explicit: str | None = None) -> str:
    """The explicit format, else the suffix's. Standard output is TSV."""
    format = explicit or ("tsv" if name == STREAM else named_format(name))
    if format is None or format not in OUTPUT_FORMATS:
        raise UsageError(f"{name}: an output's name must end in .parquet, .csv, .tsv or .jsonl.")
    if format == "parquet" and named_compression(name):
        raise UsageError(f"{name}: Parquet is compressed inside. End the name in .parquet.")
    return format


@contextmanager
def open_writer(
    sink: Any,
    name: str,
    schema: pa.Schema,
    *,
    format: str | None = None,
    source: Source | None = None,
    spreadsheet_safe: bool = False,
) -> Iterator[Writer]:
    """Writes to `sink`, which stays open, what belongs in a file called `name`."""
    format = output_format(name, format)
    lent = _Lent(sink, name)
    stream = _compressing(lent, named_compression(name))
    try:
        if format == "parquet":
            file = parquet.RowGroupWriter(stream, schema, source)
            yield file
            file.close()
        else:
            from cnewscls.formats import text_writers  # imports pyarrow.compute, which Parquet does without

            if format == "jsonl":
                yield text_writers.JsonLinesWriter(stream, schema)
            else:
                yield text_writers.DelimitedWriter(
                    stream, schema, format, spreadsheet_safe, to_file=name != STREAM
                )
        stream.close()
    finally:
        lent.cut_off = True


def _compressing(sink: Any, compression: str | None) -> Any:
    if compression == "xz":
        return lzma.LZMAFile(sink, "w", preset=1)
    return pa.CompressedOutputStream(pa.PythonFile(sink, "w"), compression) if compression else sink


class _Lent(io.RawIOBase):
    """The caller's sink. A failed writer adds its footer when it is collected, which would make a short
    file look whole, so nothing gets through once this is cut off."""

    def __init__(self, sink: Any, name: str) -> None:
        self._sink, self._name, self.cut_off = sink, name, False

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        pass

    def write(self, data: Any) -> int:
        if not self.cut_off:
            with writing(self._name):
                self._sink.write(data)
        return len(data)
