"""Whether a new model is worse than an old one, on the whole or in one class."""

from cnewscls.evaluation.metrics import Answers, Metrics, class_scores, effective_rows, headline, mcnemar

SIGNIFICANT_BELOW = 0.05
COLLAPSED = 0.5  # of its old recall
FEWEST_LOST = 3  # rows that show a class to be lost, if the new model gives it to no row at all


def compare(new: Answers, old: Answers) -> Metrics:
    """The old model's scores and the verdict. The two may have different labels, in any order."""
    fixed, broken = new.right & ~old.right, old.right & ~new.right
    # Weighted rows are counted as so many rows of equal weight.
    differing = new.weights[fixed | broken]
    scale = effective_rows(differing) / differing.sum() if len(differing) else 0
    gain, loss = (float(scale * new.weights[rows].sum()) for rows in (fixed, broken))
    p_value, lost = mcnemar(gain, loss), _lost_classes(new, old)
    verdict = "undecided" if p_value >= SIGNIFICANT_BELOW else "better" if gain > loss else "worse"
    return headline(old) | {
        "fixed": int(fixed.sum()),
        "broken": int(broken.sum()),
        "p_value": p_value,
        "lost_classes": lost,
        "verdict": "worse" if lost else verdict,
    }


def _lost_classes(new: Answers, old: Answers) -> dict[str, Metrics]:
    """The classes whose recall has at least halved, where that cannot be chance."""
    before, now, lost = class_scores(old), class_scores(new), {}
    for label, scores in before.items():
        if not scores["recall"] or now[label]["recall"] > COLLAPSED * scores["recall"]:
            continue
        had, has = (one.found[:, [one.classes.index(label)]].toarray() for one in (old, new))
        fixed, broken = int((has & ~had).sum()), int((had & ~has).sum())
        significant = broken > fixed and mcnemar(fixed, broken) / 2 < SIGNIFICANT_BELOW  # one-sided
        never_given = not now[label]["predicted"] and broken >= FEWEST_LOST
        if significant or never_given or label not in new.task.labels:
            lost[label] = {"old_recall": scores["recall"], "recall": now[label]["recall"]}
    return lost
