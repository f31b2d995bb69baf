import shutil

import numpy as np
import onnx
import pytest
import torch

import cnewscls
from cnewscls import bundle
from cnewscls.errors import ModelError, UsageError
from cnewscls.exporting import export, network_graph, parity
from cnewscls.inference.sessions import open_graph
from cnewscls.networks.checkpoint import build_network


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("cell", "layers"), [("lstm", 1), ("lstm", 2), ("gru", 2), ("rnn", 2)])
@pytest.mark.parametrize(
    ("arch", "projection"), [("textrnn", 0), ("textrnn-att", 0), ("textrcnn", 0), ("textrcnn", 7)]
)
def test_the_graph_equals_the_network_with_one_fused_node_a_layer(
    arch, projection, cell, layers, precision, monkeypatch
):
    monkeypatch.setattr(parity, "TRIALS", ([1], [5, 20, 1, 20, 9]))
    shape = bundle.Shape(arch, cell, layers, 6, 5, projection, 30, 4)
    torch.manual_seed(0)
    network = build_network(shape).eval()
    if arch == "textrnn-att":
        torch.nn.init.normal_(network.query)
    weights = {name: value.numpy() for name, value in network.state_dict().items()}
    graph = network_graph.network_graph(shape, weights, np.float16 if precision == "fp16" else np.float32)
    onnx.checker.check_model(graph, full_check=True)
    recurrent = [node for node in graph.graph.node if node.op_type == cell.upper()]
    constants = {tensor.name for tensor in graph.graph.initializer}
    assert len(recurrent) == layers
    assert all(node.input[4] == "lengths" and set(node.input[1:4]) <= constants for node in recurrent)
    runner = open_graph(graph.SerializeToString(), "cpu", precision, 1)
    assert parity.check_network(runner, network, precision) < (1e-5 if precision == "fp32" else 1e-2)


def test_a_graph_that_differs_leaves_no_file(train_tiny, tmp_path, monkeypatch):
    train_tiny(tmp_path)
    monkeypatch.setitem(network_graph.GATE_ORDER, "lstm", [0, 1, 2, 3])
    with pytest.raises(ModelError, match="differ from the checkpoint"):
        cnewscls.export_onnx(tmp_path)
    assert not list(tmp_path.rglob("*.onnx"))
    assert bundle.read_manifest(tmp_path).exports == {}


def test_a_retrained_model_is_refused_until_it_is_exported_again(model, train_tiny):
    train_tiny(model, overwrite=True, seed=1)
    with pytest.raises(ModelError, match=f"Run: cnewscls export-onnx --model {model}"):
        cnewscls.Classifier.load(model)
    cnewscls.export_onnx(model)
    assert cnewscls.Classifier.load(model).predict(["球队赢得比赛"])[0].status == "ok"


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_lower_precision_is_smaller_and_lies_beside_fp32(model, precision, sample_rows):
    report = cnewscls.export_onnx(model, precision=precision)[precision]
    assert report["agreement"] >= 0.995
    assert report["rows"] == 36
    assert report["bytes"] < (model / bundle.network_graph("fp32")).stat().st_size
    texts = [text for _, text in sample_rows]
    low, full = (
        cnewscls.Classifier.load(model, precision=each).predict_proba(texts) for each in (precision, "fp32")
    )
    assert 0 < np.abs(low - full).max() < 0.1


def test_a_precision_that_changes_labels_is_refused(model, monkeypatch, sample_rows, tmp_path):
    def coarse(shape, weights, floats):
        swapped = weights | {"output.weight": weights["output.weight"][::-1]}
        return network_graph.network_graph(shape, swapped, floats)

    monkeypatch.setattr(export, "network_graph", coarse)
    monkeypatch.setitem(parity.TOLERANCE, "fp16", np.inf)
    (tmp_path / "val.txt").write_text("".join(f"{label}\t{text}\n" for label, text in sample_rows), "utf-8")
    with pytest.raises(ModelError, match=r"of 240 validation rows; 99\.5% is needed"):
        cnewscls.export_onnx(model, precision="fp16", val=tmp_path / "val.txt")
    assert [path.name for path in model.rglob("*.onnx")] == ["network.fp32.onnx"]


def test_precisions_that_would_change_nothing_are_refused(model_of, train_tiny, tmp_path):
    with pytest.raises(UsageError, match="n-gram"):
        cnewscls.export_onnx(model_of("ngram"), precision="int8")
    train_tiny(tmp_path, cell="gru", epochs=1)
    with pytest.raises(UsageError, match="LSTM only"):
        cnewscls.export_onnx(tmp_path, precision="int8")


def test_the_graphs_hold_no_path_of_the_exporting_machine(tiny_cascade):
    graphs = list(tiny_cascade.rglob("*.onnx"))
    assert len(graphs) == 2
    assert all(tiny_cascade.parent.name.encode() not in graph.read_bytes() for graph in graphs)
