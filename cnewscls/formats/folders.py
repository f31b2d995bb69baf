"""Folders, globs and zips: which of their files are data, and the layouts with one document a file.

A zip is read as a folder. Its members are streamed, and never unpacked to disk.
"""

import json
import logging
import os
import posixpath
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from cnewscls.errors import InputError, without_secrets
from cnewscls.formats.arrays import from_strings
from cnewscls.formats.layout import binary_format, holds_rows
from cnewscls.formats.location import exists, is_hidden, join, list_files, named_format
from cnewscls.formats.source import Part, Request, Source, grouped, string_schema
from cnewscls.formats.streams import MAX_LINE_BYTES, Stream, Text, detect_encoding
from cnewscls.settings.reading import ReadOptions

log = logging.getLogger(__name__)

# Files that describe a data set, and are no part of it.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|changelog|citation)([._-].*)?|说明\.\w+|desktop\.ini"
    r"|(class|classes|label|(class|label)_list|vocab|stop_?words)\.txt"
    r"|(dataset_infos?|dataset_dict|state|dataset-metadata)\.json|.*\.(py|ipynb|sh|crc|md5|sha256)",
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?|训练)|(?P<test>test(?:ing)?|answer|测试)"
    r"|(?P<val>val|valid|validation|dev|验证))(?![a-z])",
    re.IGNORECASE,
)
_DELTA_LOG = "_delta_log"
MAX_MEMBERS = 1_000_000
MAX_UNPACKED_BYTES = 64 << 30
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1  # a member's flags


@dataclass(frozen=True)
class Folder:
    name: str  # as it may be shown
    files: list[str]  # those that are data
    open: Callable[[str, ExitStack], Stream]

    @classmethod
    def at(cls, path: str, options: ReadOptions) -> "Folder":
        root, files = _listed(path, options)
        return cls(without_secrets(root), files, lambda name, stack: Stream(join(root, name), stack))

    @classmethod
    def of_zip(cls, stream: Stream, options: ReadOptions) -> "Folder":
        archive = Archive(stream)
        names = archive.names()
        if any(f"{_DELTA_LOG}/" in name for name in archive.members):
            raise InputError(
                f"{stream.name} holds a table with a {_DELTA_LOG}. Unpack it, and pass the folder."
            )
        return cls(stream.name, _only_data(stream.name, names, options), archive.open)


def data_files(path: str, options: ReadOptions) -> tuple[str, list[str]]:
    """The root of a folder or glob that is to be classified, and its data files' paths within that."""
    root, names = _listed(path, options)
    if not options.format and 2 * sum(named_format(name) == "lines" for name in names) > max(len(names), 2):
        log.info(
            "%s: each line of a .txt file is one document. If each file is one, pass --format documents.",
            without_secrets(path),
        )
    return root, names


def _listed(path: str, options: ReadOptions) -> tuple[str, list[str]]:
    root, names = list_files(path)
    return root, _only_data(without_secrets(root), _current_files(root, names), options)


def _only_data(where: str, names: list[str], options: ReadOptions) -> list[str]:
    class_list = os.path.basename(options.class_list or "")
    # Markdown beside other files describes them. By itself, it is the data.
    notes = 2 * sum(name.endswith(".md") for name in names) <= len(names)
    others = {
        name
        for name in names
        if _NOT_DATA.fullmatch(base := posixpath.basename(name))
        or base == class_list
        or (notes and name.endswith(".md") and options.format != "documents")
    }
    if not others or len(others) == len(names):
        return names
    log.info("%s: passed over, as not data: %s.", where, _some(sorted(others)))
    return [name for name in names if name not in others]


def _some(names: list[str]) -> str:
    return ", ".join(names[:10]) + ", ..." * (len(names) > 10)


def _current_files(root: str, names: list[str]) -> list[str]:
    """A lakehouse table keeps replaced files on disk, and only its log says which they are."""
    convert = "Write its rows to plain Parquet with the tool that made it, and pass that"
    if any(re.search(r"(^|/)metadata/.*\.metadata\.json$", name) for name in names):
        raise InputError(f"{root} holds an Iceberg table, whose files include old rows. {convert}.")
    parquet = (name for name in names if named_format(name) == "parquet")
    for table in {re.sub(r"([^/]*=[^/]*/)*[^/]*$", "", name, count=1) for name in parquet}:
        if exists(join(root, f"{table}.hoodie")):
            raise InputError(f"{join(root, table)} is a Hudi table, whose files include old rows. {convert}.")
        if exists(delta_log := join(root, table + _DELTA_LOG)):
            current = _replayed(delta_log)
            if current is None:
                raise InputError(
                    f"{delta_log} is incomplete, or uses deletion vectors or column mapping, so the table's "
                    f"files are not simply its rows. {convert}."
                )
            log.info("%s names the table's current files. Others are left out.", without_secrets(delta_log))
            names = [name for name in names if not name.startswith(table) or name[len(table) :] in current]
    return names


