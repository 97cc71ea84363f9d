"""Loading and saving a network."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnkit.formats.container import CTC, read_container
from nnkit.formats.network_file import network_from, save_network
from nnkit.formats.recogniser_file import recogniser_from
from nnkit.graph import Network


def load(path: str | Path, *, custom: Mapping[str, Any] | None = None) -> Network:
    """Reads a model file as a network, in inference mode. No code in the file is run.

    Args:
        custom: A function, or a module of the same structure, for each component of a user's own.
            A module is copied, and the copy gets the file's weights.

    Raises:
        InputError: The file is missing, damaged or from a newer nnkit.
    """
    return _load(Path(path), custom or {})


def load_to_describe(path: Path) -> Network:
    """Needs no user's own components, so the result may not run."""
    return _load(path, None)


def save(network: Network, path: str | Path) -> None:
    """Writes the wiring, settings, weights and state, atomically."""
    if not isinstance(network, Network):
        raise ValueError(f"network is a {type(network).__name__}, expected an nnkit.Network.")
    save_network(network, Path(path))


def _load(path: Path, custom: Mapping[str, Any] | None) -> Network:
    container = read_container(path)
    if container.kind == CTC:
        return recogniser_from(container).as_network()
    return network_from(container, custom)
