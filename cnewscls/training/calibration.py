"""Turning scores into probabilities, and fitting a cascade's gate and mix."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax

from cnewscls.inference.scores import softmax

WEIGHT_RANGE = (1e-3, 50.0)


@dataclass(frozen=True)
class Cascade:
    pass_below: float
    ngram_weight: float
    network_weight: float
    report: dict[str, float]


def fit_weights(stages: list[np.ndarray], targets: np.ndarray) -> list[float]:
    """The weights whose sum of the stages' scores has the least log loss. Targets below 0 are left out.

    As in Platt scaling the targets are softened by one row's worth, or a set with no errors would make
    every answer certain.
    """
    scores = np.stack(stages)[:, targets >= 0].astype(np.float64)
    _, rows, labels = scores.shape
    doubt = 1 / (rows + 2)
    wanted = np.eye(labels)[targets[targets >= 0]] * (1 - doubt) + doubt / labels

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(np.tensordot(weights, scores, 1), axis=1)
        return -(wanted * logs).sum() / rows, np.tensordot(scores, np.exp(logs) - wanted, 2) / rows

    return minimize(loss, np.ones(len(stages)), jac=True, bounds=[WEIGHT_RANGE] * len(stages)).x.tolist()


def fit_temperature(scores: np.ndarray, targets: np.ndarray) -> float:
    return 1 / fit_weights([scores], targets)[0]


def fit_cascade(
    ngram: np.ndarray,
    network: np.ndarray,
    targets: np.ndarray,
    temperature: float,
    spare: np.ndarray,
    budget: float,
) -> Cascade:
    """Both stages' scores are for the same held-out rows; `spare` are out-of-fold n-gram scores for others.

    The gate passes on as many rows as the budget allows in both sets, or none if the network then mends no
    more rows than it spoils. The mix is fitted on a wider band than the gate's, which may hold few rows.
    """
    confidence, spare_confidence = (softmax(scores / temperature).max(axis=1) for scores in (ngram, spare))
    pass_below = min(_threshold(confidence, budget), _threshold(spare_confidence, budget))
    band = confidence <= np.quantile(confidence, min(1, max(2 * budget, 300 / len(targets))))
    weights = fit_weights([ngram[band], network[band]], targets[band])
    passed = confidence < pass_below
    before = ngram.argmax(axis=1) == targets
    after = np.where(passed, (weights[0] * ngram + weights[1] * network).argmax(axis=1) == targets, before)
    helps = after.sum() > before.sum()
    report = {
        "rows": len(targets),
        "ngram_accuracy": before.mean(),
        "network_accuracy": (network.argmax(axis=1) == targets).mean(),
        "cascade_accuracy": (after if helps else before).mean(),
        "network_share": passed.mean() * helps,
        "mended": (after & ~before).sum(),
        "spoiled": (before & ~after).sum(),
    }
    return Cascade(
        pass_below if helps else 0.0, weights[0], weights[1], {k: float(v) for k, v in report.items()}
    )


def _threshold(confidence: np.ndarray, budget: float) -> float:
    """The highest confidence that no more than `budget` of the rows are below."""
    return float(np.append(np.sort(confidence), 2.0)[int(budget * len(confidence))])
