"""HTML and SVG elements. Whatever is not already an element is escaped, so users' text stays text."""

import html


class Markup(str):
    """Text that is written into the page as it is."""


def element(name: str, *children: str, **attributes: object) -> Markup:
    """`class_` gives `class`, and `text_anchor` gives `text-anchor`."""
    keys = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
    )
    content = "".join(child if isinstance(child, Markup) else html.escape(child) for child in children)
    return Markup(f"<{name}{keys}>{content}</{name}>")
