"""A zip archive, read as a folder. Its members are streamed, and never unpacked to disk."""

import posixpath
import zipfile
from contextlib import ExitStack
from typing import Any

from cnewscls.errors import InputError
from cnewscls.formats.location import is_hidden
from cnewscls.formats.streams import Stream, detect_encoding

MAX_MEMBERS = 1_000_000
MAX_UNPACKED_BYTES = 64 << 30
_UTF8_NAME, _ENCRYPTED = 0x800, 0x1  # a member's flags


class Archive:
    def __init__(self, stream: Stream) -> None:
        self.name = stream.name
        try:
            self.file = zipfile.ZipFile(stream.random_access())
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
