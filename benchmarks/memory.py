"""What a call adds to memory at its peak."""

import ctypes
import threading
from pathlib import Path

import jax

from benchmarks.cases import Call, Jitted, on_gpu

SAMPLE_SECONDS = 0.001


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names.split())


def peak_bytes(call: Call) -> int | None:
    """XLA's own figure for one program. Otherwise only a CPU under glibc can say."""
    if isinstance(call, Jitted):
        memory = call.compiled.memory_analysis()
        return memory.temp_size_in_bytes + memory.output_size_in_bytes
    reset, library = Path("/proc/self/clear_refs"), ctypes.CDLL(None)
    if on_gpu() or not (reset.exists() and hasattr(library, "mallinfo2")):
        return None
    library.mallinfo2.restype = _Heap

    def allocated() -> int:
        heap = library.mallinfo2()
        return heap.uordblks + heap.hblkhd

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(allocated())

    # The resident size misses memory that is used again, and samples miss a brief peak.
    library.malloc_trim(0)
    reset.write_text("5")
    before, samples, done = _peak_resident(), [allocated()], threading.Event()
    threading.Thread(target=sample, daemon=True).start()
    try:
        jax.block_until_ready(call())
    finally:
        done.set()
    return max(_peak_resident() - before, max(samples) - samples[0])


def _peak_resident() -> int:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) << 10
