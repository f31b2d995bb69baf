"""A checkpoint as an ONNX graph, with one fused recurrent node a layer.

The graph is written here and not traced: torch's exporter cannot pass lengths to a recurrent node.
`parity.py` holds each export to the torch module.
"""

from typing import Any

import numpy as np
import onnx

from cnewscls.bundle import Shape
from cnewscls.exporting.graph import Graph
from cnewscls.networks.encoder import WEIGHTS
from cnewscls.text.rows import PAD

# Where ONNX's gates stand among torch's: i o f c from i f c o, and z r h from r z h.
GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2], "rnn": [0]}
VERY_LOW = -6e4  # still a number in fp16

Weights = dict[str, np.ndarray]


def network_graph(shape: Shape, weights: Weights, floats: type[np.floating[Any]]) -> onnx.ModelProto:
    """Inside, all is time first, as CUDA's recurrent kernels require."""
    graph = Graph(floats)
    ids = graph.node("Transpose", graph.input("ids", onnx.TensorProto.INT32, ["batch", "steps"]))
    lengths = graph.input("lengths", onnx.TensorProto.INT32, ["batch"])
    states = embedded = graph.node("Gather", weights["encoder.embedding.weight"], ids)
    for depth in range(shape.layers):
        final = shape.arch == "textrnn" and depth == shape.layers - 1
        states = _layer(graph, shape, weights, depth, states, lengths, final)
    if shape.arch == "textrnn":
        pooled = states
    else:
        padding = graph.node("Unsqueeze", graph.node("Equal", ids, np.int32(PAD)), [2])
        if shape.arch == "textrnn-att":
            pooled = _attend(graph, weights, states, padding)
        else:
            pooled = _maximum(graph, weights, graph.node("Concat", embedded, states, axis=2), padding)
    return graph.finish(_linear(graph, weights, "output", pooled), shape.labels)


def _layer(
    graph: Graph, shape: Shape, weights: Weights, depth: int, inputs: str, lengths: str, final: bool
) -> str:
    """All steps' states as [steps, batch, 2 * hidden], or the `final` ones as [batch, 2 * hidden]."""

    def both_ways(name: str) -> np.ndarray:
        order = GATE_ORDER[shape.cell]
        ways = (
            np.split(weights[f"encoder.layers.{depth}.{name}{way}"], len(order)) for way in ("", "_reverse")
        )
        return np.stack([np.concatenate([gates[place] for place in order]) for gates in ways])

    across, along, *biases = map(both_ways, WEIGHTS)
    attributes: dict[str, Any] = {"direction": "bidirectional", "hidden_size": shape.hidden_size}
    if shape.cell == "gru":
        attributes["linear_before_reset"] = 1
    elif shape.cell == "rnn":
        attributes["activations"] = ["Tanh", "Tanh"]
    arguments = (inputs, across, along, np.concatenate(biases, axis=1), lengths)
    states = graph.node(shape.cell.upper(), *arguments, outputs=1 + final, **attributes)
    order, joined = ([1, 0, 2], [0, -1]) if final else ([0, 2, 1, 3], [0, 0, -1])
    return graph.node("Reshape", graph.node("Transpose", states, perm=order), joined)


def _attend(graph: Graph, weights: Weights, states: str, padding: str) -> str:
    scores = graph.node(
        "Where", padding, VERY_LOW, graph.node("MatMul", graph.node("Tanh", states), weights["query"])
    )
    shares = graph.node("Softmax", graph.node("Transpose", scores, perm=[1, 2, 0]), axis=2)
    pooled = graph.node("MatMul", shares, graph.node("Transpose", states, perm=[1, 0, 2]))
    return _linear(graph, weights, "hidden", graph.node("Relu", graph.node("Squeeze", pooled, [1])))


def _maximum(graph: Graph, weights: Weights, steps: str, padding: str) -> str:
    projected = "projection.weight" in weights
    if projected:
        steps = _linear(graph, weights, "projection", steps)
    masked = graph.node("Add", steps, graph.node("Where", padding, VERY_LOW, 0.0))
    return graph.node("Tanh" if projected else "Relu", graph.node("ReduceMax", masked, [0], keepdims=0))


def _linear(graph: Graph, weights: Weights, name: str, inputs: str) -> str:
    return graph.node(
        "Add", graph.node("MatMul", inputs, weights[f"{name}.weight"].T), weights[f"{name}.bias"]
    )
