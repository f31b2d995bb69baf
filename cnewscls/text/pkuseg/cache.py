"""Each pkuseg model is turned into tables once, in the cache folder."""

import logging
import shutil
from pathlib import Path

import pyarrow as pa
import xxhash
from filelock import FileLock

from cnewscls.errors import ModelError, OutputError
from cnewscls.settings.machine import CACHE_VARIABLE, cache_folder
from cnewscls.text.pkuseg import archive, folder, source
from cnewscls.text.pkuseg.merging import dictionary_of

log = logging.getLogger(__name__)


def prepared(model_dir: Path | None) -> Path:
    """The cached folder for this model, or for the default one. It appears only when it is complete."""
    files = [source.dictionary_file(), *(source.model_files(model_dir) if model_dir else ())]
    target = cache_folder() / f"pkuseg-{folder.VERSION}-{_digest(files)}"
    if target.is_dir():
        return target
    partial = target.with_name(f".{target.name}.part")
    with FileLock(f"{target}.lock"):
        if target.is_dir():
            return target
        try:
            shutil.rmtree(partial, ignore_errors=True)  # left by a run that was killed
            partial.mkdir()
            _build(model_dir, partial)
            partial.rename(target)
        except OSError as error:
            raise OutputError(
                f"{target}: cannot write pkuseg's tables ({error.strerror or error}). "
                f"Make room, or set {CACHE_VARIABLE} to another folder."
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    pa.default_memory_pool().release_unused()
    return target


def _digest(files: list[Path]) -> str:
    digest = xxhash.xxh3_64()
    for path in files:
        try:
            digest.update(path.read_bytes())
        except OSError as error:
            raise ModelError(f"{path}: {error.strerror}.") from error
    return digest.hexdigest()


def _build(model_dir: Path | None, target: Path) -> None:
    from cnewscls.text.pkuseg.building import Unsupported, build_weights

    model = source.read_folder(model_dir) if model_dir else _default_model(target / "unpacked")
    log.info("Building the segmenter's tables. This is needed only once.")
    try:
        arrays = folder.kernel_arrays(build_weights(model), dictionary_of(source.read_dictionary()))
    except Unsupported as reason:
        model.write(target)
        folder.write(target, folder.Contents({}, str(reason)))
    else:
        folder.write(target, folder.Contents(arrays, None))


def _default_model(scratch: Path) -> source.Model:
    scratch.mkdir()
    source.unpack_default(archive.checked_archive(), scratch)
    model = source.read_folder(scratch)
    shutil.rmtree(scratch)
    return model
