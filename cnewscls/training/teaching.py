"""Labelling a crawl from a few labelled rows, old rows or the classes' names, for a fast model to learn from.

`teachers.py` reads the crawl, and `self_training.py` joins that with the labelled rows. This module chooses
the teachers, and measures how far their labels can be believed.
"""

import dataclasses
import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from cnewscls.errors import InputError
from cnewscls.evaluation.metrics import measure, named
from cnewscls.settings.machine import usable_cores
from cnewscls.settings.progress import Progress
from cnewscls.settings.training import TrainSettings
from cnewscls.training.calibration import fit_mix
from cnewscls.training.corpus import Corpus, Origin
from cnewscls.training.self_training import Knowledge, Labelling
from cnewscls.training.splits import FEW_LABELS, Probe, Splits, fair_sample, folds, score_name
from cnewscls.training.svm import Problem
from cnewscls.training.teachers import RANDOM_TOKENS, Encoder, OldRows, Teacher, Topics, without_banners

logger = logging.getLogger(__name__)


class Taught(NamedTuple):
    splits: Splits  # with the crawl in them
    unseen: Corpus  # a part of the crawl that the student is validated on
    metrics: dict[str, Any]
    settings: dict[str, Any]  # the encoder that was used
