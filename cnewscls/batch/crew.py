"""Who does a job's work, and the crew that is this machine's threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from cnewscls.batch.file import Report
from cnewscls.batch.folder import FileTask, run_task
from cnewscls.batch.labelling import Labeller
from cnewscls.batch.plan import Plan
from cnewscls.batch.pool import Pool
from cnewscls.batch.tally import Tally
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.scoring import RuntimeOptions

# Open files share the labelling threads, which so stay busy while one file ends and the next is opened.
# Each holds batches, so there are few.
OPEN_FILES = 4


@dataclass(frozen=True)
class Crew:
    labeller: Labeller  # takes one file's batches
    file_pool: Pool  # takes whole files,
    run_task: Callable[[FileTask], Tally | None]  # with this function


@contextmanager
def on_threads(model: str, runtime: RuntimeOptions, plan: Plan, report: Report) -> Iterator[Crew]:
    workers = plan.job.workers or usable_cores()
    labeller = Labeller.load(model, runtime, plan, workers)
    files = min(max(workers, 2), OPEN_FILES)
    # The labelling pool stops first; the files' threads then give up, and tidy up before they are joined.
    with ThreadPoolExecutor(files, thread_name_prefix="cnewscls-file") as threads, labeller.pool:
        yield Crew(labeller, Pool(threads, files), partial(run_task, plan, labeller, report))
