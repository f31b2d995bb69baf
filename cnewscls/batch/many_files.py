"""The third unit of work: many files to a mirrored folder, doing only those that are not finished.

    _receipts/_job.<key>-<model>        a model, with its options, that the folder was written with
    _receipts/<output>.<key>-<model>    that output is finished; the key covers job, input and output
    _SUCCESS                            the last run finished every file

These completion markers are empty, and their names hold all the information: one listing reads them all,
and Polars skips only empty files. `<model>` is the model's hash, which the first release's markers lack.
"""

import contextlib
import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import PurePosixPath

import pyarrow.fs

from cnewscls.batch.file import Report, classify_file
from cnewscls.batch.labelling import JobPlan, Labeller, digest
from cnewscls.batch.summary import Files, Statistics
from cnewscls.errors import (
    CnewsclsError,
    DeviceError,
    InputError,
    ModelError,
    OutputError,
    UsageError,
    without_secrets,
)
from cnewscls.formats.atomic import NAME_BYTES, STEM_BYTES, TEMPORARY, Busy, Use, fingerprint, fitting, locked
from cnewscls.formats.location import (
    join,
    named_compression,
    named_format,
    real_path,
    resolve,
)
from cnewscls.formats.reader import data_files
from cnewscls.formats.writer import output_format
from cnewscls.parallel import Pool

MARKERS, JOB, SUCCESS = "_receipts", "_job", "_SUCCESS"
MARKER_BYTES = 50  # a dot, the key, a dash and the model's hash


logger = logging.getLogger(__name__)


