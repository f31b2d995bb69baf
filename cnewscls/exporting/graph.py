"""Writing an ONNX graph node by node."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from cnewscls import __version__

OPSET = 18
IR_VERSION = 9


class Graph:
    """Values are names. An array given as an input becomes a constant, floats in the graph's precision."""

    def __init__(self, floats: type[np.floating[Any]]) -> None:
        self.floats = floats
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []

    def input(self, name: str, kind: int, shape: list[str]) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(self.floats) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> str:
        """Returns the name of the last output, which is the only one computed."""
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        name = f"{operator}_{len(self.nodes)}"
        self.nodes.append(
            helper.make_node(operator, names, [""] * (outputs - 1) + [name], name, **attributes)
        )
        return name

    def finish(self, logits: str, labels: int) -> onnx.ModelProto:
        self.nodes.append(helper.make_node("Cast", [logits], ["logits"], "logits", to=onnx.TensorProto.FLOAT))
        output = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", labels])
        return helper.make_model(
            helper.make_graph(self.nodes, "cnewscls", self.inputs, [output], self.constants),
            opset_imports=[helper.make_opsetid("", OPSET)],
            ir_version=IR_VERSION,
            producer_name="cnewscls",
            producer_version=__version__,
        )
