"""A text in the report, with the words that drove its label shaded."""

from cnewscls.evaluation.elements import Markup, element
from cnewscls.evaluation.explain import Explanation, Reason

OPENING = 80  # characters that are always shown
CONTEXT = 16  # and on each side of a word's first use


def shaded_text(explanation: Explanation) -> Markup:
    """A long text is cut down to its opening and the places where each word first stands."""
    text, reasons = explanation.text, explanation.reasons
    marks = sorted((span, reason) for reason in reasons for span in reason.spans)
    parts: list[str] = []
    shown = 0
    for start, end in _passages(explanation):
        parts.append(" … " * (start > shown))
        shown = start
        for (left, right), reason in marks:
            if start <= left and right <= end:
                parts += [text[shown:left], _mark(reason, reasons[0])]
                shown = right
        parts.append(text[shown:end])
        shown = end
    return element("p", *parts, " …" * (shown < len(text)), lang="zh")


def _passages(explanation: Explanation) -> list[tuple[int, int]]:
    passages = [(0, OPENING)]
    for left, right in sorted(reason.spans[0] for reason in explanation.reasons):
        start, end = passages[-1]
        if left - CONTEXT <= end + CONTEXT:
            passages[-1] = (start, max(end, right + CONTEXT))
        else:
            passages.append((left - CONTEXT, right + CONTEXT))
    return passages


def _mark(reason: Reason, heaviest: Reason) -> Markup:
    shade = f"--shade:{reason.weight / heaviest.weight:.2f}"
    return element("mark", reason.word, style=shade, title=f"Adds {reason.weight:.2f} to the log-odds")
