"""The training loop: epochs, validation, early stopping, and a state on disk to resume from."""

import copy
import dataclasses
import io
import logging
import math
import pickle
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.tensorboard import SummaryWriter

from cnewscls import bundle
from cnewscls.errors import CnewsclsError, ModelError
from cnewscls.formats.atomic import replacing
from cnewscls.networks.checkpoint import Network
from cnewscls.settings.progress import Progress
from cnewscls.text.rows import Ids
from cnewscls.training.batches import Batches
from cnewscls.training.checkpoint_scorer import TorchRunner
from cnewscls.training.defaults import Plan
from cnewscls.training.optimiser import Optimiser

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_SAVES = 60
STEPS_BETWEEN_REPORTS = 20
ROWS_FOR_ACCURACY = 1000  # on fewer validation rows, accuracy ranks epochs by luck, so the loss does


@dataclass
class State:
    step: int = 0
    loss_sum: Any = 0.0  # over this epoch's steps so far
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Loop:
    network: Network
    optimiser: Optimiser
    batches: Batches
    val_ids: Ids
    val_targets: np.ndarray
    plan: Plan
    folder: Path
    progress: Progress

    def run(self) -> list[dict[str, float]]:
        """Leave the best epoch's weights in the network, and return each epoch's figures."""
        state = self._restore()
        with SummaryWriter(
            str(self.folder / bundle.TRAINING / "tensorboard"), purge_step=state.step + 1
        ) as board:
            while len(state.history) < self.plan.epochs:
                if state.history and len(state.history) - self._best_epoch(state) >= self.plan.patience:
                    logger.info("Stopping early: %d epochs brought no gain.", self.plan.patience)
                    break
                started = time.monotonic()
                self._train_epoch(state, board)
                self._validate(state, board, time.monotonic() - started)
                self._save(state)
        logger.info("Keeping epoch %d.", self._best_epoch(state))
        self.network.load_state_dict(state.best)
        self.network.eval()
        return state.history

    def _best_epoch(self, state: State) -> int:
        by_accuracy = len(self.val_targets) >= ROWS_FOR_ACCURACY
        best = max(state.history, key=lambda row: (by_accuracy * row["val_accuracy"], -row["val_loss"]))
        return int(best["epoch"])

    def _train_epoch(self, state: State, board: SummaryWriter) -> None:
        epoch, saved = len(state.history), time.monotonic()
        self.network.train()
        for batch in self.batches.epoch(epoch, state.step - epoch * len(self.batches)):
            loss = self.optimiser.step(state.step, batch)
            state.step, state.loss_sum = state.step + 1, state.loss_sum + loss
            if state.step % STEPS_BETWEEN_REPORTS == 0:
                board.add_scalar("batch_loss", loss, state.step)
                board.add_scalar("learning_rate", self.optimiser.rate(state.step - 1), state.step)
                text = f"Epoch {epoch + 1} of {self.plan.epochs}, loss {loss:.3f}"
                self.progress(text, state.step / self.optimiser.steps)
            if time.monotonic() - saved > SECONDS_BETWEEN_SAVES:
                self._save(state)
                saved = time.monotonic()

    def _validate(self, state: State, board: SummaryWriter, seconds: float) -> None:
        logits = TorchRunner(self.network.eval())(self.val_ids)
        loss = float(
            cross_entropy(torch.from_numpy(logits), torch.from_numpy(self.val_targets), ignore_index=-1)
        )
        if not math.isfinite(loss):
            raise CnewsclsError("Training diverged: the loss is no longer a number. Lower --learning-rate.")
        figures = {
            "train_loss": float(state.loss_sum) / len(self.batches),
            "val_loss": loss,
            "val_accuracy": float((logits.argmax(axis=1) == self.val_targets).mean()),
        }
        for name, value in figures.items():
            board.add_scalar(name, value, state.step)
        epoch = len(state.history) + 1
        logger.info(
            "Epoch %d (%.0f s): loss %.4f; validation loss %.4f, accuracy %.4f.",
            epoch,
            seconds,
            *figures.values(),
        )
        state.history.append({"epoch": epoch} | figures)
        state.loss_sum = 0.0
        if self._best_epoch(state) == epoch:
            state.best = copy.deepcopy(self.network.state_dict())

    def _save(self, state: State) -> None:
        content = {
            "state": {part.name: getattr(state, part.name) for part in dataclasses.fields(state)},
            "network": self.network.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "random": torch.get_rng_state(),
        }
        save_tensors(content, self.folder / bundle.TRAINING_STATE)

    def _restore(self) -> State:
        path = self.folder / bundle.TRAINING_STATE
        if not path.exists():
            return State()
        try:
            content = torch.load(path, "cpu", weights_only=True)
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError) as error:
            raise ModelError(
                f"{path} is damaged, so training cannot resume. Pass --overwrite instead."
            ) from error
        self.network.load_state_dict(content["network"])
        self.optimiser.load_state_dict(content["optimiser"])
        torch.set_rng_state(content["random"])
        logger.info("Resuming after step %d of %d.", content["state"]["step"], self.optimiser.steps)
        return State(**content["state"])


def save_tensors(content: dict[str, Any], path: Path) -> None:
    """Through memory, because torch reports a full disk as a RuntimeError about positions."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with replacing(str(path), overwrite=True) as sink:
        sink.write(buffer.getbuffer())
