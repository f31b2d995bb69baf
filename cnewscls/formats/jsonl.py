"""JSON Lines, and JSON arrays of objects. A first pass finds every key and its types, since both may change
far into the file.

The json module defines what a file's rows are. pyarrow's reader is many times faster, but it fails on
drifting types and retypes dates, so it reads only the blocks that fit the flat columns found so far.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import (
    HOLDS_JSON,
    NULL_IS_ABSENT,
    arrow_file,
    contents,
    from_bytes,
    from_numpy,
    from_strings,
    is_utf8,
    marked,
    to_json,
    to_numpy,
)
from cnewscls.formats.source import (
    Layout,
    Part,
    Request,
    Source,
    at_path,
    check_width,
    empty_source,
    find_text_columns,
    grouped,
)
from cnewscls.formats.streams import BLOCK_BYTES, MAX_LINE_BYTES, Block, Text

MAX_DEPTH = 200
MAX_PATHS = 1000  # those that are listed; a flag may name any other
PATH_ROWS = 100
QUICK_COLUMNS = 256  # pyarrow makes a value for each column of each row, however few keys the rows have
_EXACT = 2**53  # a float would round a larger integer
_TYPES = [
    ({"str"}, pa.string()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
]
_TOO_DEEP = f"a value is nested deeper than the limit of {MAX_DEPTH}, or a number is too long"
_DECODER = json.JSONDecoder(strict=False)  # scripts leave raw tabs in strings
_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")

Record = tuple[int, dict[str, Any], int]  # its number in the file, the object, and its size in characters
Reject = Callable[[int, str], None]


def read(text: Text, request: Request, layout: Layout) -> Source:
    text.stream.make_repeatable()
    file = _File(text, request, layout)
    schema = file.survey()
    if not schema.names:
        return empty_source(text.name, request)
    source = Source(text.name, request, schema, file.parts(schema), text.stream.fraction, file.unit)
    source.paths = list(file.paths)
    if file.rows == 1 and not text.head.lstrip().startswith("["):
        _refuse_whole_table(source)
    return source


class _File:
    def __init__(self, text: Text, request: Request, layout: Layout) -> None:
        self.text, self.request = text, request
        self.unit = "line" if layout.format == "jsonl" else "item"
        self.kinds: dict[str, Counter[str]] = defaultdict(Counter)  # for each key, its values' types
        self.paths: dict[str, None] = {}
        self.rows = 0

    def place(self, number: int) -> str:
        return f"{self.text.name}, {self.unit} {number}"

    def survey(self) -> pa.Schema:
        """The first pass."""
        options = self.request.options
        wanted = [*options.text_columns, *self.request.trained_columns, *options.label_columns]
        wanted = [path for path in wanted if "." in path]
        pieces = self._pieces(
            self._schema, lambda number, cause: self.request.reject(self.place(number), cause)
        )
        for block, piece in pieces:
            if isinstance(piece, Part) and self._count_columns(piece.batch, block):
                continue
            records = _objects(block, lambda *_: None) if isinstance(piece, Part) else piece
            for numbers, rows in grouped(records, self.request):
                self._find_paths(rows, wanted)
                self._count_values(rows, numbers[-1])
        return self._schema()

    def parts(self, schema: pa.Schema) -> Iterator[Part]:
        """The second pass. The first has reported the bad rows."""
        rows = 0
        for _, piece in self._pieces(lambda: schema, lambda *_: None, self.request.budget(len(schema)) // 8):
            for part in [piece] if isinstance(piece, Part) else self._parts_of(piece, schema):
                rows += len(part.batch)
                yield part
        if rows != self.rows:
            raise InputError(
                f"{self.text.name} changed while it was being read. Run again once it is complete."
            )

    def _pieces(
        self, schema: Callable[[], pa.Schema], reject: Reject, size: int = 0
    ) -> Iterator[tuple[Block, Part | Iterator[Record]]]:
        """Each block, with its rows as pyarrow has read them, or else as objects."""
        if self.unit == "item":
            yield Block(b"", 1), _items(self.text, reject)
            return
        for block in self.text.blocks(max(size, BLOCK_BYTES)):
            quick = _read_with_pyarrow(block, schema()) if 0 < len(self.kinds) <= QUICK_COLUMNS else None
            yield block, quick or _objects(block, reject)

    def _schema(self) -> pa.Schema:
        return pa.schema([_field(key, seen, self.rows) for key, seen in self.kinds.items()])

    def _count_values(self, rows: list[dict[str, Any]], number: int) -> None:
        self.rows += len(rows)
        for key, (_, values) in _by_key(rows).items():
            self.kinds[key].update(_kinds(values))
        check_width(f"{self.text.name}, up to {self.unit} {number}", len(self.kinds))

    def _count_columns(self, batch: pa.RecordBatch, block: Block) -> bool:
        """False if the batch does not show whether a key was absent or null, and that still matters."""
        columns = list(zip(self.kinds.values(), batch.columns, strict=True))
        if (
            any(column.null_count and not seen["NoneType"] for seen, column in columns)
            and b"null" in block.data
        ):
            return False
        self.rows += len(batch)
        for seen, column in columns:
            if present := len(column) - column.null_count:
                long = column.type == pa.int64() and not _is_exact(to_numpy(column))
                kind = {"string": "str", "bool": "bool", "int64": "int", "double": "float"}[str(column.type)]
                seen["long" if long else kind] += present
        return True

    def _find_paths(self, rows: list[dict[str, Any]], wanted: list[str]) -> None:
        for row in rows[:PATH_ROWS] if self.rows < 10 * PATH_ROWS else ():
            nested = (path for key, value in row.items() for path in _paths(key, value))
            self.paths |= dict.fromkeys(islice(nested, max(MAX_PATHS - len(self.paths), 0)))
        for path in wanted:
            if path not in self.paths and any(
                path not in row and at_path(row, path) is not None for row in rows
            ):
                self.paths[path] = None

    def _parts_of(self, records: Iterable[Record], schema: pa.Schema) -> Iterator[Part]:
        # An absent key costs less than a character, but a batch of few, wide rows must still end.
        spread = len(schema) // 3
        sized = ((number, row, size + spread) for number, row, size in records)
        for numbers, rows in grouped(sized, self.request, len(schema)):
            found, nulls = _by_key(rows), {kind: pa.nulls(len(rows), kind) for _, kind in _TYPES}
            columns = [
                self._column(field, *found[key], numbers) if key in found else nulls[field.type]
                for key, field in zip(self.kinds, schema, strict=True)
            ]
            yield Part(pa.RecordBatch.from_arrays(columns, schema=schema), numbers)

    def _column(self, field: pa.Field, rows: list[int], values: list[Any], numbers: np.ndarray) -> pa.Array:
        try:
            array = _array(field, values)
        except UnicodeEncodeError as error:
            if self.request.options.encoding_errors != "replace":
                raise InputError(
                    f"{self.place(numbers[rows[values.index(error.object)]])}: {field.name!r} holds "
                    "half of an escaped character. Pass --encoding-errors replace to go on."
                ) from None
            array = from_strings(values)
        if len(rows) == len(numbers):
            return array
        present = np.zeros(len(numbers), bool)
        present[rows] = True
        return array.take(from_numpy(np.maximum(present.cumsum() - 1, 0), present))


def _refuse_whole_table(source: Source) -> None:
    """One object that holds every row would be labelled as one text."""
    request, nested = source.request, [field.name for field in source.schema if marked(field, HOLDS_JSON)]
    names = [*source.schema.names, *source.paths]
    texts = find_text_columns(names, request.options.text_columns, request.trained_columns)
    if nested and (not texts or not set(texts).isdisjoint(nested)):
        remedy = 'From pandas, write it with to_json(orient="records", lines=True).'
        if rows := next(filter(None, (re.match(r"(.*?)\.0\.\D", path) for path in source.paths)), None):
            keys = ".".join(map(to_json, rows[1].split(".")))
            remedy += f" Otherwise convert it with `jq -c '.{keys}[]'`."
        raise InputError(f"{source.name} is one JSON object, and not one object for each row. {remedy}")


def _objects(block: Block, reject: Reject) -> Iterator[Record]:
    for number, line in block.lines():
        if not line.strip():
            continue
        try:
            value = _DECODER.decode(line.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            reject(number, f"not valid JSON ({error.msg}: character {error.pos + 1})")
        except (RecursionError, ValueError):
            reject(number, _TOO_DEEP)
        else:
            if fault := _fault(value, len(line)):
                reject(number, fault)
            else:
                yield number, value, len(line)


def _items(text: Text, reject: Reject) -> Iterator[Record]:
    """The items of one array or of several in a row, or objects that follow one another over any lines."""
    pieces = (block.data.decode() for block in text.blocks(whole_lines=False))
    window, at, number, in_array = "", 0, 1, False
    while True:
        at = found.end() if (found := _BETWEEN_ITEMS.match(window, at)) else at
        if window.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        place, cause = f"{text.name}, item {number}", ""
        try:
            value, end = _DECODER.raw_decode(window, at)
        except json.JSONDecodeError as error:
            end = len(window)
            if not error.msg.startswith("Unterminated") and error.pos < end - 16:
                cause = f"not valid JSON ({error.msg}, at {window[error.pos : error.pos + 16]!r})"
        except (RecursionError, ValueError):
            cause = _TOO_DEEP
        if cause:
            raise InputError(f"{place}: {cause}. Fix the file.")
        if end < len(window):  # the file's last piece ends with a line feed
            if fault := _fault(value, end - at):
                reject(number, fault)
            else:
                yield number, value, end - at
            number, at = number + 1, end
            continue
        rest = window[at:]
        if len(rest) > MAX_LINE_BYTES:
            limit = f"{MAX_LINE_BYTES >> 20} MiB"
            raise InputError(f"{place}: longer than the limit of {limit}. Put one document in each object.")
        # The window at least doubles, so that a long item is not decoded over and over.
        if more := "".join(islice(pieces, 1 + 3 * len(rest) // BLOCK_BYTES)):
            window, at = rest + more, 0
        elif in_array or rest:
            raise InputError(
                f"{place}: the JSON is cut off or not valid. Copy the file again, or fix its end."
            )
        else:
            return


def _fault(value: Any, size: int) -> str | None:
    """A fixed limit on depth gives the same rows whatever the caller's stack holds."""
    if not isinstance(value, dict):
        return 'not a JSON object such as {"text": "..."}'
    level: list[Any] = [value] if size > 2 * MAX_DEPTH else []
    depth = 0
    while level:
        items = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
        level, depth = [item for item in items if isinstance(item, dict | list)], depth + 1
    return _TOO_DEEP if depth > MAX_DEPTH else None


