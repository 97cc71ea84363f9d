"""Running PyTorch on JAX's default device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Call, on_gpu

# As JAX does by default.
torch.backends.cuda.matmul.allow_tf32 = True
# XLA flushes denormal numbers too, which would otherwise slow a long backward pass severalfold.
torch.set_flush_denormal(True)


def device() -> torch.device:
    return torch.device("cuda" if on_gpu() else "cpu")


def tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(np.array(array[...])).to(device())


def synchronised(call: Callable[[], Any]) -> Call:
    def run() -> Any:
        result = call()
        if on_gpu():
            torch.cuda.synchronize()
        return result

    return run


def graphed(call: Callable[[], Any]) -> Call:
    """Replays its kernels as one CUDA graph."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    # JAX's own threads may use the GPU meanwhile.
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()
    # The graph has only the addresses of the arrays that `call` keeps alive.
    return synchronised(lambda alive=call: graph.replay())
