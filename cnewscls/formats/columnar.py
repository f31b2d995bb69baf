"""Reading Parquet, ORC and Arrow. Parquet is read a few rows at a time."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnewscls.errors import InputError
from cnewscls.formats.arrays import bounded, has_dictionary, is_utf8
from cnewscls.formats.source import Part, Request, Source, column_text, is_valid
from cnewscls.formats.streams import Stream
from cnewscls.settings.machine import usable_cores

CORES_PER_THREAD = 4  # one thread decodes or encodes Parquet several times as fast as one labels
MAX_THREADS = 3
AHEAD_BYTES = 32 << 20  # of its row group, what each reader may decode before it is wanted
SMALL_GROUP_BYTES = 256 << 10  # less is not worth a thread
FIRST_STEP_ROWS = 4
STEP_ROWS = 512  # bounds the damage when long texts suddenly follow short ones
_CODECS = {
    "UNCOMPRESSED": "none",
    "GZIP": "gzip",
    "BROTLI": "brotli",
    "ZSTD": "zstd",
    "LZ4": "lz4",
    "LZ4_RAW": "lz4",
}


def parquet_threads() -> int:
    """How many row groups to decode, or to encode, side by side."""
    return min(usable_cores() // CORES_PER_THREAD, MAX_THREADS)


def read_parquet(stream: Stream, request: Request) -> Source:
    with _named(stream.name):
        bytes_ = stream.random_access()

        def opened(metadata: pq.FileMetaData | None = None) -> pq.ParquetFile:
            return pq.ParquetFile(
                bytes_,
                metadata=metadata,
                pre_buffer=False,  # with the buffer below, keeps a giant row group out of memory
                buffer_size=stream.buffer_size,
                coerce_int96_timestamp_unit="us",  # nanoseconds overflow outside the years 1677 to 2262
                page_checksum_verification=True,
            )

        file = opened()
        source = Source(stream.name, request, file.schema_arrow, (), lambda: None, "row")
        source.int96 = any(column.physical_type == "INT96" for column in file.schema)
        source.codec = lambda: _codec(file.metadata)
    # A Python file has one position for all its readers, and in a zip going back means unpacking again.
    readers = parquet_threads() if isinstance(bytes_, pa.NativeFile) else 0
    reading = _RowGroups(source, file, lambda: opened(file.metadata))
    source.parts, source.fraction = reading.parts(readers), reading.fraction
    return source


def read_orc(stream: Stream, request: Request) -> Source:
    from pyarrow import orc

    with _named(stream.name, "ORC"):
        file = orc.ORCFile(stream.random_access())
        stripes = map(file.read_stripe, range(file.nstripes))
        return _source(stream, request, "ORC", file.schema, stripes, file.nstripes)


def read_arrow(stream: Stream, request: Request) -> Source:
    """The file form, which is also Feather; or the stream form, as Hugging Face's `datasets` saves it."""
    with _named(stream.name, "Arrow"):
        if stream.head.startswith(b"ARROW1"):
            file = pa.ipc.open_file(stream.random_access())
            batches = map(file.get_batch, range(file.num_record_batches))
            return _source(stream, request, "Arrow", file.schema, batches, file.num_record_batches)
        reader = pa.ipc.open_stream(stream.buffered())
        return _source(stream, request, "Arrow", reader.schema, reader, 0)


def _source(
    stream: Stream,
    request: Request,
    format: str,
    schema: pa.Schema,
    batches: Iterable[pa.RecordBatch],
    count: int,
) -> Source:
    done = 0

    def parts() -> Iterator[Part]:
        nonlocal done
        rows = 0
        with _named(stream.name, format):
            for batch in batches:
                _validate(batch)
                yield _checked(source, batch, rows)
                done, rows = done + 1, rows + len(batch)

    source = Source(stream.name, request, schema, parts(), lambda: done / count if count else None, "row")
    return source


def _validate(batch: pa.RecordBatch) -> None:
    """Arrow trusts a file's offsets. Strings are viewed as bytes, since their damage has its own message."""
    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}
    for column in batch.columns:
        column.validate()
        plain = next((other for kind, other in as_bytes.items() if column.type == kind), None)
        (column.view(plain) if plain else column).validate(full=True)


