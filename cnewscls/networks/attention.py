"""TextRNN with attention: a learned weighted sum of the steps."""

import torch
from torch import Tensor, nn

from cnewscls.bundle import Shape
from cnewscls.networks.encoder import Encoder

HEAD_SIZE = 64


class TextRNNAttention(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(shape, dropout)
        self.query = nn.Parameter(torch.zeros(2 * shape.hidden_size, 1))
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(2 * shape.hidden_size, HEAD_SIZE)
        self.output = nn.Linear(HEAD_SIZE, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        _, states, padding = self.encoder(ids, lengths)
        weights = (states.tanh() @ self.query).masked_fill(padding, -torch.inf).softmax(dim=1)
        pooled = (weights * states).sum(dim=1).relu()
        return self.output(self.hidden(self.dropout(pooled)))
