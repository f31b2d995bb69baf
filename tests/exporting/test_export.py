import logging
import re
import shutil

import numpy as np
import onnx
import pytest
import torch

import cnewscls
from cnewscls import bundle
from cnewscls.errors import ModelError, UsageError
from cnewscls.exporting import export
from cnewscls.inference.sessions import open_graph
from cnewscls.networks import recurrent, tracing
from cnewscls.training.stages.network import trace_network


@pytest.fixture
def model(tiny_model, tmp_path):
    shutil.copytree(bundle.private_folder(tiny_model), bundle.private_folder(tmp_path / "model"))
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("arch", "projection", "cell", "layers", "stride", "precision"),
    [
        ("textrnn", 0, "gru", 2, 3, "fp32"),
        ("textrnn", 0, "lstm", 1, 1, "fp16"),
        ("textrnn-att", 0, "rnn", 2, 4, "fp32"),
        ("textrcnn", 7, "lstm", 2, 1, "fp32"),
        ("textrcnn", 0, "gru", 1, 2, "fp16"),
    ],
)
def test_the_graph_equals_the_network_with_one_fused_node_a_layer(
    arch, projection, cell, layers, stride, precision
):
    torch.manual_seed(0)
    network = recurrent.build_network(
        bundle.Shape(arch, cell, layers, 6, 5, projection, 30, 4, stride)
    ).eval()
    if arch == "textrnn-att":
        torch.nn.init.normal_(network.query)
    traced = trace_network(network, precision)
    onnx.checker.check_model(traced.graph, full_check=True)
    fused = [node for node in traced.graph.graph.node if node.op_type == cell.upper()]
    constants = {tensor.name for tensor in traced.graph.graph.initializer}
    assert (traced.graph.producer_name, len(fused)) == ("pytorch", layers)
    assert all(node.input[4] and set(node.input[1:4]) <= constants for node in fused)
    runner = open_graph(traced.graph.SerializeToString(), "cpu", precision, 1)
    assert export.check_parity(runner, traced, precision) < (1e-5 if precision == "fp32" else 1e-2)


def test_a_graph_that_differs_leaves_no_file(train_tiny, tmp_path, monkeypatch):
    train_tiny(tmp_path)
    monkeypatch.setitem(recurrent.GATE_ORDER, "LSTM", [0, 1, 2, 3])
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
def test_a_lower_precision_is_smaller_and_lies_beside_fp32(model, precision, sample_rows, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root.manager, "disable", logging.DEBUG)
    report = cnewscls.export_onnx(model, precision=precision)[precision]
    assert (logging.root.handlers, logging.root.manager.disable) == ([], logging.DEBUG)
    assert report.get("arithmetic_checked") == {"fp16": torch.cuda.is_available()}.get(precision)
    assert report["agreement"] >= 0.995
    assert report["rows"] == 36
    assert report["bytes"] < (model / "serving/network.fp32.onnx").stat().st_size
    texts = [text for _, text in sample_rows]
    low, full = (
        cnewscls.Classifier.load(model, precision=each).predict_proba(texts) for each in (precision, "fp32")
    )
    assert 0 < np.abs(low - full).max() < 0.1


def test_a_precision_that_changes_labels_is_refused(model, monkeypatch, sample_rows, tmp_path):
    def coarse(network, *arguments, trace=tracing.trace):
        network.output.weight.data = network.output.weight.data.flip(0)
        return trace(network, *arguments)

    monkeypatch.setattr(tracing, "trace", coarse)
    monkeypatch.setitem(export.TOLERANCE, "fp16", np.inf)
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
    for graph in graphs:
        assert not re.search(
            rb"\.py\b|site-packages|" + tiny_cascade.parent.name.encode(), graph.read_bytes()
        )
