"""`classify`: chooses between one file and many, and between this machine and a cluster."""

import dataclasses
import logging
import os
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from cnewscls.batch.crew import Crew, on_threads
from cnewscls.batch.file import classify_file
from cnewscls.batch.folder import Files, claim, find_inputs, finish, run_tasks
from cnewscls.batch.guards import locked, refuse_same, remove_leftovers
from cnewscls.batch.meter import Meter
from cnewscls.batch.mirror import written_format
from cnewscls.batch.plan import Plan
from cnewscls.batch.receipts import SUCCESS
from cnewscls.batch.summary import summarise, write_summary
from cnewscls.batch.tally import Tally
from cnewscls.bundle import pinned, read_manifest, serving_hashes
from cnewscls.errors import InputError, UsageError
from cnewscls.formats.location import exists, is_many, is_remote, join
from cnewscls.formats.writer import output_format
from cnewscls.settings.fields import default_model, reject_unknown
from cnewscls.settings.job import JobOptions
from cnewscls.settings.progress import Progress, silent
from cnewscls.settings.reading import ReadOptions
from cnewscls.settings.scoring import ColumnOptions, RuntimeOptions

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
Hire = Callable[[], AbstractContextManager[Crew]]


def classify(
    input: Location,
    output: Location,
    *,
    model: Location | None = None,
    progress: Progress = silent,
    **options: Any,
) -> dict[str, Any]:
    """Label a file, folder or glob, as `cnewscls classify` does, and return the summary.

    `options` are the command's flags, such as `text_columns=["title", "body"]` or `top_k=3`.
    """
    started = time.perf_counter()
    reject_unknown(options, ReadOptions, RuntimeOptions, ColumnOptions, JobOptions)
    input, output = os.fspath(input), os.fspath(output)
    runtime, many = RuntimeOptions.pick(options), is_many(input)
    job = _checked(input, output, many, JobOptions.pick(options))

    folder = pinned(model or default_model())
    manifest = read_manifest(folder)
    serving_hashes(folder, manifest, runtime.precision)  # refuses a model that is not exported
    hashes = manifest.model_hashes(runtime.precision)
    reading, columns = ReadOptions.pick(options), ColumnOptions.pick(options)
    plan = Plan(manifest.labels, manifest.text_columns, hashes, reading, columns, job)

    files, meter = Files(), Meter(progress)
    if job.scheduler:
        hire: Hire = partial(_on_cluster, folder, runtime, plan)
    else:
        hire = partial(on_threads, folder, runtime, plan, meter.count)
    tally = (_many_files if many else _one_file)(input, output, plan, hire, files, meter)

    summary = {"input": input, "output": output, "model": folder}
    summary |= summarise(tally, files, manifest, runtime.precision, time.perf_counter() - started)
    for warning in summary["warnings"]:
        logger.warning("%s", warning)
    if job.summary:
        write_summary(job.summary, summary)
    if files.failed:
        names = ", ".join(sorted(files.failed)[:5]) + ", ..." * (len(files.failed) > 5)
        raise InputError(
            f"{len(files.failed):,} of {files.total:,} files failed: {names}. "
            "The others are done, and the same command will do only these."
        )
    return summary


def _one_file(input: str, output: str, plan: Plan, hire: Hire, files: Files, meter: Meter) -> Tally:
    with locked(output), hire() as crew:
        remove_leftovers(output)
        tally = classify_file(input, output, plan, crew.labeller, plan.job.overwrite, meter.advance)
    files.done = 1
    return tally


def _many_files(input: str, output: str, plan: Plan, hire: Hire, files: Files, meter: Meter) -> Tally:
    if plan.job.scheduler:  # its workers have other working folders
        input, output = (path if is_remote(path) else os.path.abspath(path) for path in (input, output))
    tally, sources = Tally(), find_inputs(input, output, plan.job.output_format)
    with locked(join(output, SUCCESS)), hire() as crew:
        tasks = claim(output, sources, plan, files)
        for ended, counted in enumerate(run_tasks(crew.file_pool, crew.run_task, tasks, files), 1):
            tally.add(counted)
            meter.end_file(ended, files.total, tally.rows)
        finish(output, files)
    return tally


def _checked(input: str, output: str, many: bool, job: JobOptions) -> JobOptions:
    """The options with the output's format settled."""
    refuse_same(input, output, "the input and the output")
    if job.summary:
        refuse_same(input, job.summary, "the input and the summary")
        refuse_same(output, job.summary, "the output and the summary")
    if output == "-" and (many or job.summary == "-"):
        raise UsageError("stdout can hold only one file. Give the output a name.")
    if many and exists(output) and not is_many(output):
        raise UsageError(f"{output} is a file, and a folder or glob needs a folder to write to.")
    if many:
        return dataclasses.replace(job, output_format=job.output_format or written_format(output.rstrip("/")))
    if output.endswith(("/", os.sep)) or (exists(output) and is_many(output)):
        raise UsageError(f"{output} is a folder, and one file needs a file to write to, such as out.parquet.")
    return dataclasses.replace(job, output_format=output_format(output, job.output_format))


def _on_cluster(folder: str, runtime: RuntimeOptions, plan: Plan) -> AbstractContextManager[Crew]:
    try:
        from cnewscls.batch.cluster import on_cluster
    except ModuleNotFoundError as error:
        raise UsageError(f"--scheduler needs Dask ({error}). Run: pip install 'dask[distributed]'") from error
    return on_cluster(folder, runtime, plan)