def _replayed(delta_log: str) -> set[str] | None:
    """The files that a Delta table now has, or None if its commits do not tell."""
    commits = [name for name in list_files(delta_log)[1] if re.fullmatch(r"\d+\.json", name)]
    if not commits or int(commits[-1].removesuffix(".json")) != len(commits) - 1:
        return None
    current = set()
    for commit in commits:
        with ExitStack() as stack:
            lines = Text(Stream(join(delta_log, commit), stack), ReadOptions(encoding="utf-8")).lines()
            try:
                for action in (json.loads(line) for _, line in lines if line.strip()):
                    added, settings = (
                        action.get("add", {}),
                        action.get("metaData", {}).get("configuration", {}),
                    )
                    if (
                        added.get("deletionVector")
                        or settings.get("delta.columnMapping.mode", "none") != "none"
                    ):
                        return None
                    if added:
                        current.add(unquote(added["path"]))
                    elif "remove" in action:
                        current.discard(unquote(action["remove"]["path"]))
            except (ValueError, AttributeError, KeyError, TypeError):
                return None
    return current


def partition_values(name: str) -> dict[str, str | None]:
    """The columns that Hive, Spark and pyarrow store in folders' names, as in `label=体育/part-0.parquet`."""
    pairs = (folder.split("=", 1) for folder in name.split("/")[:-1] if "=" in folder[1:])
    return {unquote(k): None if v == "__HIVE_DEFAULT_PARTITION__" else unquote(v) for k, v in pairs}


def holds_classes(folder: Folder, request: Request) -> bool:
    """Whether most files are plain documents in sub-folders, rather than tables or labelled lines."""
    options = request.options
    if options.format or options.describes_table:
        return options.format in ("folders", "documents")
    start = len(_wrapper(folder.files))
    documents = [
        name
        for name in folder.files
        if "/" in name[start:] and named_format(name) in (None, "lines") and not partition_values(name)
    ]
    if 2 * len(documents) <= len(folder.files):
        return False
    with ExitStack() as stack:
        return not holds_rows(folder.open(documents[0], stack), options)


def _wrapper(names: list[str]) -> str:
    """The folders that hold all the classes' folders, as a zip's top folder does."""
    shared = posixpath.commonpath([posixpath.dirname(name) for name in names]) + "/"
    nested = sum("/" in name.removeprefix(shared) for name in names)
    return shared if shared != "/" and 2 * nested > len(names) else ""


def split_flags(folder: Folder, names: list[str]) -> str:
    """If these files or folders are a data set's splits, the flags of `train` that keep them apart."""
    splits: dict[str, str] = {}
    for name in names:
        if found := _SPLIT.search(name):
            whole = re.compile(r"[^/\d]*").match(name, found.end())
            path = whole.string[: whole.end()] if whole else name
            splits.setdefault(str(found.lastgroup), path + "*" * name[len(path) :][:1].isdigit())
    if "train" not in splits or len(splits) < 2:
        return ""
    paths = {flag: join(folder.name, splits[flag]) for flag in ("train", "val", "test") if flag in splits}
    return " ".join(
        f"--{flag} {path!r}" if "*" in path else f"--{flag} {path}" for flag, path in paths.items()
    )


def read_classes(folder: Folder, request: Request) -> Source:
    """One folder a class, and one document a file."""
    start = len(_wrapper(folder.files))
    labels = {name: name[start:].partition("/")[0] for name in folder.files if "/" in name[start:]}
    if not labels:
        raise InputError(f"{folder.name} has no labels. Put each class's documents in a folder of that name.")
    if loose := [name for name in folder.files if name not in labels]:
        request.warn(f"{folder.name}: files outside the classes' folders are left out: {_some(loose)}.")
    for label in set(labels.values()):
        if label != label.encode(errors="replace").decode():
            raise InputError(
                f"{folder.name}: the folder name {label!a} is not UTF-8. Rename it, as convmv does."
            )
    if flags := split_flags(folder, sorted({name[:start] + label for name, label in labels.items()})):
        raise InputError(f"{folder.name}: its folders are a data set's splits, not classes. Pass {flags}.")
    return _source(folder, labels, ["label", "text", "file"], request)


def read_documents(folder: Folder, request: Request) -> Source:
    return _source(folder, dict.fromkeys(folder.files, ""), ["file", "text"], request)