def _checked(source: Source, batch: pa.RecordBatch, before: int) -> Part:
    """These formats' own readers do not check that strings are UTF-8."""
    for name in source.text_columns if source.request.options.encoding_errors != "replace" else ():
        if not is_valid(texts := column_text(batch, name)):
            at = [is_utf8(row) for row in texts.view(pa.large_binary()).to_pylist()].index(False)
            raise InputError(
                f"{source.place(before + at + 1)}: {name!r} holds bytes that are not valid UTF-8. "
                "Pass --encoding-errors replace to go on."
            )
    return Part(batch, np.arange(before, before + len(batch)) + 1)


def _codec(metadata: pq.FileMetaData) -> str:
    """That of the largest column. On a damaged footer this aborts the process, where reading only raises."""
    chunks = map(metadata.row_group(0).column, range(metadata.num_columns)) if metadata.num_row_groups else ()
    largest = max(chunks, key=lambda chunk: chunk.total_compressed_size, default=None)
    return _CODECS.get(largest.compression, "snappy") if largest else "snappy"


class _RowGroups:
    """Sizes each read by the one before, since the metadata does not tell how far repeats expand."""

    def __init__(self, source: Source, file: pq.ParquetFile, reopen: Callable[[], pq.ParquetFile]) -> None:
        self.source, self.file, self.reopen = source, file, reopen
        self.budget = source.request.budget(len(source.schema)) // 3
        self.step, self.done = FIRST_STEP_ROWS, 0
        # Each read copies a dictionary column's whole dictionary.
        self.max_step = source.request.batch_rows if has_dictionary(source.schema) else STEP_ROWS
        self.growing = [at for at, kind in enumerate(source.schema.types) if "dictionary<" not in str(kind)]

    def fraction(self) -> float:
        return self.done / max(self.file.metadata.num_rows, 1)

    def parts(self, readers: int) -> Iterator[Part]:
        for part in self._in_order(readers):
            self.done += len(part.batch)
            yield part

    def _in_order(self, readers: int) -> Iterator[Part]:
        """While one row group is used, `readers` threads start on those that follow it."""
        coming: deque[Future[Iterator[Part]] | Iterator[Part]] = deque()
        before = 0
        with ThreadPoolExecutor(max(readers, 1), thread_name_prefix="cnewscls-parquet") as threads:
            for group in range(self.file.num_row_groups + readers):
                if group < self.file.num_row_groups:
                    about = self.file.metadata.row_group(group)
                    if readers and group and about.total_byte_size >= SMALL_GROUP_BYTES:
                        coming.append(threads.submit(_started, self._group(self.reopen(), group, before)))
                    else:
                        coming.append(self._group(self.file, group, before))
                    before += about.num_rows
                if group >= readers:
                    first = coming.popleft()
                    yield from first.result() if isinstance(first, Future) else first

    def _group(self, file: pq.ParquetFile, group: int, before: int) -> Iterator[Part]:
        request, end = self.source.request, before + file.metadata.row_group(group).num_rows
        budget = request.budget(len(self.source.schema))
        with _named(f"{self.source.name}, row group {group + 1} (rows {before + 1} to {end})"):
            for batch in bounded(self._steps(file, group), self.source.schema, budget, request.batch_rows):
                yield _checked(self.source, batch, before)
                before += len(batch)
            if before != end:
                raise OSError(f"{end - before} rows are missing")

    def _steps(self, file: pq.ParquetFile, group: int) -> Iterator[pa.RecordBatch]:
        about = file.metadata.row_group(group)
        limit = max(1, min(self.max_step, self.budget * about.num_rows // max(about.total_byte_size, 1)))
        # Only small row groups go on from the one before, so batches are the same with any threads.
        small = about.total_byte_size < SMALL_GROUP_BYTES
        step = min(self.step if small else FIRST_STEP_ROWS, limit)
        for batch in file.iter_batches(step, [group], use_threads=False):
            size = batch.select(self.growing).get_total_buffer_size()
            step = max(1, min(8 * step, limit, self.budget * len(batch) // max(size, 1)))
            file.reader.set_batch_size(step)
            if small:
                self.step = step
            yield batch


def _started(parts: Iterator[Part]) -> Iterator[Part]:
    """The same parts, with as many already decoded as one reader may hold."""
    ready, size = deque[Part](), 0
    while size < AHEAD_BYTES and (part := next(parts, None)):
        ready.append(part)
        size += part.batch.get_total_buffer_size()
    return chain((ready.popleft() for _ in range(len(ready))), parts)


@contextmanager
def _named(place: str, format: str = "Parquet") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"{place}: damaged, cut off or not {format} ({cause}). Copy the file again."
        ) from error
