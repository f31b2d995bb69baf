"""Which output file in a folder belongs to which input file."""

import posixpath
import re
from pathlib import Path, PurePosixPath

from cnewscls.errors import UsageError
from cnewscls.formats.location import is_remote, resolve
from cnewscls.formats.suffixes import named_compression, named_format
from cnewscls.formats.writer import output_format


def mirror(names: list[str], format: str | None) -> dict[str, str]:
    """Each output's name, with its input's."""
    found: dict[str, str] = {}
    for name in names:
        target = _output_name(name, format)
        if found.setdefault(target, name) != name:
            raise UsageError(
                f"{found[target]} and {name} would both be written to {target}. "
                "Rename one, or choose the inputs with a glob."
            )
    return found


def position(inner: str, outer: str) -> PurePosixPath | None:
    """Where one folder lies within another, if it does."""
    below, above = real_path(inner), real_path(outer)
    return below.relative_to(above) if below.is_relative_to(above) else None


def real_path(location: str) -> PurePosixPath:
    """One spelling for all the ways to name a place."""
    filesystem, path = resolve(location)
    if is_remote(location) and filesystem.type_name != "local":
        return PurePosixPath(f"{filesystem.type_name}:", path)
    return PurePosixPath(Path(path).resolve().as_posix())


def written_format(name: str) -> str | None:
    try:
        return output_format(name)
    except UsageError:
        return None


def _output_name(name: str, format: str | None) -> str:
    """A format that can be written is kept; the others become Parquet."""
    # Bytes that are not UTF-8, as in names from a GBK archive, would make the folder unreadable to Arrow.
    name = re.sub("[\udc80-\udcff]", lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", name)
    own = written_format(name)
    if own and format in (None, own):
        return name
    for has_suffix in (named_compression, named_format):
        if has_suffix(name):
            name = posixpath.splitext(name)[0]
    return f"{name}.{format or 'parquet'}"
