"""Whether onnxruntime really runs on a card here, found by running a graph on it."""

import importlib.util
from pathlib import Path

from cnewscls.errors import DeviceError
from cnewscls.inference.scorer import Scorer
from cnewscls.inference.sessions import open_graph
from cnewscls.settings.scoring import RuntimeOptions

# A network graph's inputs around one LSTM node, in ONNX's text syntax.
_SMALLEST_NETWORK = """
<ir_version: 8, opset_import: ["": 18]>
probe (int32[rows, steps] ids, int32[rows] lengths) => (float[rows, 1] logits)
<float[1, 4, 1] w = {1, 1, 1, 1}, float[1, 4, 1] r = {1, 1, 1, 1},
 float[1, 8] b = {0, 0, 0, 0, 0, 0, 0, 0}, int64[1] first = {0}, int64[1] last = {2}>
{
    numbers = Cast<to = 1>(ids)
    time_major = Transpose(numbers)
    inputs = Unsqueeze(time_major, last)
    states, final = LSTM<hidden_size = 1>(inputs, w, r, b, lengths)
    logits = Squeeze(final, first)
}
"""


def try_inference(exported: Path | None) -> None:
    """Open this model on the card as `classify` would, or else a tiny graph. Raises DeviceError."""
    if exported:
        Scorer.load(exported, RuntimeOptions("cuda"))
    else:
        open_graph(smallest_network(), "cuda", "fp32", longest=8)


def smallest_network() -> bytes:
    if not importlib.util.find_spec("onnx"):
        raise DeviceError("there is no graph to try. Point --model at an exported model, or install onnx")
    from onnx import parser

    return parser.parse_model(_SMALLEST_NETWORK).SerializeToString()
