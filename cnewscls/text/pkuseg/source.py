"""pkuseg's own files: a model's features and weights, and the library's dictionary."""

import importlib.util
import pickle
import tarfile
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cnewscls.errors import ModelError

FEATURES = "features.msgpack"
PICKLED_FEATURES = "features.pkl"
WEIGHTS = "weights.npz"
_IN_ARCHIVE = "/pkuseg/models/default/"
_UNREADABLE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    pickle.PickleError,
    zipfile.BadZipFile,
)


@dataclass(frozen=True)
class Model:
    """Feature `names[i]` has the row `ids[i]` of `weights`. The last rows are [next tag, tag]."""

    names: pa.Array
    ids: np.ndarray
    known_words: pa.Array
    tags: dict[str, int]
    weights: np.ndarray

    def write(self, folder: Path) -> None:
        """As the library reads it, without a pickle. It uses `bigram` only to train."""
        import srsly

        features = dict(zip(self.names.to_pylist(), self.ids.tolist(), strict=True))
        words = {"unigram": self.known_words.to_pylist(), "bigram": []}
        srsly.write_msgpack(folder / FEATURES, {**words, "feature_to_idx": features, "tag_to_idx": self.tags})
        sizes = [len(self.tags), len(self.weights) - len(self.tags)]
        np.savez(folder / WEIGHTS, sizes=sizes, w=self.weights.ravel())


class _DataUnpickler(pickle.Unpickler):
    """pkuseg pickles only strings, numbers, lists and dicts, so nothing needs to be imported or called."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def model_files(folder: Path) -> tuple[Path, Path]:
    features = folder / FEATURES if (folder / FEATURES).is_file() else folder / PICKLED_FEATURES
    if not (features.is_file() and (folder / WEIGHTS).is_file()):
        raise ModelError(
            f"{folder}: there is no pkuseg model in it. Give --pkuseg-model the unpacked folder that holds "
            f"{WEIGHTS} and {FEATURES} or {PICKLED_FEATURES}."
        )
    return features, folder / WEIGHTS


def read_folder(folder: Path) -> Model:
    features, weights = model_files(folder)
    try:
        return _model(_read_features(features), weights)
    except _UNREADABLE as error:
        raise ModelError(
            f"{folder} is not a usable pkuseg model ({error}). Unpack or train it again."
        ) from error


def unpack_default(archive: Path, folder: Path) -> None:
    with tarfile.open(archive, "r|gz") as members:
        for member in members:
            name = member.name.partition(_IN_ARCHIVE)[2]
            if name in (PICKLED_FEATURES, WEIGHTS):
                (folder / name).write_bytes(members.extractfile(member).read())  # type: ignore[union-attr]


def dictionary_file() -> Path:
    """Found without importing the library."""
    library = importlib.util.find_spec("spacy_pkuseg")
    if library is None or library.origin is None:
        raise ModelError("spacy-pkuseg is not installed. Install it, or pass --segmenter char.")
    return Path(library.origin).parent / "dicts" / "default.pkl"


def read_dictionary() -> list[str]:
    return sorted(set(_unpickled(dictionary_file()).strip().split("\n")) - {""})


def _unpickled(path: Path) -> Any:
    with path.open("rb") as file:
        return _DataUnpickler(file).load()


def _read_features(path: Path) -> Any:
    if path.name == PICKLED_FEATURES:
        return _unpickled(path)
    import srsly

    return srsly.read_msgpack(path)


def _model(features: dict[str, Any], weights_file: Path) -> Model:
    by_name, tags, known_words = features["feature_to_idx"], features["tag_to_idx"], features["unigram"]
    features.clear()  # as soon as can be: these are hundreds of megabytes of strings
    ids = np.fromiter(by_name.values(), np.int64, len(by_name))
    names = pa.array(by_name, pa.string())
    by_name.clear()
    with np.load(weights_file) as arrays:
        tag_count, feature_count = arrays["sizes"]
        weights = arrays["w"].reshape(feature_count + tag_count, tag_count)
    if tag_count != len(tags) or not 0 <= ids.min() <= ids.max() < feature_count:
        raise ValueError("its features and its weights do not belong together")
    return Model(names, ids, pa.array(known_words, pa.string()), dict(tags), weights)
