"""TextRCNN (Lai et al. 2015): each word beside its contexts, then the maximum over steps."""

import torch
from torch import Tensor, nn

from cnewscls.bundle import Shape
from cnewscls.networks.encoder import Encoder


class TextRCNN(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        width = shape.embedding_dim + 2 * shape.hidden_size
        self.encoder = Encoder(shape, dropout)
        self.projection = nn.Linear(width, shape.projection) if shape.projection else None
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(shape.projection or width, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        embedded, states, padding = self.encoder(ids, lengths)
        steps = torch.cat([embedded, states], dim=2)
        if self.projection:
            steps = self.projection(steps)
        # ReLU and tanh never decrease, so they may follow the maximum, where they cost less.
        pooled = steps.masked_fill(padding, -torch.inf).max(dim=1).values
        return self.output(self.dropout(pooled.tanh() if self.projection else pooled.relu()))
