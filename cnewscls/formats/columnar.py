"""Parquet, read a few rows at a time and written with the types and the codec that it came with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls.errors import InputError, OutputError
from cnewscls.formats.arrays import bounded, has_dictionary
from cnewscls.formats.source import Part, Request, Source
from cnewscls.formats.streams import Stream

STEP_ROWS = 512  # bounds the damage when long texts suddenly follow short ones
GROUP_BYTES = 32 << 20
SHORT_VALUE_BYTES = 40  # longer values are prose: a dictionary and statistics would only cost time
_CODECS = {
    "UNCOMPRESSED": "none",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "ZSTD": "zstd",
    "LZ4": "lz4",
    "LZ4_RAW": "lz4",
}
_SPARK_SCHEMA = b"org.apache.spark.sql.parquet.row.metadata"


def read(stream: Stream, request: Request) -> Source:
    with _named(stream.name):
        file = pq.ParquetFile(
            stream.random_access(),
            pre_buffer=False,  # with the buffer below, keeps a giant row group out of memory
            buffer_size=stream.buffer_size,
            coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside the years 1677 to 2262
            page_checksum_verification=True,
        )
        reading = _Reading(file, stream.name, request)
        source = Source(stream.name, request, file.schema_arrow, reading.parts(), reading.fraction, "row")
        source.int96 = any(column.physical_type == "INT96" for column in file.schema)
        source.codec = lambda: _codec(file.metadata)
    return source


def _codec(metadata: pq.FileMetaData) -> str:
    """That of the largest column. On a damaged footer this aborts the process, where reading only raises."""
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    largest = max(chunks, key=lambda chunk: chunk.total_compressed_size, default=None)
    return _CODECS.get(largest.compression, "snappy") if largest else "snappy"


class _Reading:
    """Sizes each read by the one before, since the metadata does not tell how far repeats expand."""

    def __init__(self, file: pq.ParquetFile, name: str, request: Request) -> None:
        self.file, self.name, self.request = file, name, request
        self.budget = request.batch_bytes // 3
        self.step, self.done = 4, 0
        # Each read copies a dictionary column's whole dictionary, and such reads are not joined later.
        self.max_step = request.batch_rows if has_dictionary(file.schema_arrow) else STEP_ROWS
        self.growing = [
            at for at, kind in enumerate(file.schema_arrow.types) if "dictionary<" not in str(kind)
        ]

    def fraction(self) -> float:
        return self.done / max(self.file.metadata.num_rows, 1)

    def parts(self) -> Iterator[Part]:
        request = self.request
        for batch in bounded(self._steps(), self.file.schema_arrow, request.batch_bytes, request.batch_rows):
            self.done += len(batch)
            yield Part(batch, np.arange(self.done - len(batch), self.done) + 1)

    def _steps(self) -> Iterator[pa.RecordBatch]:
        start = 0
        for group in range(self.file.num_row_groups):
            about = self.file.metadata.row_group(group)
            with _named(f"{self.name}, row group {group + 1} (rows {start + 1} to {start + about.num_rows})"):
                yield from self._group(group, about)
            start += about.num_rows

    def _group(self, group: int, about: pq.RowGroupMetaData) -> Iterator[pa.RecordBatch]:
        left = about.num_rows
        limit = max(1, min(self.max_step, self.budget * left // max(about.total_byte_size, 1)))
        for batch in self.file.iter_batches(min(self.step, limit), [group], use_threads=False):
            size = batch.select(self.growing).get_total_buffer_size()
            self.step = max(1, min(8 * self.step, limit, self.budget * len(batch) // max(size, 1)))
            self.file.reader.set_batch_size(self.step)
            left -= len(batch)
            yield batch
        if left:
            raise OSError(f"{left} rows are missing")


@contextmanager
def _named(place: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{place}: damaged, cut off or not Parquet ({cause}). Copy the file again."
        ) from error


class RowGroupWriter:
    """Gathers batches into row groups, since pyarrow makes one of each call."""

    def __init__(self, sink: Any, schema: pa.Schema, source: Source | None) -> None:
        self.sink, self.schema, self.source = sink, _with_spark_schema(schema), source
        self.pending: list[pa.RecordBatch] = []
        self.size = 0
        self.file: pq.ParquetWriter | None = None

    def write(self, batch: pa.RecordBatch) -> None:
        self.pending.append(batch)
        self.size += batch.nbytes + 1024  # a batch's own weight, for streams of tiny ones
        if self.size >= GROUP_BYTES:
            self._flush()

    def close(self) -> None:
        self._flush().close()

    def _flush(self) -> pq.ParquetWriter:
        table = pa.Table.from_batches(self.pending, self.schema)
        self.pending, self.size = [], 0
        try:
            self.file = self.file or self._open(table)
            if len(table):
                self.file.write_table(table, row_group_size=len(table))
        except pa.ArrowNotImplementedError as error:
            raise OutputError(f"Parquet cannot hold a column ({error}). Write JSON Lines instead.") from error
        return self.file

    def _open(self, first: pa.Table) -> pq.ParquetWriter:
        prose = self.source.text_columns if self.source else ()
        columns = list(zip(first.schema, first.columns, strict=True))
        short = [f for f, c in columns if c.nbytes <= SHORT_VALUE_BYTES * len(c) and f.name not in prose]
        repeating = [f for f in short if not pa.types.is_floating(f.type)]
        repeating += [f for f in first.schema if pa.types.is_dictionary(f.type)]
        return pq.ParquetWriter(
            self.sink,
            self.schema,
            compression=self.source.codec() if self.source and self.source.codec else "snappy",
            use_dictionary=[field.name for field in repeating],
            write_statistics=[field.name for field in short],
            use_deprecated_int96_timestamps=bool(self.source and self.source.int96),
        )


def _with_spark_schema(schema: pa.Schema) -> pa.Schema:
    """Spark takes a file's columns from this key where it is present, so it must list the added ones."""
    try:
        spark = json.loads((schema.metadata or {})[_SPARK_SCHEMA])
        known = {field["name"]: field for field in spark["fields"]}
        types = {pa.string(): "string", pa.large_string(): "string", pa.float32(): "float"}
        spark["fields"] = [
            known.get(field.name)
            or {"name": field.name, "type": types[field.type], "nullable": True, "metadata": {}}
            for field in schema
        ]
    except (KeyError, TypeError, ValueError):  # not Spark's
        return schema
    return schema.with_metadata({**schema.metadata, _SPARK_SCHEMA: json.dumps(spark, separators=(",", ":"))})
