"""TextRNN: the two directions' final states, joined."""

import torch
from torch import Tensor, nn

from cnewscls.bundle import Shape
from cnewscls.networks.encoder import Encoder


class TextRNN(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(shape, dropout)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(2 * shape.hidden_size, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        forward, backward = self.encoder(ids, lengths).states.chunk(2, dim=2)
        last = forward[torch.arange(len(ids)), lengths - 1]
        return self.output(self.dropout(torch.cat([last, backward[:, 0]], dim=1)))