class OutputFolder:
    def __init__(self, location: str) -> None:
        self.filesystem, root = resolve(location)
        self.root = root.rstrip("/")

    def survey(self) -> tuple[set[str], dict[str, list[str]]]:
        """The names of the files in the folder, and the markers of each output and of `JOB`."""
        names, markers = set(), defaultdict(list)
        everything = pyarrow.fs.FileSelector(self.root, allow_not_found=True, recursive=True)
        for info in self.filesystem.get_file_info(everything):
            name = info.path[len(self.root) + 1 :]
            if info.is_file and name.startswith(f"{MARKERS}/"):
                markers[name.rpartition(".")[0]].append(name)
            elif info.is_file:
                names.add(name)
        known = {*names, *(stem.removeprefix(f"{MARKERS}/") for stem in markers)}
        found = {name: markers[f"{MARKERS}/{name}"] + markers[_marker_stem(name)] for name in known}
        return names, {name: sorted(set(own)) for name, own in found.items() if own}

    def markers(self, output: str, jobs: Iterable[str], input_fingerprint: str) -> Iterator[str]:
        """The marker that each job would have left, if the output as it is now came from that input."""
        info = self.filesystem.get_file_info(f"{self.root}/{output}")
        for job in jobs:
            key, dash, model = job.partition("-")
            stem = _marker_stem(output) if model else f"{MARKERS}/{output}"
            yield f"{stem}.{digest(key, input_fingerprint, info.size, info.mtime_ns)}{dash}{model}"

    def has(self, name: str) -> bool:
        return self.filesystem.get_file_info(f"{self.root}/{name}").is_file

    def sweep(self, names: set[str], outputs: Iterable[str]) -> None:
        """Remove the temporary files that have no living writer.

        An object store has no locks to tell that by, so there only those of this job's `outputs` go.
        """
        ours = {(folder, fitting(name, STEM_BYTES)) for folder, name in map(posixpath.split, outputs)}
        for name in names:
            folder, last = posixpath.split(name)
            if not (found := TEMPORARY.fullmatch(last)):
                continue
            if self.filesystem.type_name == "local":
                with contextlib.suppress(Busy), locked(posixpath.join(self.root, folder, found[1])):
                    self.remove(name)
            elif (folder, found[1]) in ours:
                self.remove(name)

    def touch(self, name: str) -> None:
        path = f"{self.root}/{name}"
        if self.filesystem.type_name == "local":  # object stores need no folders
            self.filesystem.create_dir(path.rpartition("/")[0])
        self.filesystem.open_output_stream(path, compression=None).close()

    def remove(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                self.filesystem.delete_file(f"{self.root}/{name}")


@dataclass(frozen=True)
class FileTask:
    input: str
    folder: str
    name: str  # the output's, within the folder
    old_markers: list[str]
    jobs: list[str]  # the running job, then the others whose finished output stays


def find_inputs(input: str, output: str, plan: JobPlan) -> dict[str, str]:
    """For each output's name, its input's location. An output folder within the input is not input."""
    root, names = data_files(input, plan.reading)
    if position(root, output):
        raise UsageError(f"The input {input} lies in the output folder {output}. Choose another output.")
    if inside := position(output, root):
        outside = [name for name in names if not name.startswith(f"{inside}/")]
        if len(outside) < len(names) and JOB not in OutputFolder(output).survey()[1]:
            raise UsageError(f"The output folder {output} holds input files. Choose another output.")
        names = outside
    if not names:
        raise InputError(f"There are no files in {input}. Check the path.")
    return {target: join(root, name) for target, name in mirror(names, plan.job.output_format).items()}


def written_files(output: str, targets: Iterable[str]) -> list[Use]:
    """The outputs that the folder has or will have, and its records."""
    markers = OutputFolder(output).survey()[1]
    names = {*targets, *markers, SUCCESS, *(name for own in markers.values() for name in own)}
    return [("an output", join(output, name)) for name in names]


def claim(output: str, targets: dict[str, str], plan: JobPlan, files: Files) -> list[FileTask]:
    """Check that the job harms nothing there, and mark the folder as its own. Call it under the lock."""
    folder = OutputFolder(output)
    present, markers = folder.survey()
    files.total = len(targets)
    files.orphans = sorted(present & markers.keys() - targets.keys())

    jobs = [f"{plan.output_keys[0]}-{plan.model_hash}", *plan.output_keys]
    earlier = {marker.rpartition(".")[2]: marker for marker in markers.get(JOB, [])}
    if plan.job.keep_finished:
        jobs += earlier
    others = [marker for job, marker in earlier.items() if job not in jobs]
    in_the_way = sorted(present & targets.keys()) + files.orphans
    if in_the_way and others and not plan.job.overwrite:
        raise OutputError(
            f"{output} was written with another model or other options. Pass --keep-finished to label only "
            "the new files, or --overwrite to label them all again."
        )
    if in_the_way and not earlier and not plan.job.overwrite:
        raise OutputError(
            f"{output} already holds {in_the_way[0]}, which cnewscls did not write. "
            "Pass --overwrite to replace it, or choose another folder."
        )

    folder.remove(SUCCESS)
    folder.sweep(present, targets)
    while plan.job.overwrite and files.orphans:
        name = files.orphans.pop()
        logger.info("Removing %s, whose input is gone.", without_secrets(join(output, name)))
        folder.remove(name, *markers[name])
    if files.orphans:
        count, first = len(files.orphans), files.orphans[0]
        logger.warning(
            "Keeping the outputs whose input is gone (%d, such as %s). Pass --overwrite to remove them.",
            count,
            first,
        )
    folder.remove(*others)
    folder.touch(f"{MARKERS}/{JOB}.{jobs[0]}")
    return [FileTask(input, output, name, markers.get(name, []), jobs) for name, input in targets.items()]


def run_task(plan: JobPlan, labeller: Labeller, report: Report, task: FileTask) -> Statistics | None:
    """None if the file was already done. Safe to repeat, as Dask does after losing a worker."""
    folder, output = OutputFolder(task.folder), join(task.folder, task.name)
    labeller.pool.check()
    with locked(output, waiting=labeller.pool.check):
        stamp = fingerprint(task.input)
        own, *others = folder.markers(task.name, task.jobs, stamp)
        if folder.has(own) or not set(others).isdisjoint(task.old_markers):
            return None
        statistics = classify_file(task.input, output, plan, labeller, True, report)
        own = next(folder.markers(task.name, task.jobs, stamp))
        folder.touch(own)
        folder.remove(*set(task.old_markers) - {own})
        return statistics


def run_tasks(
    pool: Pool, run: Callable[[FileTask], Statistics | None], tasks: Iterable[FileTask], files: Files
) -> Iterable[tuple[FileTask, Statistics]]:
    """Each file as it ends. A bad file does not stop the others, but a bad model or device does."""
    for task, future in pool.as_completed(run, tasks):
        statistics = None
        try:
            statistics = future.result()
        except (ModelError, DeviceError, CancelledError):
            raise
        except Exception as error:  # whatever a damaged file does to a reader, or to a whole worker
            expected = isinstance(error, CnewsclsError | OSError)
            name, cause = task.input, str(error) if expected else f"{type(error).__name__}: {error}"
            files.failed[without_secrets(name)] = without_secrets(cause)
            logger.warning("%s", without_secrets(f"{name} failed: {cause}"))
        else:
            files.done += statistics is not None
            files.skipped += statistics is None
        yield task, statistics or Statistics()


def finish(output: str, targets: Iterable[str], files: Files) -> None:
    folder = OutputFolder(output)
    folder.sweep(folder.survey()[0], targets)  # a worker may have been killed meanwhile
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
    stem = name
    for has_suffix in (named_compression, named_format):
        if has_suffix(stem):
            stem = posixpath.splitext(stem)[0]
    suffix = name.removeprefix(stem) if own and format in (None, own) else f".{format or 'parquet'}"
    *folders, last = stem.split("/")
    return "/".join(
        [*(fitting(part, NAME_BYTES) for part in folders), fitting(last, NAME_BYTES - len(suffix)) + suffix]
    )


def _marker_stem(output: str) -> str:
    folder, name = posixpath.split(output)
    return posixpath.join(MARKERS, folder, fitting(name, NAME_BYTES - MARKER_BYTES))
