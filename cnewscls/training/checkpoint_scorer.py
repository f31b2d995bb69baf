"""Scoring with the checkpoint itself, through the same steps as the exported model."""

import os
from pathlib import Path

import numpy as np
import torch

from cnewscls import bundle
from cnewscls.errors import DeviceError
from cnewscls.inference.batching import by_length
from cnewscls.inference.runners import CUDA_ROWS, in_input_order
from cnewscls.inference.scorer import Scorer
from cnewscls.networks.checkpoint import Network, forward, load_network
from cnewscls.text.rows import Ids

CPU_WORDS, CUDA_WORDS = 1 << 13, 1 << 17  # a batch


class TorchRunner:
    def __init__(self, network: Network) -> None:
        self.network = network
        self.device = str(network.output.weight.device)

    def __call__(self, ids: Ids, weights: Ids | None = None) -> np.ndarray:
        batches = list(by_length(ids.lengths, CPU_WORDS if self.device == "cpu" else CUDA_WORDS, CUDA_ROWS))
        with torch.no_grad():
            logits = [forward(self.network, *ids.padded(rows)).cpu().numpy() for rows in batches]
        return in_input_order(batches, logits)


def checkpoint_scorer(folder: str | os.PathLike[str], device: str) -> Scorer:
    manifest, folder = bundle.read_manifest(folder), Path(folder)
    bundle.verify(folder, manifest.files)
    runner = (
        TorchRunner(load_network(folder, manifest).to(torch_device(device))) if manifest.network else None
    )
    return Scorer(folder, manifest, runner)


def torch_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        cause = (
            f"torch sees {torch.cuda.device_count()} cards"
            if torch.version.cuda
            else "torch is its CPU build"
        )
        raise DeviceError(
            f"--device {name} does not work: {cause}. Run `cnewscls info`, or pass --device cpu."
        )
    # With TF32, the scores reported here would differ from the exported model's.
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", index)
