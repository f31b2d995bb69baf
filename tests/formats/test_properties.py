"""The parsers that the project wrote, and pyarrow's where it stands in for them, on seeded random input."""

import csv
import io
import json
import random

import pytest

from cnewscls.errors import InputError
from cnewscls.formats import jsonl, streams, tables
from cnewscls.formats.reader import open_input
from cnewscls.settings.reading import ReadOptions

PLAIN = ["体", "育", "a", "007", "NA", " "]
ODD = [*'",\t|\n\r\\\0\x1a\u2028\ufeff\u3000', '""', "\r\n", "\\N", "_!_", "text"]
VALUES = [
    *[
        '"文"',
        '""',
        '"2024-01-02"',
        '"\\u4f53\\n\\""',
        '"\\ud83d\\ude00"',
        '"\\udc00"',
        '"\\u0000"',
        '"null"',
        '"\t"',
    ],
    *["1", "-0", "1.0", "1e3", "0.1", "1e400", "NaN", "Inf", "01", "true", "null", "[1]", '{"b": {}}'],
    *map(str, [2**53, 2**53 + 1, 2**63 - 1, 2**63, -(2**63), 2**70]),
]


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    """So that short files have many blocks, which end anywhere."""
    monkeypatch.setattr(streams, "HEAD_BYTES", 60)
    monkeypatch.setattr(tables, "HEADER_ROWS", 2)
    chunks = streams.Stream.chunks
    monkeypatch.setattr(streams.Stream, "chunks", lambda stream, size: chunks(stream, 70))


def outcome(path, **options):
    """All that a caller can see: the schema, the rows, their numbers, and what was skipped; or the error."""
    try:
        with open_input(path, ReadOptions(encoding="utf-8", **options)) as source:
            parts = list(source.numbered())
            for part in parts:
                part.batch.validate(full=True)
            rows = [
                row
                for part in parts
                for row in zip(part.numbers.tolist(), part.batch.to_pylist(), strict=True)
            ]
            return [(field, field.metadata) for field in source.schema], rows, source.request.bad
    except InputError as error:
        return str(error)


def rows_of(path, **options):
    return [row for _, row in outcome(path, **options)[1]]


def with_and_without_pyarrow(monkeypatch, module, path, **options):
    """Both outcomes, and the number of blocks that pyarrow read."""
    quick, parts = module._read_with_pyarrow, []
    with monkeypatch.context() as patch:
        patch.setattr(module, "_read_with_pyarrow", lambda *block: parts.append(quick(*block)) or parts[-1])
        fast = outcome(path, **options)
        patch.setattr(module, "_read_with_pyarrow", lambda *block: None)
        return fast, outcome(path, **options), sum(map(bool, parts))


def cell(rng, odd):
    return "".join(rng.choice(ODD if rng.random() < odd else PLAIN) for _ in range(rng.randrange(5)))


@pytest.mark.parametrize(
    ("separator", "dialect"),
    [(",", None), ("\t", None), ("_!_", None), ("\x01", "hive"), (",", "spark"), ("\t", "mysql")],
)
def test_pyarrow_gives_the_splitter_s_rows(save, monkeypatch, separator, dialect):
    used = 0
    for seed in range(30):
        rng = random.Random(seed)
        width, odd, end = rng.choice([1, 2, 3]), rng.choice([0.02, 0.2]), rng.choice(["\n", "\r\n"])
        rows = [["text", "b", "c"][:width]]
        for _ in range(25):
            cells = [cell(rng, odd) for _ in range(width)]
            rows.append(['"' + one.replace('"', '""') + '"' if rng.random() < 0.2 else one for one in cells])
        path = save("a.txt", "".join(separator.join(cells) + end for cells in rows))
        options = {"separator": separator, "dialect": dialect, "skip_bad_rows": True}
        fast, plain, blocks = with_and_without_pyarrow(monkeypatch, tables, path, **options)
        assert fast == plain, seed
        used += blocks
    assert used > 20


