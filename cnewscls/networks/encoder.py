"""The embedding and the bidirectional recurrent layers that all three networks share."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cnewscls.bundle import Shape
from cnewscls.text.rows import PAD

CELLS: dict[str, type[nn.RNNBase]] = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
WEIGHTS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")


class Encoding(NamedTuple):
    """Batch first. What `states` holds at padded steps is arbitrary: mask it."""

    embedded: Tensor  # [batch, steps, embedding]
    states: Tensor  # [batch, steps, 2 * hidden]: forward, then backward
    padding: Tensor  # [batch, steps, 1], True past a row's end


class Encoder(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.words, shape.embedding_dim, padding_idx=PAD, sparse=True)
        widths = [shape.embedding_dim] + [2 * shape.hidden_size] * (shape.layers - 1)
        self.layers = nn.ModuleList(
            CELLS[shape.cell](width, shape.hidden_size, batch_first=True, bidirectional=True)  # type: ignore[call-arg,arg-type]
            for width in widths
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, ids: Tensor, lengths: Tensor) -> Encoding:
        """`lengths` stays on the host, where cuDNN wants it."""
        run = packed if ids.is_cuda else two_one_way
        states = embedded = self.dropout(self.embedding(ids))
        for depth, layer in enumerate(self.layers):
            states = run(layer, self.dropout(states) if depth else states, lengths)  # type: ignore[arg-type]
        return Encoding(embedded, states, (ids == PAD).unsqueeze(2))


def packed(layer: nn.RNNBase, inputs: Tensor, lengths: Tensor) -> Tensor:
    """cuDNN's fused bidirectional path."""
    states, _ = layer(pack_padded_sequence(inputs, lengths, batch_first=True, enforce_sorted=False))
    return pad_packed_sequence(states, batch_first=True, total_length=inputs.shape[1])[0]


def two_one_way(layer: nn.RNNBase, inputs: Tensor, lengths: Tensor) -> Tensor:
    """The same result, five times faster on a CPU: one half reads each row reversed within its length."""
    batch, steps, _ = inputs.shape
    if bool((lengths == steps).all()):
        return layer(inputs)[0]
    mirrored = (lengths[:, None] - 1 - torch.arange(steps)) % steps + steps * torch.arange(batch)[:, None]

    def reverse(values: Tensor) -> Tensor:
        return values.reshape(batch * steps, -1).index_select(0, mirrored.view(-1)).view(batch, steps, -1)

    return torch.cat(
        [_one_way(layer, "", inputs), reverse(_one_way(layer, "_reverse", reverse(inputs)))], dim=2
    )


def _one_way(layer: nn.RNNBase, suffix: str, inputs: Tensor) -> Tensor:
    weights = [getattr(layer, name + suffix) for name in WEIGHTS]
    zeros = inputs.new_zeros(1, len(inputs), layer.hidden_size)
    # Biases, one layer, no dropout, training, one way, batch first.
    rest = (weights, True, 1, 0.0, layer.training, False, True)
    if isinstance(layer, nn.LSTM):
        return torch.lstm(inputs, (zeros, zeros), *rest)[0]
    return (torch.gru if isinstance(layer, nn.GRU) else torch.rnn_tanh)(inputs, zeros, *rest)[0]
