"""The model folder: its manifest, and checking its files. `export/README.md` is the specification."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from cnewscls.errors import ModelError
from cnewscls.settings.fields import stored

FORMAT = 1
USUAL_MAX_CHARS = 10_000
MANIFEST = "manifest.json"
SERVING = "serving"
SEGMENTER = "serving/segmenter"
NGRAM_TABLE = "serving/ngram.table"
NGRAM_GRAPH = "serving/ngram.onnx"
TRAINING = "training"
CHECKPOINT = "training/checkpoint.pt"
TRAINING_STATE = "training/state.pt"  # only while training is unfinished
VALIDATION = "training/validation.parquet"

Hashes = dict[str, str]  # by path within the folder


@dataclass(frozen=True)
class NgramStage:
    ALWAYS_STORED = "temperature pass_below kind"

    bits: int
    lead: int
    scale: float
    bias: list[float]
    temperature: float = 1.0
    pass_below: float = 0.0  # in a cascade, a row with less confidence goes on to the network
    kind: str = "ngram"


@dataclass(frozen=True)
class Shape:
    """All that is needed to build a network and load its checkpoint."""

    arch: str
    cell: str
    layers: int
    embedding_dim: int
    hidden_size: int
    projection: int
    words: int
    labels: int


@dataclass(frozen=True)
class NetworkStage:
    ALWAYS_STORED = "temperature ngram_weight kind"

    shape: Shape
    segmenter: str
    head_chars: int
    tail_chars: int
    max_tokens: int
    split_unknown: bool
    temperature: float = 1.0
    ngram_weight: float = 0.0  # in a cascade, how much of the n-gram scores is added
    kind: str = "network"


@dataclass(frozen=True)
class Manifest:
    labels: tuple[str, ...]
    text_columns: tuple[str, ...]
    clean: bool
    max_chars: int  # of the cleaned text, for every stage
    stages: tuple[NgramStage | NetworkStage, ...]
    files: Hashes = field(default_factory=dict)
    checkpoint: Hashes = field(default_factory=dict)
    exports: dict[str, Hashes] = field(default_factory=dict)  # by precision
    rates: dict[str, float] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def ngram(self) -> NgramStage | None:
        return next((stage for stage in self.stages if isinstance(stage, NgramStage)), None)

    @property
    def network(self) -> NetworkStage | None:
        return next((stage for stage in self.stages if isinstance(stage, NetworkStage)), None)

    @property
    def architecture(self) -> str:
        return " + ".join(["ngram"] * bool(self.ngram) + ([self.network.shape.arch] if self.network else []))

    def model_hash(self, precision: str) -> str:
        """Changes with anything that can change a result."""
        return self.model_hashes(precision)[0]

    def model_hashes(self, precision: str) -> tuple[str, ...]:
        """The model's hash and, where it differs, the first release's, which left `max_chars` out."""
        graphs = self.exports.get(precision)
        parts = [self.labels, self.clean, self.stages, self.files, self.checkpoint, graphs]
        if self.max_chars == USUAL_MAX_CHARS:
            return (_digest(parts),)
        return _digest([*parts, self.max_chars]), _digest(parts)


def network_graph(precision: str) -> str:
    return f"{SERVING}/network.{precision}.onnx"


def pinned(folder: str | os.PathLike[str]) -> str:
    """A link may be switched to a new model at any time, so a reader stays with the one that it found."""
    real = os.path.realpath(folder)
    return os.fspath(folder) if real == os.path.abspath(folder) else real


def read_manifest(folder: str | os.PathLike[str]) -> Manifest:
    path = Path(folder, MANIFEST)
    if not path.is_file():
        raise ModelError(
            f"{folder} is not a model folder: there is no {MANIFEST} in it. "
            "Run `cnewscls train`, or point --model at a trained model."
        )
    try:
        content = json.loads(path.read_bytes())
        version, digest = content.pop("format"), content.pop("hash", None)
        if version > FORMAT:
            raise ModelError(
                f"{folder} is in format {version}, and this cnewscls reads up to {FORMAT}. Upgrade it."
            )
        if digest != _digest(content):
            raise ValueError("its content does not match its hash")
        tuples = {name: tuple(content[name]) for name in ("labels", "text_columns")}
        return Manifest(**content | tuples | {"stages": tuple(map(_stage, content["stages"]))})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelError(f"{path} is damaged ({error}). Copy the model again, or train it again.") from error


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = json.loads(json.dumps(manifest, default=stored))
    text = json.dumps({"format": FORMAT, "hash": _digest(content)} | content, ensure_ascii=False, indent=1)
    partial = folder / f".{MANIFEST}.partial"
    partial.write_text(text + "\n", "utf-8")
    partial.replace(folder / MANIFEST)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Held by whatever changes the folder. Readers need no lock: files are replaced, never rewritten."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ModelError(
            f"Another run is writing to {folder}. Wait for it, or pass another --model."
        ) from None
    try:
        yield
    finally:
        lock.release()


def serving_hashes(folder: str | os.PathLike[str], manifest: Manifest, precision: str) -> Hashes:
    if precision not in manifest.exports:
        command = f"cnewscls export-onnx --model {shlex.quote(str(folder))}"
        if precision != "fp32":
            command += f" --precision {precision}"
        raise ModelError(f"{folder} has had no {precision} export since it was last trained. Run: {command}")
    return manifest.files | manifest.exports[precision]


def serving_files(folder: str | os.PathLike[str], precision: str) -> list[str]:
    """All that a worker needs."""
    return [*serving_hashes(folder, read_manifest(folder), precision), MANIFEST]


def model_files(folder: str | os.PathLike[str]) -> list[tuple[str, Path]]:
    """For `check_writes`."""
    return [("a file of the model", Path(folder, name)) for name in (MANIFEST, SERVING, TRAINING)]


def hash_files(folder: Path, paths: Iterable[Path]) -> Hashes:
    return {path.relative_to(folder).as_posix(): _hash_file(path) for path in sorted(paths) if path.is_file()}


def verify(folder: Path, hashes: Mapping[str, str]) -> None:
    for name, expected in hashes.items():
        if ".." in PurePosixPath(name).parts or not (folder / name).is_file():
            raise ModelError(f"{folder} is incomplete: {name} is missing. Copy the whole folder again.")
        if _hash_file(folder / name) != expected:
            raise ModelError(f"{folder} is damaged: {name} does not match its hash. Copy the model again.")


def _stage(content: dict[str, Any]) -> NgramStage | NetworkStage:
    if content["kind"] == "ngram":
        return NgramStage(**content)
    return NetworkStage(Shape(**content.pop("shape")), **content)


def _digest(content: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, default=stored, sort_keys=True).encode())


def _hash_file(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(1 << 18):
            digest.update(block)
    return digest.hexdigest()
