"""pkuseg's words, from a compiled decoder of its model.

pieces.py cuts at white space and the user's words, scores.py and tagging.py run the model on each piece, and
merging.py applies the dictionary. archive.py, source.py, building.py and cache.py make the tables, once.
"""

from collections.abc import Sequence
from pathlib import Path

from cnewscls.text.pkuseg import folder as files
from cnewscls.text.pkuseg.cutters import KernelSegmenter, LibrarySegmenter
from cnewscls.text.pkuseg.pieces import user_trie
from cnewscls.text.words import Segmenter


def create(model_dir: str | None, user_words: Sequence[str]) -> Segmenter:
    """A segmenter for the pkuseg model in `model_dir`, or for the default one, which is fetched once."""
    from cnewscls.text.pkuseg.cache import prepared

    folder = prepared(Path(model_dir) if model_dir else None)
    contents = files.read(folder, "Delete that folder and run again.")
    user = files.table_arrays(files.USER_WORDS, user_trie(user_words)) if user_words else {}
    return _segmenter(contents._replace(arrays={**contents.arrays, **user}), folder)


def load(folder: Path) -> Segmenter:
    """The segmenter that `save` wrote into `folder`."""
    return _segmenter(files.read(folder, "Copy the whole model folder again."), folder)


def _segmenter(contents: files.Contents, folder: Path) -> Segmenter:
    return LibrarySegmenter(contents, folder) if contents.unsupported else KernelSegmenter(contents)
