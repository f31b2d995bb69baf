"""The n-gram model as an ONNX graph. Its weights are the table file that the CPU kernel maps, not a copy."""

from pathlib import PurePosixPath

import numpy as np
import onnx

from cnewscls import bundle
from cnewscls.exporting.graph import Graph
from cnewscls.text.ngrams import NgramModel


def ngram_graph(model: NgramModel) -> onnx.ModelProto:
    graph = Graph(np.float32)
    ids = graph.input("ids", onnx.TensorProto.INT32, ["batch", "buckets"])
    weights = graph.input("weights", onnx.TensorProto.FLOAT, ["batch", "buckets"])
    table = onnx.TensorProto(name="table", data_type=onnx.TensorProto.INT16, dims=model.table.shape)
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value=PurePosixPath(bundle.NGRAM_TABLE).name)
    graph.constants.append(table)
    rows = graph.node("Cast", graph.node("Gather", table.name, ids), to=onnx.TensorProto.FLOAT)
    values = graph.node("Mul", weights, graph.node("Gather", rows, np.int64(0), axis=2))
    length = graph.node("Max", graph.node("ReduceL2", values, [1]), 1.0)
    sums = graph.node("MatMul", graph.node("Unsqueeze", graph.node("Div", values, length), [1]), rows)
    sums = graph.node("Slice", graph.node("Squeeze", sums, [1]), [1], [1 + len(model.bias)], [1])
    return graph.finish(graph.node("Add", graph.node("Mul", sums, model.scale), model.bias), len(model.bias))
