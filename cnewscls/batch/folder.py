"""The third unit of work: many files to a mirrored folder, doing only those that have no valid receipt."""

import logging
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field

from cnewscls.batch.file import Report, classify_file
from cnewscls.batch.guards import fingerprint, locked
from cnewscls.batch.labelling import Labeller
from cnewscls.batch.mirror import mirror, position
from cnewscls.batch.plan import Plan
from cnewscls.batch.pool import Pool
from cnewscls.batch.receipts import JOB, SUCCESS, OutputFolder
from cnewscls.batch.tally import Tally
from cnewscls.errors import CnewsclsError, DeviceError, InputError, ModelError, OutputError, UsageError
from cnewscls.formats.location import join, list_files

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class FileTask:
    input: str
    folder: str
    name: str  # the output's, within the folder
    old_receipts: list[str]


@dataclass
class Files:
    total: int = 1
    done: int = 0
    skipped: int = 0
    failed: dict[str, str] = field(default_factory=dict)  # the error, by input
    orphans: list[str] = field(default_factory=list)  # outputs whose input is gone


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


def claim(output: str, targets: dict[str, str], plan: Plan, files: Files) -> list[FileTask]:
    """Check that the job harms nothing there, and mark the folder as its own. Call it under the lock."""
    folder = OutputFolder(output)
    present, receipts = folder.survey()
    files.total = len(targets)
    files.orphans = sorted(present & receipts.keys() - targets.keys())

    same_job = receipts[JOB] in [[key] for key in plan.output_keys]
    in_the_way = sorted(present & targets.keys()) + files.orphans
    if in_the_way and not same_job and not plan.job.overwrite:
        cause = (
            "was written with another model or other options" if receipts[JOB] else f"holds {in_the_way[0]}"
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
        folder.revoke(name, receipts[name])
    if files.orphans:
        count, first = len(files.orphans), files.orphans[0]
        logger.warning(
            "Keeping %d outputs whose input is gone, such as %s. --overwrite removes them.", count, first
        )
    if not same_job:
        folder.revoke(JOB, receipts[JOB])
        folder.give_receipt(JOB, plan.output_keys[0])
    return [FileTask(input, output, name, receipts[name]) for name, input in targets.items()]


def run_task(plan: Plan, labeller: Labeller, report: Report, task: FileTask) -> Tally | None:
    """None if the file was already done. Safe to repeat, as Dask does after losing a worker."""
    folder, output = OutputFolder(task.folder), join(task.folder, task.name)
    labeller.pool.check()
    with locked(output, waiting=labeller.pool.check):
        stamp = fingerprint(task.input)
        if any(folder.has_receipt(task.name, folder.key(task.name, job, stamp)) for job in plan.output_keys):
            return None
        tally = classify_file(task.input, output, plan, labeller, True, report)
        key = folder.key(task.name, plan.output_keys[0], stamp)
        folder.give_receipt(task.name, key)
        folder.revoke(task.name, [old for old in task.old_receipts if old != key])
        return tally


def run_tasks(
    pool: Pool, run: Callable[[FileTask], Tally | None], tasks: Iterable[FileTask], files: Files
) -> Iterable[Tally]:
    """A tally as each file ends. A file's failure does not stop the others; a failure of the set-up does."""
    for task, future in pool.as_completed(run, tasks):
        tally = None
        try:
            tally = future.result()
        except (ModelError, DeviceError, CancelledError):
            raise
        except Exception as error:  # whatever a damaged file does to a reader, or to a whole worker
            expected = isinstance(error, CnewsclsError | OSError)
            files.failed[task.input] = str(error) if expected else f"{type(error).__name__}: {error}"
            logger.warning("%s failed: %s", task.input, files.failed[task.input])
        else:
            files.done += tally is not None
            files.skipped += tally is None
        yield tally or Tally()


def finish(output: str, files: Files) -> None:
    folder = OutputFolder(output)
    folder.sweep(folder.survey()[0])  # a worker may have been killed meanwhile
    if not files.failed:
        folder.touch(SUCCESS)
