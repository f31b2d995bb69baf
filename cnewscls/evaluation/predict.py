"""A few texts' best labels, for people and for JSON."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from cnewscls.evaluation.explain import explain, text_array
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.scores import OK, STATUSES


def predict(scorer: Scorer, texts: Sequence[str], top_k: int, with_words: bool) -> list[dict[str, Any]]:
    """Every entry has the same keys, whether or not its text could be scored."""
    scores = scorer.score(text_array(texts))
    entries = []
    for text, probabilities, status in zip(texts, scores.probabilities, scores.status, strict=True):
        ranked = np.argsort(-probabilities, kind="stable")[: top_k if status == OK else 0]
        top = [
            {"label": scorer.labels[column], "confidence": float(probabilities[column])} for column in ranked
        ]
        best = top[0] if top else {"label": None, "confidence": None}
        entry: dict[str, Any] = {"text": text, **best, "status": STATUSES[status], "top": top}
        if with_words:
            reasons = explain(scorer, text, entry["label"]).reasons if top else []
            entry["words"] = [{"word": reason.word, "weight": reason.weight} for reason in reasons]
        entries.append(entry)
    return entries
