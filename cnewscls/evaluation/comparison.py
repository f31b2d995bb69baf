"""Two models on the same rows."""

import numpy as np

from cnewscls.evaluation.answers import Answers
from cnewscls.evaluation.metrics import Metrics, headline

SIGNIFICANT_BELOW = 0.05


def compare(new: Answers, old: Answers) -> Metrics:
    """The old model's scores and the verdict. The two may have different labels, in any order."""
    fixed = int(np.count_nonzero(new.right & ~old.right))
    broken = int(np.count_nonzero(old.right & ~new.right))
    p_value = mcnemar(fixed, broken)
    verdict = "better" if fixed > broken else "worse"
    return headline(old) | {
        "fixed": fixed,
        "broken": broken,
        "p_value": p_value,
        "verdict": verdict if p_value < SIGNIFICANT_BELOW else "undecided",
    }


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided test: how often a fair coin splits the rows that differ this unevenly, or more."""
    from scipy.special import bdtr

    return min(1.0, 2 * float(bdtr(min(fixed, broken), fixed + broken, 0.5)))
