"""Where a training run keeps its work. The model beside it stays whole until the new one is finished."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from cnewscls import bundle
from cnewscls.errors import ModelError, UsageError
from cnewscls.formats.atomic import replacing

PARTS = (bundle.SERVING, bundle.TRAINING)
FREE_TO_CHANGE = {"device", "test"}


class Workspace:
    def __init__(self, model: Path) -> None:
        self.model = model
        self.folder = model / "unfinished"
        self._run = self.folder / "run.json"

    @property
    def has_model(self) -> bool:
        return (self.model / bundle.MANIFEST).exists()

    @property
    def interrupted(self) -> bool:
        return self._run.exists()

    @property
    def ready(self) -> bool:
        """Whether only moving the new model into place is left."""
        return (self.folder / bundle.MANIFEST).exists()

    def check(self, resume: bool, overwrite: bool) -> None:
        if resume and overwrite:
            raise UsageError("Pass --resume or --overwrite, not both.")
        has_work = self.ready or (self.folder / bundle.TRAINING_STATE).exists()
        if has_work and not (resume or overwrite):
            raise ModelError(
                f"{self.model} holds an interrupted training. Pass --resume, or --overwrite to start anew."
            )
        if self.has_model and not (resume or overwrite):
            raise ModelError(f"{self.model} already holds a model. Pass --overwrite, or another --model.")
        if not (self.has_model or self.interrupted):
            for name in PARTS:
                if (self.model / name).exists():
                    raise ModelError(
                        f"{self.model / name} exists and is not part of a model. Pass another --model."
                    )

    def resumed(self, given: dict[str, Any]) -> dict[str, Any]:
        """The settings that the interrupted run was given, so that a bare --resume is enough."""
        return json.loads(self._run.read_bytes())["given"] | given

    @contextmanager
    def locked(self) -> Iterator[None]:
        created = not self.model.exists()
        self.model.mkdir(parents=True, exist_ok=True)
        with bundle.locked(self.model):
            try:
                yield
            finally:
                if created and not (self.has_model or self.interrupted):
                    shutil.rmtree(self.model, ignore_errors=True)

    def begin(self, given: dict[str, Any], settings: dict[str, Any], data: str, resume: bool) -> None:
        run = json.loads(json.dumps({"given": given, "settings": settings, "data": data}, default=str))
        if resume and self.interrupted:
            before = json.loads(self._run.read_bytes())
            changed = [
                name
                for name, value in run["settings"].items()
                if before["settings"].get(name, value) != value
            ]
            if changed := sorted(set(changed) - FREE_TO_CHANGE) + ["the data"] * (before["data"] != data):
                raise ModelError(
                    f"Cannot resume: {', '.join(changed)} changed. Pass --overwrite to start anew."
                )
            return
        (self.folder / bundle.MANIFEST).unlink(missing_ok=True)
        for name in PARTS:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        with replacing(str(self._run), overwrite=True) as sink:
            sink.write(json.dumps(run).encode())

    @contextmanager
    def log_file(self, earlier: list[logging.LogRecord]) -> Iterator[None]:
        for name in (bundle.SEGMENTER, bundle.TRAINING):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        handler = logging.FileHandler(self.folder / bundle.TRAINING / "train.log", encoding="utf-8")
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        for record in earlier:
            handler.handle(record)
        with attached(handler):
            yield

    def publish(self) -> None:
        """Safe to repeat after a kill at any point: without its manifest a half-moved folder is no model."""
        (self.model / bundle.MANIFEST).unlink(missing_ok=True)
        for name in PARTS:
            if (self.folder / name).exists():
                shutil.rmtree(self.model / name, ignore_errors=True)
                (self.folder / name).rename(self.model / name)
        with suppress(OSError):
            (self.model / bundle.SEGMENTER).rmdir()  # empty for all but pkuseg
        (self.folder / bundle.MANIFEST).rename(self.model / bundle.MANIFEST)
        shutil.rmtree(self.folder)


@contextmanager
def attached(handler: logging.Handler) -> Iterator[None]:
    """Send the package's progress messages to `handler`, also for a caller who has not asked for them."""
    logger = logging.getLogger("cnewscls")
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        handler.close()
