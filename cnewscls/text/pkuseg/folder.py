"""A segmenter's files: `pkuseg.json`, and beside it the arrays that it names. None holds code."""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cnewscls.errors import ModelError
from cnewscls.settings.machine import MAPS_FILES
from cnewscls.text.pkuseg.lookup import Table
from cnewscls.text.pkuseg.merging import Dictionary
from cnewscls.text.pkuseg.scores import Weights
from cnewscls.text.utf8 import frozen

VERSION = 1
HEADER = "pkuseg.json"
USER_WORDS = "user"

Arrays = Mapping[str, np.ndarray]


class Contents(NamedTuple):
    arrays: Arrays
    unsupported: str | None  # why the library has to run this model


def table_arrays(name: str, table: Table) -> Arrays:
    return {f"{name}-pilots": table.pilots, name: table.rows}


def table_in(arrays: Arrays, name: str) -> Table:
    return Table(arrays[f"{name}-pilots"], arrays[name])


def user_trie_in(arrays: Arrays) -> Table | None:
    return table_in(arrays, USER_WORDS) if USER_WORDS in arrays else None


def kernel_arrays(weights: Weights, dictionary: Dictionary) -> Arrays:
    return {
        "symbols": weights.symbols,
        "singles": weights.singles,
        "transitions": weights.transitions,
        "prefixes": dictionary.prefixes,
        **table_arrays("grams", weights.grams),
        **table_arrays("links", weights.links),
        **table_arrays("entries", dictionary.entries),
    }


def kernel_tables(arrays: Arrays) -> tuple[Weights, Dictionary]:
    grams, links, entries = (table_in(arrays, name) for name in ("grams", "links", "entries"))
    weights = Weights(arrays["symbols"], arrays["singles"], grams, links, arrays["transitions"])
    return weights, Dictionary(entries, arrays["prefixes"])


def write(folder: Path, contents: Contents) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in contents.arrays.items():
        # A running job may have the old file mapped, and `array` itself may be that mapping.
        temporary = folder / f".{name}.npy"
        np.save(temporary, array)
        temporary.replace(_path(folder, name))
    shapes = {name: _described(array) for name, array in contents.arrays.items()}
    header = {"version": VERSION, "unsupported": contents.unsupported, "arrays": shapes}
    (folder / HEADER).write_text(json.dumps(header), "utf-8")


def read(folder: Path, remedy: str) -> Contents:
    try:
        header = json.loads((folder / HEADER).read_bytes())
        if header["version"] > VERSION:
            raise ModelError(
                f"{folder}: the segmenter's tables are version {header['version']}, and this cnewscls "
                f"reads up to {VERSION}. Upgrade cnewscls."
            )
        load = partial(np.load, mmap_mode="r" if MAPS_FILES else None)
        arrays = {name: frozen(load(_path(folder, name))) for name in header["arrays"]}
        for name, array in arrays.items():
            if _described(array) != header["arrays"][name]:
                raise ValueError(f"{_path(folder, name).name} belongs to another model")
        if not header["unsupported"] and arrays["symbols"].max() >= len(arrays["singles"]):
            raise ValueError("a symbol is out of range")  # the one index that the kernels take on trust
        return Contents(arrays, header["unsupported"])
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise ModelError(
            f"{folder}: the segmenter's tables are missing or damaged ({error}). {remedy}"
        ) from error


def _path(folder: Path, name: str) -> Path:
    return folder / f"pkuseg-{name}.npy"


def _described(array: np.ndarray) -> list[object]:
    return [array.dtype.str, *array.shape]
