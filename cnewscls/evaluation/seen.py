"""Fingerprints of the labelled texts that a model learnt from, so that none is taken for a test row.

A fingerprint is 64 bits of a cryptographic hash of a whole cleaned text. It confirms a text that one already
has, and gives back no part of any other.
"""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from cnewscls.errors import ModelError

# A sheet that was saved as GBK has question marks in place of some kinds of space.
_IGNORED = b" ?"


def fingerprints(cleaned: pa.LargeStringArray) -> np.ndarray:
    """One for each text."""
    texts = (text.as_buffer().to_pybytes().translate(None, _IGNORED) for text in cleaned)
    return np.frombuffer(b"".join(hashlib.blake2b(text, digest_size=8).digest() for text in texts), "<u8")


def save(path: Path, cleaned: pa.LargeStringArray, inherited: np.ndarray | None = None) -> None:
    """They are sorted, which hides the rows' order. `inherited` are those of the model that it began from."""
    found = fingerprints(cleaned)
    np.save(path, np.unique(found) if inherited is None else np.union1d(found, inherited))


def load(path: Path) -> np.ndarray:
    """A model that has no such file is not known to have learnt from any text."""
    try:
        return np.load(path)
    except FileNotFoundError:
        return np.zeros(0, np.uint64)
    except (OSError, ValueError, EOFError) as error:
        raise ModelError(f"{path} is damaged ({error}). Copy the model again.") from error


def among(cleaned: pa.LargeStringArray, stored: np.ndarray) -> np.ndarray:
    """Which of the texts have a fingerprint among those that `load` gave."""
    if not len(stored):
        return np.zeros(len(cleaned), np.bool_)
    found = fingerprints(cleaned)
    return stored[np.searchsorted(stored, found).clip(max=len(stored) - 1)] == found
