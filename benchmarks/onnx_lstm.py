"""An nnkit LSTM's weights in ONNX Runtime, on a CPU. It has no projection, and does not train."""

from importlib.util import find_spec
from typing import Any

import numpy as np

import nnkit
from benchmarks.cases import Call, on_gpu
from benchmarks.lstm_work import Shape, module_of
from benchmarks.processes import CORES

# ONNX's order is input, output, forget, candidate.
_GATES = [0, 3, 1, 2]


def onnx_calls(shape: Shape, stepping: bool = False) -> dict[str, Call]:
    if on_gpu() or shape.projection or not (find_spec("onnx") and find_spec("onnxruntime")):
        return {}
    lstm, x = module_of(shape), shape.frames(shape.features)[:, : 1 if stepping else None]
    session, lengths = _session(lstm), np.minimum(shape.lengths, x.shape[1])
    zeros = np.zeros((lstm.spec.directions, shape.batch, shape.hidden), np.float32)
    states = {f"{part}{layer}": zeros for layer in range(shape.layers) for part in "hc"}
    feed = {"x0": np.ascontiguousarray(x.swapaxes(0, 1)), "lengths": lengths, **states}
    found = session.run(None, feed)[0].swapaxes(0, 1)
    np.testing.assert_allclose(found, lstm(x, lengths)[0], atol=1e-4)

    def stream() -> None:
        for _ in range(shape.time):
            feed.update(zip(states, session.run(None, feed)[1:], strict=True))

    return {"ONNX Runtime": stream if stepping else lambda: session.run(None, feed)}


def _session(lstm: nnkit.LSTM) -> Any:
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    def stacked(cells: Any, name: str) -> np.ndarray:
        weights = np.stack([getattr(cell, name) for cell in cells])
        return weights.reshape(len(cells), 4, -1)[:, _GATES].reshape(weights.shape)

    def floats(name: str) -> Any:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, None)

    spec, nodes, constants = lstm.spec, [], {"joined": np.int64([0, 0, -1])}
    direction = "bidirectional" if spec.bidirectional else "forward"
    for n, cells in enumerate(lstm.weights):
        bias = np.pad(stacked(cells, "bias"), ((0, 0), (0, 4 * spec.hidden_features)))
        kernels = (stacked(cells, name) for name in ("input_kernel", "recurrent_kernel"))
        constants |= dict(zip((f"w{n}", f"r{n}", f"b{n}"), (*kernels, bias), strict=True))
        inputs = [f"x{n}", f"w{n}", f"r{n}", f"b{n}", "lengths", f"h{n}", f"c{n}"]
        options = {"hidden_size": spec.hidden_features, "direction": direction}
        nodes += [
            helper.make_node("LSTM", inputs, [f"y{n}", f"last h{n}", f"last c{n}"], **options),
            helper.make_node("Transpose", [f"y{n}"], [f"t{n}"], perm=[0, 2, 1, 3]),
            helper.make_node("Reshape", [f"t{n}", "joined"], [f"x{n + 1}"]),
        ]
    states = [f"{part}{layer}" for layer in range(spec.layers) for part in "hc"]
    lengths = helper.make_tensor_value_info("lengths", TensorProto.INT32, None)
    graph = helper.make_graph(
        nodes,
        "lstm",
        [floats("x0"), lengths, *map(floats, states)],
        [floats(f"x{spec.layers}"), *(floats(f"last {name}") for name in states)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = CORES
    # Its threads may spin within a call, but not on into the next implementation's turn.
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
