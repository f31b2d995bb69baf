"""What a file's name says about its format and compression."""

from cnewscls.formats.location import suffixes

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_FORMATS = {
    "parquet": (".parquet", ".pq", ".parq"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "xlsx": (".xlsx", ".xlsm", ".xls"),
    "lines": (".txt",),
}


def named_compression(name: str) -> str | None:
    return COMPRESSIONS.get("".join(suffixes(name)[-1:]))


def named_format(name: str) -> str | None:
    last = "".join([suffix for suffix in suffixes(name) if suffix not in COMPRESSIONS][-1:])
    return next((format for format, known in _FORMATS.items() if last in known), None)
