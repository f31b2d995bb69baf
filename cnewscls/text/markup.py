"""HTML to the text that a reader would see."""

import html
import re

_TAG = re.compile(r"<(?:/?[a-zA-Z][^<>]*>|!--|!\[CDATA\[|!doctype)", re.IGNORECASE)
_BREAK = re.compile(
    r"<(?=/?(?:p|br|div|li|t[dhr]|h[1-6r]|title|section|article|blockquote)\b)", re.IGNORECASE
)
_CDATA = re.compile(r"<!\[CDATA\[|\]\]>")
# Longer numbers name no character, and Python refuses to convert those of thousands of digits.
_HUGE_NUMBER = re.compile(r"&#\d{10,};?")
_UNSEEN = ["script", "style", "noscript", "template", "iframe"]


def strip_markup(text: str) -> str:
    """Twice over, because crawlers often store pages with their tags escaped."""
    for _ in range(2):
        text = _visible_text(text) if _TAG.search(text) else html.unescape(_HUGE_NUMBER.sub(" ", text))
    return text


def _visible_text(page: str) -> str:
    from selectolax.lexbor import LexborHTMLParser

    tree = LexborHTMLParser(_BREAK.sub(" <", _CDATA.sub("", page)))
    tree.strip_tags(_UNSEEN)
    return tree.root.text() if tree.root else ""
