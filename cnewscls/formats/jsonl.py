"""JSON Lines. A first pass finds every key and its types, since both may change far into the file."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from cnewscls.errors import InputError
from cnewscls.formats.arrays import (
    HOLDS_JSON,
    NULL_IS_ABSENT,
    from_bytes,
    from_numpy,
    from_strings,
    marked,
    to_json,
)
from cnewscls.formats.source import Part, Request, Source, check_width, empty_source
from cnewscls.formats.streams import Text
from cnewscls.formats.tables import grouped

_TYPES = [
    ({"str"}, pa.string()),
    ({"bool"}, pa.bool_()),
    ({"int", "long"}, pa.int64()),
    ({"int", "float"}, pa.float64()),
]


def read(text: Text, request: Request) -> Source:
    if text.head.lstrip().startswith("[") or text.head.split("\n", 1)[0].strip() == "{":
        raise InputError(f"{text.name} is one JSON document, not JSON Lines. Convert it with `jq -c '.[]'`.")
    text.stream.make_repeatable()
    schema = _schema(text, request)
    if not schema.names:
        return empty_source(text.name, request)
    return Source(text.name, request, schema, _parts(text, request, schema), text.stream.fraction)


def _objects(text: Text, reject: Callable[[str, str], None]) -> Iterator[tuple[int, dict[str, Any], int]]:
    decode = json.JSONDecoder(strict=False).decode  # scripts leave raw tabs in strings
    for number, line in text.lines():
        if not line.strip():
            continue
        try:
            value = decode(line.removeprefix("\ufeff"))
        except json.JSONDecodeError as error:
            reject(f"{text.name}, line {number}", f"not valid JSON ({error.msg}: character {error.pos + 1})")
        except (RecursionError, ValueError):
            reject(f"{text.name}, line {number}", "a value is nested too deeply, or a number is too long")
        else:
            if isinstance(value, dict):
                yield number, value, len(line)
            else:
                reject(f"{text.name}, line {number}", 'not a JSON object such as {"text": "..."}')


def _kinds(values: list[Any]) -> Counter[str]:
    kinds = Counter({kind.__name__: count for kind, count in Counter(map(type, values)).items()})
    largest = max([abs(value) for value in values if type(value) is int]) if "int" in kinds else 0
    if largest > 2**53:  # a float would round it
        kinds["long" if largest < 2**63 else "huge"] = kinds.pop("int")
    return kinds


def _schema(text: Text, request: Request) -> pa.Schema:
    kinds: dict[str, Counter[str]] = defaultdict(Counter)
    count = 0
    for numbers, rows in grouped(_objects(text, request.reject), request):
        count += len(rows)
        keys = dict.fromkeys(chain.from_iterable(rows))
        check_width(f"{text.name}, up to line {numbers[-1]}", len(kinds.keys() | keys))
        for key in keys:
            kinds[key].update(_kinds([row[key] for row in rows if key in row]))
    return pa.schema([_field(key, seen, count) for key, seen in kinds.items()])


def _field(key: str, seen: Counter[str], rows: int) -> pa.Field:
    kind = next((kind for fitting, kind in _TYPES if seen.keys() - {"NoneType"} <= fitting), None)
    marks = [HOLDS_JSON] * (kind is None) + [NULL_IS_ABSENT] * (seen.total() < rows and not seen["NoneType"])
    name = key.encode(errors="backslashreplace").decode()
    return pa.field(name, kind or pa.string(), metadata=dict.fromkeys(marks, b"1") or None)


def _parts(text: Text, request: Request, schema: pa.Schema) -> Iterator[Part]:
    objects = _objects(text, lambda place, cause: None)  # the first pass has reported them
    width = len(schema)
    for numbers, rows in grouped(((number, row, size + width) for number, row, size in objects), request):
        columns = []
        for field in schema:
            values = [row.get(field.name) for row in rows]
            try:
                columns.append(_column(field, values))
            except UnicodeEncodeError as error:
                if request.options.encoding_errors != "replace":
                    raise InputError(
                        f"{text.name}, line {numbers[values.index(error.object)]}: {field.name!r} holds "
                        "half of an escaped character. Pass --encoding-errors replace to go on."
                    ) from None
                columns.append(from_strings(values))
        yield Part(pa.RecordBatch.from_arrays(columns, schema=schema), numbers)


def _column(field: pa.Field, values: list[Any]) -> pa.Array:
    if marked(field, HOLDS_JSON):
        return from_bytes(
            [None if v is None else to_json(v).encode(errors="backslashreplace") for v in values]
        )
    if field.type == pa.string():
        return from_bytes([None if value is None else value.encode() for value in values])
    numbers = np.array([0 if value is None else value for value in values], str(field.type))
    return from_numpy(numbers, np.array([value is not None for value in values]))
