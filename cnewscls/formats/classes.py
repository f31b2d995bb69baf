"""Labels as people write them: padded, numbered, or as places in a class list."""

import re
from contextlib import ExitStack

from cnewscls.formats.decoding import Text
from cnewscls.formats.location import beside, exists
from cnewscls.formats.streams import Stream
from cnewscls.settings.reading import ReadOptions

CLASS_FILE = "class.txt"
FASTTEXT_PREFIX = "__label__"


def tidy_label(label: str) -> str:
    """A spreadsheet's 3.0 is the label 3. A BOM lies inside files that were joined end to end."""
    label = label.replace("\ufeff", "").strip().strip('"').removeprefix(FASTTEXT_PREFIX)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)


def find_class_list(path: str, options: ReadOptions) -> str | None:
    if options.class_list:
        return options.class_list
    return found if path != "stdin" and exists(found := beside(path, CLASS_FILE)) else None


def read_class_list(path: str | None) -> dict[str, str]:
    """Each class's name by its number, from 0."""
    if path is None:
        return {}
    with ExitStack() as stack:
        names = [line.strip() for _, line in Text(Stream(path, stack), ReadOptions()).lines()]
    return {str(number): name for number, name in enumerate(filter(None, names))}
