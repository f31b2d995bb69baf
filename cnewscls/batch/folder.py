"""The third unit of work: many files to a mirrored folder, doing only those that are not finished.

    _receipts/_job.<key>        the model and options that the folder is written with
    _receipts/<output>.<key>    that output is finished; the key covers the job, the input and the output
    _SUCCESS                    the last run finished every file

These markers are empty, and speak by their names: one listing reads them all, and Polars passes over only
empty files.
"""

import contextlib
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow.fs

from cnewscls.batch.file import Report, classify_file
from cnewscls.batch.labelling import JobPlan, Labeller, digest
from cnewscls.batch.summary import Files, Statistics
from cnewscls.errors import CnewsclsError, DeviceError, InputError, ModelError, OutputError, UsageError
from cnewscls.formats.atomic import TEMPORARY, fingerprint, locked
from cnewscls.formats.location import (
    join,
    list_files,
    named_compression,
    named_format,
    real_path,
    resolve,
)
from cnewscls.formats.writer import output_format
from cnewscls.parallel import Pool

MARKERS, JOB, SUCCESS = "_receipts", "_job", "_SUCCESS"


logger = logging.getLogger(__name__)


class OutputFolder:
    def __init__(self, location: str) -> None:
        self.filesystem, root = resolve(location)
        self.root = root.rstrip("/")

    def survey(self) -> tuple[set[str], defaultdict[str, list[str]]]:
        """The names of the files in the folder, and the markers' keys for each output and for `JOB`."""
        names, keys = set(), defaultdict(list)
        everything = pyarrow.fs.FileSelector(self.root, allow_not_found=True, recursive=True)
        for info in self.filesystem.get_file_info(everything):
            name = info.path[len(self.root) + 1 :]
            if info.is_file and name.startswith(f"{MARKERS}/"):
                output, _, key = name.removeprefix(f"{MARKERS}/").rpartition(".")
                keys[output].append(key)
            elif info.is_file:
                names.add(name)
        return names, keys

    def key(self, output: str, job: str, input_fingerprint: str) -> str:
        info = self.filesystem.get_file_info(f"{self.root}/{output}")
        return digest(job, input_fingerprint, info.size, info.mtime_ns)

    def has_marker(self, output: str, key: str) -> bool:
        return self.filesystem.get_file_info(f"{self.root}/{MARKERS}/{output}.{key}").is_file

    def mark(self, output: str, key: str) -> None:
        self.touch(f"{MARKERS}/{output}.{key}")

    def revoke(self, output: str, keys: list[str]) -> None:
        for key in keys:
            self.remove(f"{MARKERS}/{output}.{key}")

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


@dataclass(frozen=True)
class FileTask:
    input: str
    folder: str
    name: str  # the output's, within the folder
    old_markers: list[str]


def find_inputs(input: str, output: str, format: str | None) -> dict[str, str]:
    """For each output's name, its input's location. An output folder within the input is not input."""
    root, names = list_files(input)
    if position(root, output):
        raise UsageError(f"The input {input} lies in the output folder {output}. Choose another output.")
    if inside := position(output, root):
        outside = [name for name in names if not name.startswith(f"{inside}/")]
        if len(outside) < len(names) and JOB not in OutputFolder(output).survey()[1]:
            raise UsageError(f"The output folder {output} holds input files. Choose another output.")
        names = outside
    if not names:
        raise InputError(f"There are no files in {input}.")
    return {target: join(root, name) for target, name in mirror(names, format).items()}


def claim(output: str, targets: dict[str, str], plan: JobPlan, files: Files) -> list[FileTask]:
    """Check that the job harms nothing there, and mark the folder as its own. Call it under the lock."""
    folder = OutputFolder(output)
    present, markers = folder.survey()
    files.total = len(targets)
    files.orphans = sorted(present & markers.keys() - targets.keys())

    same_job = markers[JOB] in [[key] for key in plan.output_keys]
    in_the_way = sorted(present & targets.keys()) + files.orphans
    if in_the_way and not same_job and not plan.job.overwrite:
        cause = (
            "was written with another model or other options" if markers[JOB] else f"holds {in_the_way[0]}"
        )
        raise OutputError(
            f"{output} {cause}. Pass --overwrite to replace its files, or choose another folder."
        )

    folder.remove(SUCCESS)
    folder.sweep(present)
    while plan.job.overwrite and files.orphans:
        name = files.orphans.pop()
        logger.info("Removing %s, whose input is gone.", join(output, name))
        folder.remove(name)
        folder.revoke(name, markers[name])
    if files.orphans:
        count, first = len(files.orphans), files.orphans[0]
        logger.warning(
            "Keeping %d outputs whose input is gone, such as %s. --overwrite removes them.", count, first
        )
    if not same_job:
        folder.revoke(JOB, markers[JOB])
        folder.mark(JOB, plan.output_keys[0])
    return [FileTask(input, output, name, markers[name]) for name, input in targets.items()]


def run_task(plan: JobPlan, labeller: Labeller, report: Report, task: FileTask) -> Statistics | None:
    """None if the file was already done. Safe to repeat, as Dask does after losing a worker."""
    folder, output = OutputFolder(task.folder), join(task.folder, task.name)
    labeller.pool.check()
    with locked(output, waiting=labeller.pool.check):
        stamp = fingerprint(task.input)
        if any(folder.has_marker(task.name, folder.key(task.name, job, stamp)) for job in plan.output_keys):
            return None
        statistics = classify_file(task.input, output, plan, labeller, True, report)
        key = folder.key(task.name, plan.output_keys[0], stamp)
        folder.mark(task.name, key)
        folder.revoke(task.name, [old for old in task.old_markers if old != key])
        return statistics


def run_tasks(
    pool: Pool, run: Callable[[FileTask], Statistics | None], tasks: Iterable[FileTask], files: Files
) -> Iterable[Statistics]:
    """Statistics as each file ends. A file's failure does not stop the others; that of the set-up does."""
    for task, future in pool.as_completed(run, tasks):
        statistics = None
        try:
            statistics = future.result()
        except (ModelError, DeviceError, CancelledError):
            raise
        except Exception as error:  # whatever a damaged file does to a reader, or to a whole worker
            expected = isinstance(error, CnewsclsError | OSError)
            files.failed[task.input] = str(error) if expected else f"{type(error).__name__}: {error}"
            logger.warning("%s failed: %s", task.input, files.failed[task.input])
        else:
            files.done += statistics is not None
            files.skipped += statistics is None
        yield statistics or Statistics()


def finish(output: str, files: Files) -> None:
    folder = OutputFolder(output)
    folder.sweep(folder.survey()[0])  # a worker may have been killed meanwhile
    if not files.failed:
        folder.touch(SUCCESS)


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
