"""Building a network by name, and loading a model folder's weights into it."""

from pathlib import Path

import numpy as np
import torch

from cnewscls import bundle
from cnewscls.networks.attention import TextRNNAttention
from cnewscls.networks.textrcnn import TextRCNN
from cnewscls.networks.textrnn import TextRNN

Network = TextRNN | TextRNNAttention | TextRCNN
NETWORKS: dict[str, type[Network]] = {
    "textrnn": TextRNN,
    "textrnn-att": TextRNNAttention,
    "textrcnn": TextRCNN,
}


def build_network(shape: bundle.Shape, dropout: float = 0.0) -> Network:
    return NETWORKS[shape.arch](shape, dropout)


def load_network(folder: Path, manifest: bundle.Manifest) -> Network:
    assert manifest.network
    bundle.verify(folder, manifest.checkpoint)
    network = build_network(manifest.network.shape)
    network.load_state_dict(torch.load(folder / bundle.CHECKPOINT, "cpu", weights_only=True))
    return network.eval()


def forward(network: Network, ids: np.ndarray, lengths: np.ndarray) -> torch.Tensor:
    device = network.output.weight.device
    return network(torch.from_numpy(ids.astype(np.int64)).to(device), torch.from_numpy(lengths).long())
