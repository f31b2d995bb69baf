"""One training step: mixed precision, clipping, AdamW, and the rate's warm-up and decay."""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from cnewscls.networks.checkpoint import Network, forward
from cnewscls.settings.training import TrainSettings
from cnewscls.training.batches import Batch

WARMUP_SHARE = 0.03


class Optimiser:
    """The embeddings have their own lazy Adam, which touches only a batch's words and not the whole table."""

    def __init__(
        self, network: Network, settings: TrainSettings, peak_rate: float, steps: int, row_weights: np.ndarray
    ) -> None:
        self.network, self.settings, self.peak_rate, self.steps = network, settings, peak_rate, steps
        self.row_weights = row_weights.astype(np.float32)
        self.warmup = round(WARMUP_SHARE * steps) if settings.warmup_steps is None else settings.warmup_steps
        self.table = network.encoder.embedding.weight
        self.dense = [parameter for parameter in network.parameters() if parameter is not self.table]
        self.adams = (
            torch.optim.SparseAdam([self.table]),
            torch.optim.AdamW(self.dense, weight_decay=settings.weight_decay, fused=True),
        )
        self.half = half_precision(self.table.device)
        # With bf16 too: autocast may run cuDNN's recurrent kernel in fp16 whatever it is asked for.
        self.scaler = torch.amp.GradScaler(self.table.device.type, enabled=self.half is not None)

    def rate(self, step: int) -> float:
        share = (
            (step + 1) / self.warmup
            if step < self.warmup
            else (self.steps - step) / (self.steps - self.warmup)
        )
        return self.peak_rate * share

    def step(self, step: int, batch: Batch) -> torch.Tensor:
        """Returns the batch's loss, left on the device."""
        device = self.table.device
        with torch.autocast(device.type, self.half, enabled=self.half is not None):
            logits = forward(self.network, batch.ids, batch.lengths)
        losses = cross_entropy(logits.float(), torch.from_numpy(batch.wanted).to(device), reduction="none")
        loss = (losses * torch.from_numpy(self.row_weights[batch.rows]).to(device)).mean()
        self.network.zero_grad()
        self.scaler.scale(loss).backward()
        for adam in self.adams:
            adam.param_groups[0]["lr"] = self.rate(step)
            self.scaler.unscale_(adam)
        self._clip()
        for adam in self.adams:
            self.scaler.step(adam)
        self.scaler.update()
        return loss.detach()

    def state_dict(self) -> list[dict[str, Any]]:
        return [part.state_dict() for part in (*self.adams, self.scaler)]

    def load_state_dict(self, states: list[dict[str, Any]]) -> None:
        for adam, state in zip(self.adams, states, strict=False):
            adam.load_state_dict(state)
        if states[-1]:  # empty if the run began on a CPU
            self.scaler.load_state_dict(states[-1])

    def _clip(self) -> None:
        assert self.table.grad is not None
        self.table.grad = self.table.grad.coalesce()
        if self.settings.clip_norm:
            gradients = [self.table.grad.values(), *(p.grad for p in self.dense if p.grad is not None)]
            factor = (self.settings.clip_norm / (torch.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(
                max=1
            )
            for gradient in gradients:
                gradient.mul_(factor)


def half_precision(device: torch.device) -> torch.dtype | None:
    if device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
