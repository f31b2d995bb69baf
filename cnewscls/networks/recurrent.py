"""TextRNN, TextRNN with attention and TextRCNN: three ways to pool one bidirectional encoder's states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from cnewscls.bundle import Shape
from cnewscls.text.rows import PAD

CELLS: dict[str, type[nn.RNNBase]] = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
WEIGHTS = ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0")
# Where ONNX's gates stand among torch's: i o f c from i f c o, and z r h from r z h.
GATE_ORDER = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}
ATTRIBUTES: dict[str, Any] = {
    "LSTM": {},
    "GRU": {"linear_before_reset": 1},
    "RNN": {"activations": ["Tanh"] * 2},
}
HEAD_SIZE = 64


class Encoding(NamedTuple):
    """Batch first. What `states` holds at padded steps is arbitrary: mask it."""

    embedded: Tensor  # [batch, steps, embedding]
    states: Tensor  # [batch, steps, 2 * hidden]: forward, then backward
    padding: Tensor  # [batch, steps, 1], True past a row's end
    lengths: Tensor  # in steps


class Encoder(nn.Module):
    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.words, shape.embedding_dim, padding_idx=PAD, sparse=True)
        widths = [shape.embedding_dim] + [2 * shape.hidden_size] * (shape.layers - 1)
        self.layers = nn.ModuleList(
            CELLS[shape.cell](width, shape.hidden_size, batch_first=True, bidirectional=True)  # type: ignore[call-arg,arg-type]
            for width in widths
        )
        self.dropout, self.stride = nn.Dropout(dropout), shape.stride

    def forward(self, ids: Tensor, lengths: Tensor) -> Encoding:
        """`lengths` stays on the host, where cuDNN wants it."""
        run = packed if ids.is_cuda else two_one_way
        if (stride := self.stride) == 1:
            embedded = self.embedding(ids)
        else:  # padding's embedding is zero, so a row's last step is the same in any batch
            steps = (ids.shape[1] + stride - 1) // stride
            groups = nn.functional.pad(ids, (0, stride - 1), value=PAD)[:, : steps * stride].unflatten(
                1, (steps, stride)
            )
            embedded = self.embedding(groups.movedim(2, 0)).sum(dim=0) * stride**-0.5
            ids, lengths = groups[:, :, 0], (lengths + stride - 1) // stride
        states = embedded = self.dropout(embedded)
        for depth, layer in enumerate(self.layers):
            inputs = self.dropout(states) if depth else states
            states = run(layer, inputs, lengths) if isinstance(layer, nn.RNNBase) else layer(inputs, lengths)
        return Encoding(embedded, states, (ids == PAD).unsqueeze(2), lengths)


class TextRNN(nn.Module):
    """The two directions' final states, joined."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(shape, dropout)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(2 * shape.hidden_size, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        _, states, _, lengths = self.encoder(ids, lengths)
        half, ends = states.shape[2] // 2, (lengths.long() - 1).to(ids.device)
        last = states.gather(1, ends[:, None, None].expand(-1, 1, half))[:, 0]
        return self.output(self.dropout(torch.cat([last, states[:, 0][:, half:]], dim=1)))


class TextRNNAttention(nn.Module):
    """A learned weighted sum of the steps."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        self.encoder = Encoder(shape, dropout)
        self.query = nn.Parameter(torch.zeros(2 * shape.hidden_size, 1))
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(2 * shape.hidden_size, HEAD_SIZE)
        self.output = nn.Linear(HEAD_SIZE, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        _, states, padding, _ = self.encoder(ids, lengths)
        weights = (states.tanh() @ self.query).masked_fill(padding, -torch.inf).mT.softmax(dim=2)
        return self.output(self.hidden(self.dropout((weights @ states).squeeze(1).relu())))


class TextRCNN(nn.Module):
    """Lai et al. 2015: each word beside its contexts, then the maximum over steps."""

    def __init__(self, shape: Shape, dropout: float) -> None:
        super().__init__()
        width = shape.embedding_dim + 2 * shape.hidden_size
        self.encoder = Encoder(shape, dropout)
        self.projection = nn.Linear(width, shape.projection) if shape.projection else None
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(shape.projection or width, shape.labels)

    def forward(self, ids: Tensor, lengths: Tensor) -> Tensor:
        embedded, states, padding, _ = self.encoder(ids, lengths)
        steps = torch.cat([embedded, states], dim=2)
        if self.projection:
            steps = self.projection(steps)
        # ReLU and tanh never decrease, so they may follow the maximum, where they cost less.
        pooled = masked_maximum(steps, padding)
        return self.output(self.dropout(pooled.tanh() if self.projection else pooled.relu()))


Network = TextRNN | TextRNNAttention | TextRCNN
NETWORKS: dict[str, type[Network]] = {
    "textrnn": TextRNN,
    "textrnn-att": TextRNNAttention,
    "textrcnn": TextRCNN,
}


def build_network(shape: Shape, dropout: float = 0.0) -> Network:
    return NETWORKS[shape.arch](shape, dropout)


def masked_maximum(steps: Tensor, padding: Tensor) -> Tensor:
    """onnxruntime adds a mask several times faster than it selects by one."""
    return (steps + steps.new_zeros(padding.shape).masked_fill(padding, -torch.inf)).max(dim=1).values


class FusedLayer(nn.Module):
    """A layer for tracing alone: it becomes ONNX's one recurrent node, which takes each row's length."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.operator, self.size = type(layer).__name__, layer.hidden_size
        order = GATE_ORDER[self.operator]

        def both_ways(name: str) -> Tensor:
            ways = (getattr(layer, name + way).detach().chunk(len(order)) for way in ("", "_reverse"))
            return torch.stack([torch.cat([gates[place] for place in order]) for gates in ways])

        across, along, *biases = map(both_ways, WEIGHTS)
        self.across, self.along, self.bias = map(nn.Parameter, (across, along, torch.cat(biases, dim=1)))

    def forward(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        attributes = {"direction": "bidirectional", "hidden_size": self.size} | ATTRIBUTES[self.operator]
        batch, steps, _ = inputs.shape
        # Time comes first, as CUDA's recurrent kernels require.
        arguments = (inputs.transpose(0, 1), self.across, self.along, self.bias, lengths)
        states = torch.onnx.ops.symbolic(
            f"::{self.operator}",
            arguments,
            attributes,
            dtype=inputs.dtype,
            shape=(steps, 2, batch, self.size),
        )
        return states.permute(2, 0, 1, 3).flatten(2)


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