def _source(folder: Folder, labels: dict[str, str], columns: list[str], request: Request) -> Source:
    schema, done = string_schema(columns), 0

    def parts() -> Iterator[Part]:
        nonlocal done
        for numbers, rows in grouped(_documents(folder, labels, request), request):
            done = int(numbers[-1])
            arrays = [from_strings([row[name] for row in rows]) for name in columns]
            yield Part(pa.RecordBatch.from_arrays(arrays, schema=schema), numbers)

    return Source(
        folder.name, request, schema, parts(), lambda: done / max(len(labels), 1), "file", ("text",)
    )


def _documents(
    folder: Folder, labels: dict[str, str], request: Request
) -> Iterator[tuple[int, dict[str, str], int]]:
    encoding = "utf-8"  # a damaged file does not show its own, and most likely has the one before's
    for number, (name, label) in enumerate(labels.items(), 1):
        try:
            with ExitStack() as stack:
                stream = folder.open(name, stack)
                if format := binary_format(stream, request.options):
                    raise InputError(f"{stream.name} is a {format} file, and not one document. Leave it out.")
                text = Text(stream, request.options, usual=encoding)
                document = _whole(text)
        except InputError as error:
            if not request.options.skip_bad_rows:
                raise
            request.bad.append(str(error))
            request.bad_labels[label] += 1
            continue
        encoding = encoding if document.isascii() else text.encoding
        shown = name.encode(errors="surrogateescape").decode(errors="backslashreplace")
        yield number, {"label": label, "text": document, "file": shown}, len(document)


def _whole(text: Text) -> str:
    data = bytearray()
    for block in text.blocks():
        data += block.data.replace(b"\r\n", b"\n")
        if len(data) > MAX_LINE_BYTES:
            limit = f"{MAX_LINE_BYTES >> 20} MiB"
            raise InputError(f"{text.name} is longer than a document's limit of {limit}. Check --format.")
    return data[:-1].decode()


class Archive:
    def __init__(self, stream: Stream) -> None:
        self.name = stream.name
        try:
            self.file = zipfile.ZipFile(stream.buffered())
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise InputError(
                f"{self.name}: the zip is cut off or damaged ({error}). Copy it again."
            ) from error
        members = [member for member in self.file.infolist() if not member.filename.endswith("/")]
        if len(members) > MAX_MEMBERS or sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise InputError(
                f"{self.name} is past a zip's limits of {MAX_MEMBERS:,} files and "
                f"{MAX_UNPACKED_BYTES >> 30} GiB unpacked. Unpack it, and pass the folder."
            )
        if any(member.flag_bits & _ENCRYPTED for member in members):
            raise InputError(f"{self.name} has a password. Unpack it, and pass the folder.")
        self.members = dict(zip(_names(members), members, strict=True))
        if len(self.members) < len(members):
            raise InputError(f"{self.name} holds two files of one name. Unpack it, and pass the folder.")

    def names(self) -> list[str]:
        return sorted(name for name in self.members if not any(map(is_hidden, name.split("/"))))

    def open(self, name: str, stack: ExitStack) -> "Member":
        return Member(self, name, stack)


class Member(Stream):
    def __init__(self, archive: Archive, name: str, stack: ExitStack) -> None:
        self._archive, self._member = archive, name
        super().__init__(f"{archive.name}/{name}", stack)
        self.buffer_size = 0  # going back means unpacking again, so Parquet must read whole column chunks

    def beside(self, name: str) -> Stream | None:
        name = posixpath.join(posixpath.dirname(self._member), name)
        return self._archive.open(name, self._stack) if name in self._archive.members else None

    def _open(self, path: str) -> tuple[Any, int]:
        member = self._archive.members[self._member]
        try:
            return self._stack.enter_context(self._archive.file.open(member)), member.file_size
        except (zipfile.BadZipFile, NotImplementedError, OSError, ValueError) as error:
            raise InputError(
                f"{path} cannot be read ({error}). Unpack the zip, and pass the folder."
            ) from error


def _names(members: list[zipfile.ZipInfo]) -> list[str]:
    """Chinese Windows stores names as GBK and macOS as unmarked UTF-8, and zipfile reads both as CP437."""
    raw = {one: one.filename.encode("cp437") for one in members if not one.flag_bits & _UTF8_NAME}
    encoding = detect_encoding(b"\n".join(raw.values())) or "cp437"
    names = (raw[one].decode(encoding, "replace") if one in raw else one.filename for one in members)
    return [posixpath.normpath(name.replace("\\", "/")).lstrip("/") for name in names]