def _by_key(rows: list[dict[str, Any]]) -> dict[str, tuple[list[int], list[Any]]]:
    """For each key, the rows that have it and their values."""
    found: dict[str, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
    for at, row in enumerate(rows):
        for key, value in row.items():
            places, values = found[key]
            places.append(at)
            values.append(value)
    return found


def _paths(prefix: str, value: Any) -> Iterator[str]:
    """The first item stands for a list."""
    inner = (
        value.items() if isinstance(value, dict) else enumerate(value[:1] if isinstance(value, list) else ())
    )
    for key, item in inner if len(prefix) < 200 else ():
        yield f"{prefix}.{key}"
        yield from _paths(f"{prefix}.{key}", item)


def _kinds(values: list[Any]) -> Counter[str]:
    kinds = Counter({kind.__name__: count for kind, count in Counter(map(type, values)).items()})
    largest = max([abs(value) for value in values if type(value) is int]) if "int" in kinds else 0
    if largest > _EXACT:
        kinds["long" if largest < 2**63 else "huge"] = kinds.pop("int")
    return kinds


def _field(key: str, seen: Counter[str], rows: int) -> pa.Field:
    kind = next((kind for fitting, kind in _TYPES if seen.keys() - {"NoneType"} <= fitting), None)
    marks = [HOLDS_JSON] * (kind is None) + [NULL_IS_ABSENT] * (seen.total() < rows and not seen["NoneType"])
    name = key.encode(errors="backslashreplace").decode()
    return pa.field(name, kind or pa.string(), metadata=dict.fromkeys(marks, b"1") or None)


def _array(field: pa.Field, values: list[Any]) -> pa.Array:
    if marked(field, HOLDS_JSON):
        return from_bytes(
            [None if v is None else to_json(v).encode(errors="backslashreplace") for v in values]
        )
    if field.type == pa.string():
        return from_bytes([None if value is None else value.encode() for value in values])
    numbers = np.array([0 if value is None else value for value in values], str(field.type))
    return from_numpy(numbers, np.array([value is not None for value in values]))


def _read_with_pyarrow(block: Block, schema: pa.Schema) -> Part | None:
    """The block's rows, or None unless each line is one object that has only these flat columns."""
    from pyarrow import json as arrow_json

    data = block.data
    if len(data) > 16 * BLOCK_BYTES or any(
        marked(field, HOLDS_JSON) or "\\" in field.name for field in schema
    ):
        return None
    codes = np.frombuffer(data, np.uint8)
    feeds = np.flatnonzero(codes == ord("\n"))
    firsts, lasts = (
        codes[np.concatenate([[0], feeds[:-1] + 1])],
        codes[feeds - 1 - (codes[feeds - 1] == ord("\r"))],
    )
    if (firsts != ord("{")).any() or (lasts != ord("}")).any():
        return None
    try:
        table = arrow_json.read_json(
            arrow_file(data),
            arrow_json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            arrow_json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != len(feeds) or table.column(0).num_chunks != 1:
        return None
    columns = [column.chunk(0) for column in table.columns]
    if not all(_is_as_json_reads_it(column, data) for column in columns):
        return None
    return Part(pa.RecordBatch.from_arrays(columns, schema=schema), block.first_line + np.arange(len(feeds)))


def _is_as_json_reads_it(column: pa.Array, data: bytes) -> bool:
    if column.type == pa.float64():
        return _is_exact(to_numpy(column))
    if column.type == pa.int64():
        return bool((to_numpy(column) > -(2**63)).all())
    # Only an escape can make half of a character.
    return column.type != pa.string() or b"\\" not in data or is_utf8(contents(column))


def _is_exact(numbers: np.ndarray) -> bool:
    """Whether both an integer and a float can hold each. NaN is not."""
    limit = _EXACT + (numbers.dtype.kind == "i")
    return bool(((numbers > -limit) & (numbers < limit)).all())
