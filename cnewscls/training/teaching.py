"""Labelling a crawl from a few labelled rows, old rows or the classes' names, for a fast model to learn from.

`teachers.py` reads the crawl, and `self_training.py` joins that with the labelled rows. This module chooses
the teachers, and measures how far their labels can be believed.
"""

import logging
from typing import Any, NamedTuple

from cnewscls.training.corpus import Corpus
from cnewscls.training.splits import Splits

logger = logging.getLogger(__name__)


class Taught(NamedTuple):
    splits: Splits  # with the crawl in them
    unseen: Corpus  # a part of the crawl that the student is validated on
    metrics: dict[str, Any]
    settings: dict[str, Any]  # the encoder that was used
