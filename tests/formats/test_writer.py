import csv
import gc
import io
import os

import pyarrow as pa
import pytest

from cnewscls.errors import OutputError, UsageError
from cnewscls.formats.writer import open_writer, output_format

TEXTS = ["一,二", '"引语', "两\r\n行", "制\t表", "孤\r回车", "\0\x1a\u2028", "", " 空格 "]
FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "＝1"]


def written(name, columns, **settings):
    batch, sink = pa.record_batch(columns), io.BytesIO()
    with open_writer(sink, name, batch.schema, **settings) as writer:
        writer.write(batch.slice(0, 1))
        writer.write(batch.slice(1, 0))
        writer.write(batch.slice(1))
    return sink.getvalue()


def cells(data, dialect="excel"):
    return list(csv.reader(io.StringIO(data.decode("utf-8-sig"), newline=""), dialect))


@pytest.mark.parametrize(("name", "dialect"), [("a.csv", "excel"), ("a.tsv", "excel-tab")])
def test_a_spreadsheet_s_parser_gets_every_text_back(name, dialect):
    assert cells(written(name, {"text": TEXTS}), dialect) == [["text"], *([text] for text in TEXTS)]


@pytest.mark.parametrize("name", ["a.parquet", "a.CSV", "a.tsv.gz", "a.csv.bz2", "a.jsonl.zst", "a.json.xz"])
def test_the_reader_gets_every_text_back(save, read, name):
    data = written(name, {"id": ["007"] * len(TEXTS), "text": TEXTS})
    assert read(save(name, data)) == [{"id": "007", "text": text} for text in TEXTS]


@pytest.mark.parametrize(
    ("suffix", "start"), [("gz", b"\x1f\x8b"), ("bz2", b"BZh"), ("zst", b"(\xb5"), ("xz", b"\xfd7z")]
)
def test_compression_follows_the_name(suffix, start):
    assert written(f"a.tsv.{suffix}", {"text": ["一"]}).startswith(start)


def test_only_a_csv_file_has_the_bom_and_line_ends_of_excel():
    columns = {"text": ["一"], "p": pa.array([0.1], pa.float32())}
    assert written("a.csv", columns).decode() == "\ufefftext,p\r\n一,0.1\r\n"
    assert written("-", columns, format="csv").decode() == "text,p\n一,0.1\n"
    assert written("a.tsv", columns).decode() == written("-", columns).decode() == "text\tp\n一\t0.1\n"


def test_formulas_stay_text_only_when_asked_and_numbers_stay_numbers():
    columns = {"=name": [*FORMULAS, "-1.5", "一=1"]}
    safe = [cell for [cell] in cells(written("a.csv", columns, spreadsheet_safe=True))]
    assert safe == ["'=name", *(f"'{formula}" for formula in FORMULAS), "-1.5", "一=1"]
    assert [cell for [cell] in cells(written("a.csv", columns))] == ["=name", *columns["=name"]]


@pytest.mark.parametrize("output", ["o.parquet", "o.csv", "o.tsv.gz", "o.jsonl"])
@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", ""), ("a.csv", "\ufeff"), ("a.csv", "id,text"), ("a.jsonl", "\n")]
)
def test_no_rows_give_a_valid_output(save, convert, read, name, content, output):
    assert read(convert(save(name, content), output)) == []


@pytest.mark.parametrize("name", ["out", "out.xlsx", "out.txt", "out.parquet.gz"])
def test_a_name_that_gives_no_output_format_is_misuse(name):
    with pytest.raises(UsageError, match=r"\.parquet"):
        output_format(name)


def test_a_failure_leaves_no_footer_that_would_make_a_short_file_look_whole():
    batch, sink = pa.record_batch({"text": ["a" * 2**20] * 40}), io.BytesIO()
    with pytest.raises(KeyError), open_writer(sink, "a.parquet", batch.schema) as writer:
        writer.write(batch)
        raise KeyError
    del writer
    gc.collect()
    assert sink.getvalue().startswith(b"PAR1") and not sink.getvalue().endswith(b"PAR1")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's full device")
@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.jsonl.gz", "a.tsv.xz"])
def test_a_full_disk_names_the_output(name):
    batch = pa.record_batch({"text": ["一"]})
    with (
        open("/dev/full", "wb", buffering=0) as sink,
        pytest.raises(OutputError, match=f"{name} cannot be written: No space left"),
        open_writer(sink, name, batch.schema) as writer,
    ):
        writer.write(batch)
