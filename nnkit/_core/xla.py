"""What a program is being traced for, where that decides how its work is laid out."""

import jax


def launch_bound() -> bool:
    """Whether a small step's time goes on starting kernels, as on a GPU, not on arithmetic."""
    return _platform() != "cpu"


def _platform() -> str:
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform
