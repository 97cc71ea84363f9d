"""An LSTM's work in PyTorch, which on a GPU runs cuDNN."""

from typing import Any

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.cases import Call, on_gpu
from benchmarks.lstm_work import Shape
from benchmarks.torch_tools import device, graphed, synchronised, tensor


def lstm_calls(shape: Shape, training: bool, dtype: str = "float32") -> dict[str, Call]:
    """Time-major and already packed, which is the fastest way to call it."""
    placed: dict[str, Any] = {"dtype": getattr(torch, dtype), "device": device()}
    # Or PyTorch leaves bfloat16 weights apart, and copies them into cuDNN's buffer on every call.
    torch.backends.cudnn.CUDNN_TENSOR_DTYPES.add(torch.bfloat16)
    lstm = _module(shape, **placed)
    x = tensor(shape.frames(shape.features)).transpose(0, 1).contiguous().to(**placed)
    if shape.unequal:
        x = pack_padded_sequence(x, shape.lengths, enforce_sorted=False)
        x = torch.nn.utils.rnn.PackedSequence(x.data, x.batch_sizes)
    frames = (x.data if shape.unequal else x).requires_grad_(training)
    d_y = torch.randn(*frames.shape[:-1], shape.out_features, **placed)

    def call() -> None:
        with torch.inference_mode(not training):
            y = lstm(x)[0]
            if training:
                y = y.data if shape.unequal else y
                torch.autograd.grad(y, [frames, *lstm.parameters()], d_y)

    name = "cuDNN" if on_gpu() else "PyTorch"
    return _forms(name if dtype == "float32" else f"{name} {dtype}", call)


def loop_calls(shape: Shape, peepholes: bool = False, layer_norm: bool = False) -> dict[str, Call]:
    """Training one layer with what `torch.nn.LSTM` lacks. The inputs are multiplied at once."""
    lstm, size = _module(shape, device=device()), shape.hidden
    x = tensor(shape.frames(shape.features)).transpose(0, 1).contiguous().requires_grad_()
    vectors = [torch.full((size,), 0.1, device=device(), requires_grad=True) for _ in range(5)]
    d_y = torch.randn(shape.time, shape.batch, shape.out_features, device=device())

    def gate(total: torch.Tensor, index: int, cell: torch.Tensor | None) -> torch.Tensor:
        if peepholes and cell is not None:
            total = torch.addcmul(total, vectors[index], cell)
        return functional.layer_norm(total, (size,), vectors[index]) if layer_norm else total

    def call() -> None:
        h, c, ys = torch.zeros_like(d_y[0]), x.new_zeros(shape.batch, size), []
        for part in functional.linear(x, lstm.weight_ih_l0, lstm.bias_ih_l0).unbind():
            i, f, g, o = torch.addmm(part, h, lstm.weight_hh_l0.T).chunk(4, dim=1)
            c = gate(f, 1, c).sigmoid() * c + gate(i, 0, c).sigmoid() * gate(g, 2, None).tanh()
            h = gate(o, 3, c).sigmoid() * gate(c, 4, None).tanh()
            h = functional.linear(h, lstm.weight_hr_l0) if shape.projection else h
            ys.append(h)
        leaves = [x, *lstm.parameters(), *vectors]
        torch.autograd.grad(torch.stack(ys), leaves, d_y, allow_unused=True)

    return _forms("PyTorch loop", call)


def step_call(shape: Shape) -> Call:
    """`shape.time` steps, each of them awaited."""
    lstm, frame = _module(shape, device=device()), tensor(shape.frames(shape.features)[:, :1])
    cell = torch.nn.LSTMCell(shape.features, shape.hidden, device=device())
    if shape.layers == 1 and not shape.projection:
        frame = frame[0]

    def stream() -> None:
        state = None
        with torch.inference_mode():
            for _ in range(shape.time):
                state = cell(frame, state) if frame.ndim == 2 else lstm(frame, state)[1]
                if frame.is_cuda:
                    torch.cuda.synchronize()

    return stream


def has_bfloat16() -> bool:
    """Without instructions for it, PyTorch takes seconds a call."""
    return on_gpu() or torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _module(shape: Shape, **placed: Any) -> torch.nn.LSTM:
    sizes = shape.features, shape.hidden, shape.layers
    options = {"bidirectional": shape.bidirectional, "proj_size": shape.projection or 0}
    return torch.nn.LSTM(*sizes, **options, **placed)


def _forms(name: str, call: Call) -> dict[str, Call]:
    return {name: synchronised(call)} | ({f"{name}, graphed": graphed(call)} if on_gpu() else {})
