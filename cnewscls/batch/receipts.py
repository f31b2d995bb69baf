"""What an output folder remembers.

    _receipts/_job.<key>        the model and options that the folder is written with
    _receipts/<output>.<key>    that output is finished; the key covers the job, the input and the output
    _SUCCESS                    the last run finished every file

All are empty, and speak by their names: one listing reads them all, and Polars passes over only empty files.
"""

import contextlib
from collections import defaultdict

import pyarrow.fs

from cnewscls.batch.plan import digest
from cnewscls.formats.atomic import TEMPORARY
from cnewscls.formats.location import resolve

RECEIPTS, JOB, SUCCESS = "_receipts", "_job", "_SUCCESS"


class OutputFolder:
    def __init__(self, location: str) -> None:
        self.filesystem, root = resolve(location)
        self.root = root.rstrip("/")

    def survey(self) -> tuple[set[str], defaultdict[str, list[str]]]:
        """The names of the files in the folder, and the receipts' keys for each output and for `JOB`."""
        names, keys = set(), defaultdict(list)
        everything = pyarrow.fs.FileSelector(self.root, allow_not_found=True, recursive=True)
        for info in self.filesystem.get_file_info(everything):
            name = info.path[len(self.root) + 1 :]
            if info.is_file and name.startswith(f"{RECEIPTS}/"):
                output, _, key = name.removeprefix(f"{RECEIPTS}/").rpartition(".")
                keys[output].append(key)
            elif info.is_file:
                names.add(name)
        return names, keys

    def key(self, output: str, job: str, input_fingerprint: str) -> str:
        info = self.filesystem.get_file_info(f"{self.root}/{output}")
        return digest(job, input_fingerprint, info.size, info.mtime_ns)

    def has_receipt(self, output: str, key: str) -> bool:
        return self.filesystem.get_file_info(f"{self.root}/{RECEIPTS}/{output}.{key}").is_file

    def give_receipt(self, output: str, key: str) -> None:
        self.touch(f"{RECEIPTS}/{output}.{key}")

    def revoke(self, output: str, keys: list[str]) -> None:
        for key in keys:
            self.remove(f"{RECEIPTS}/{output}.{key}")

    def sweep(self, names: set[str]) -> None:
        """Remove those that a killed writer left half written."""
        for name in names:
            if TEMPORARY.fullmatch(name.rpartition("/")[2]):
                self.remove(name)

    def touch(self, name: str) -> None:
        path = f"{self.root}/{name}"
        if self.filesystem.type_name == "local":  # object stores need no folders
            self.filesystem.create_dir(path.rpartition("/")[0])
        self.filesystem.open_output_stream(path, compression=None).close()

    def remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{name}")
