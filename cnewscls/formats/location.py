"""Where data lies, and what its name says: a local path, "-" for a standard stream, or a file-system URI."""

import functools
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from cnewscls.errors import InputError, UsageError

STREAM = "-"
_URI = re.compile(r"([A-Za-z][\w+.-]+://[^/?]*)([^?]*)(.*)", re.DOTALL)
_WILDCARD = re.compile(r"[*?[]")


COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": "xz"}
_FORMATS = {
    "parquet": (".parquet", ".pq", ".parq"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "xlsx": (".xlsx", ".xlsm", ".xls"),
    "lines": (".txt",),
}


def is_remote(location: str) -> bool:
    """Whether this is a URI, which only `resolve` can open. That includes file://."""
    return bool(_URI.match(location))


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    """The file system, and the path within it."""
    if not is_remote(location):
        return fs.LocalFileSystem(), Path(location).absolute().as_posix()
    host, path, query = _parts(location)
    try:
        system, root = _file_system(f"{host}/{query}")
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{host}{path}: this URI cannot be opened ({error}).") from error
    return system, root.rstrip("/") + unquote(path).rstrip("/")


def join(folder: str, relative: str) -> str:
    """The location of a file in a folder. A URI keeps its query, which holds its endpoint."""
    if not is_remote(folder):
        return os.path.join(folder, relative)
    host, path, query = _parts(folder)
    return f"{host}{path.rstrip('/')}/{quote(relative, safe='/=')}{query}"


def beside(location: str, name: str) -> str:
    host, path, query = _parts(location)
    return join(host + os.path.dirname(path) + query, name)


def suffixes(location: str) -> list[str]:
    return Path(_parts(location)[1].lower()).suffixes


def exists(location: str) -> bool:
    return _kind(location) != fs.FileType.NotFound


def is_many(location: str) -> bool:
    """Whether this is a folder or a glob. A file that exists is itself, even with brackets in its name."""
    if location == STREAM:
        return False
    kind = _kind(location)
    is_glob = kind == fs.FileType.NotFound and bool(_WILDCARD.search(_parts(location)[1]))
    return is_glob or kind == fs.FileType.Directory


def list_files(location: str) -> tuple[str, list[str]]:
    """The root of a folder or glob, and the sorted paths of its visible files, relative to that."""
    host, path, query = _parts(location)
    names = path.replace(os.sep, "/").rstrip("/").split("/")
    wild = [] if exists(location) else [at for at, name in enumerate(names) if _WILDCARD.search(name)]
    root, pattern = location, ["**"]
    if wild:
        root, pattern = f"{host}{'/'.join([*names[: wild[0]], ''])}{query}" or ".", names[wild[0] :]
    if _kind(root) != fs.FileType.Directory:
        raise InputError(f"{root}: no such folder. Check the path.")
    found = _remote_files(root) if is_remote(root) else _local_files(root)
    return root, sorted(name for name in found if _matches(name.split("/"), pattern))


def _parts(location: str) -> tuple[str, ...]:
    """Scheme and host, path, query. A local path has the middle one only."""
    uri = _URI.match(location)
    return uri.groups() if uri else ("", location, "")


@functools.cache
def _file_system(uri: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(uri)


def _kind(location: str) -> fs.FileType:
    if is_remote(location):
        system, path = resolve(location)
        return system.get_file_info(path).type
    if os.path.isdir(location):  # not through pyarrow, which refuses names that are not UTF-8
        return fs.FileType.Directory
    return fs.FileType.File if os.path.exists(location) else fs.FileType.NotFound


def is_hidden(name: str) -> bool:
    # `~$` marks Excel's lock files. `_day=1` is a partition folder, as it is to Spark.
    return name.startswith((".", "~$")) or (name.startswith("_") and "=" not in name) or name == "Thumbs.db"


def _local_files(folder: str, above: tuple[str, ...] = ()) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above:  # a link that leads back up
        return
    for entry in list(os.scandir(folder)):
        if is_hidden(entry.name):
            continue
        if entry.is_dir():
            yield from (f"{entry.name}/{name}" for name in _local_files(entry.path, (*above, real)))
        else:
            yield entry.name


def _remote_files(folder: str) -> Iterator[str]:
    system, root = resolve(folder)
    for info in system.get_file_info(fs.FileSelector(root, recursive=True)):
        name = info.path[len(root) :].lstrip("/")
        if info.is_file and not any(is_hidden(part) for part in name.split("/") if part):
            yield name


def _matches(names: list[str], pattern: list[str]) -> bool:
    """A glob that matches a folder matches all that is in it."""
    if not pattern or not names:
        return not pattern
    if pattern[0] == "**":
        return _matches(names, pattern[1:]) or _matches(names[1:], pattern)
    return fnmatchcase(names[0], pattern[0]) and _matches(names[1:], pattern[1:])


def named_compression(name: str) -> str | None:
    return COMPRESSIONS.get("".join(suffixes(name)[-1:]))


def named_format(name: str) -> str | None:
    last = "".join([suffix for suffix in suffixes(name) if suffix not in COMPRESSIONS][-1:])
    return next((format for format, known in _FORMATS.items() if last in known), None)


def real_path(location: str) -> PurePosixPath:
    """One spelling for all the ways to name a place."""
    filesystem, path = resolve(location)
    if is_remote(location) and filesystem.type_name != "local":
        return PurePosixPath(f"{filesystem.type_name}:", path)
    return PurePosixPath(Path(path).resolve().as_posix())