def test_pyarrow_gives_the_json_module_s_rows(save, monkeypatch):
    used = 0
    for seed in range(50):
        rng = random.Random(seed)
        usual = {"text": '"文"', "a": rng.choice(['"x"', "1", "0.5", "true", "null"])}
        lines = []
        for _ in range(16):
            keys = [*usual] if rng.random() < 0.9 else rng.choices([*usual, "late"], k=rng.randrange(3))
            values = [rng.choice(VALUES) if rng.random() < 0.04 else usual.get(key, "2") for key in keys]
            line = "{" + ", ".join(f'"{key}": {value}' for key, value in zip(keys, values, strict=True)) + "}"
            lines.append(line + (rng.choice(["", line, "\r", " ", "\n", "}"]) if rng.random() < 0.05 else ""))
        path = save("a.jsonl", "\n".join(lines))
        fast, plain, blocks = with_and_without_pyarrow(monkeypatch, jsonl, path, skip_bad_rows=True)
        assert repr(fast).replace("-0.0", "0.0") == repr(plain), seed
        used += blocks
    assert used > 200


def excel(cells):
    buffer = io.StringIO()
    csv.writer(buffer).writerow(cells)
    return buffer.getvalue()


def spark(cells):
    quoted = ('"' + one.replace("\\", "\\\\").replace('"', '\\"') + '"' for one in cells)
    return (
        ",".join(q if set(one) & set('",\r\n') else one for one, q in zip(cells, quoted, strict=True)) + "\n"
    )


def mysql(cells):
    escapes = str.maketrans({"\\": "\\\\", "\t": "\\\t", "\n": "\\\n", "\r": "\\r", "\0": "\\0"})
    return "\t".join(one.translate(escapes) for one in cells) + "\n"


@pytest.mark.parametrize(("write", "dialect"), [(excel, None), (spark, "spark"), (mysql, "mysql")])
def test_what_a_tool_writes_is_read_back(save, write, dialect):
    for seed in range(60):
        rng = random.Random(seed)
        rows = [["7", cell(rng, 0.5), cell(rng, 0.5)] for _ in range(12)]
        rows = [row for row in rows if "\\N" not in row]
        path = save("a.csv", "".join(map(write, [["id", "text", "note"], *rows])))
        assert [list(row.values()) for row in rows_of(path, dialect=dialect)] == rows, seed


def test_an_array_gives_the_rows_of_its_json_lines_and_a_cut_one_is_refused(save):
    for seed in range(60):
        rng = random.Random(seed)
        values = [None, 1.5, 2**70, float("inf"), ["]", {"a": "}"}], "😀" * 40]
        rows = [{"text": cell(rng, 0.5), "a": rng.choice(values)} for _ in range(rng.randrange(2, 9))]
        whole = json.dumps(rows, ensure_ascii=rng.random() < 0.5, indent=rng.choice([None, 1]))
        assert rows_of(save("a.json", whole)) == rows_of(save("a.jsonl", "\n".join(map(json.dumps, rows)))), (
            seed
        )
        assert "a.json, item" in outcome(save("a.json", whole[: rng.randrange(2, len(whole))])), seed


def test_any_bytes_give_rows_or_a_clear_error(save):
    pieces = [text.encode() for text in [*PLAIN, *ODD, *"{}[]:<>\n\n\x01", '{"text":', "label", "__label__"]]
    kinds = set()
    for seed in range(250):
        rng = random.Random(seed)
        data = b"".join(rng.choices([*pieces, b"\xff"][: len(pieces) + seed % 2], k=rng.randrange(60)))
        kinds.add(type(outcome(save(rng.choice(["a.txt", "a.csv", "a.tsv", "a.json", "a"]), data))))
    assert kinds == {str, tuple}


def test_json_lines_are_written_as_the_json_module_writes_them(save, convert):
    rng = random.Random(0)
    keys = [rng.sample(["text", 'a"b', "c"], rng.randrange(4)) for _ in range(200)]
    rows = [
        {key: cell(rng, 0.6) + chr(rng.randrange(128)) for key in sorted(some)}
        for some in [["text", 'a"b', "c"], *keys]
    ]
    content = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).replace("\u2028", "\\u2028")
    assert convert(save("a.jsonl", content), "out.jsonl").read_bytes() == content.encode()
