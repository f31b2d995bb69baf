"""The first unit of work: one batch of texts to its prediction columns."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from cnewscls.batch.plan import Plan
from cnewscls.batch.pool import Pool
from cnewscls.batch.tally import Tally
from cnewscls.errors import ModelError
from cnewscls.inference.columns import prediction_columns
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import OK, STATUSES
from cnewscls.settings.scoring import ColumnOptions, RuntimeOptions

Labelled = tuple[pa.RecordBatch, Tally]


@dataclass(frozen=True)
class Labeller:
    """Where batches go to be labelled: this process's threads, or a cluster's workers."""

    pool: Pool
    label: Callable[[pa.LargeStringArray], Labelled]
    batch_bytes: int

    @classmethod
    def load(cls, model: str, runtime: RuntimeOptions, plan: Plan, threads: int) -> Self:
        scorer = Scorer.load(model, runtime)
        if scorer.model_hash != plan.model_hash:
            raise ModelError(f"{model} changed while the job was starting. Run again.")
        return cls(Pool.of_threads(threads), partial(_label, scorer, plan.columns), scorer.batch_bytes)


def _label(scorer: Scorer, options: ColumnOptions, texts: pa.LargeStringArray) -> Labelled:
    scores = scorer.score(texts)
    predicted = prediction_columns(scores, scorer.labels, options)
    return predicted, Tally(
        rows=len(texts),
        labels=_counted(scorer.labels, scores.best[scores.status == OK]),
        statuses=_counted(STATUSES, scores.status_at(options.min_confidence)),
        counts=Counter({name: int(count) for name, count in scores.counts.items()}),
        seconds=scores.seconds,
        devices=Counter({scorer.device: len(texts)}),
    )


def _counted(names: Sequence[str], picks: np.ndarray) -> Counter[str]:
    return +Counter(dict(zip(names, np.bincount(picks, minlength=len(names)).tolist(), strict=True)))
