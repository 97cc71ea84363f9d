"""A new network from a definition, in whichever language that is written."""

import re
from collections.abc import Callable
from pathlib import Path

from nnkit._core.errors import InputError
from nnkit._core.files import read_text
from nnkit.formats import nnet1, nnet3
from nnkit.formats.file_kinds import MODELS, kind_of
from nnkit.formats.network_config import read_network_config
from nnkit.graph import Network


def _refuse_xconfig(path: Path, seed: int | None) -> Network:
    raise InputError(f"{path}: is an xconfig; expand it with Kaldi's xconfig_to_configs.py.")


def _read_yaml(path: Path, seed: int | None) -> Network:
    return read_network_config(path, seed=seed)


# By a pattern for the start of a line. The first that the text has counts.
_READERS: dict[str, Callable[[Path, int | None], Network]] = {
    r"\s*(input|[\w-]+-layer)\s+\S+=": _refuse_xconfig,
    r"\s*(component|(input|output|component|dim-range)-node)\s+\S+=": (
        lambda path, seed: nnet3.read_nnet3_config(path, seed or 0)
    ),
    r"nodes:": _read_yaml,
    r"\s*<": lambda path, seed: nnet1.read_prototype(path, seed or 0),
}


def read_definition(path: str | Path, seed: int | None = None) -> Network:
    """Builds a network with random weights from a definition, as `nnkit init` does.

    Args:
        path: One of nnkit's YAML network configs, an nnet3 config or an nnet1 prototype. Its text
            says which, whatever its name.
        seed: The seed of the weights. By default a YAML config's own `seed`, and otherwise 0.

    Returns:
        The new network. One from a prototype is in inference mode, and the others in training mode.

    Raises:
        InputError: The file is missing, is a model or an xconfig, or has a fault, whose line or
            node the message names.

    Example:
        >>> from pathlib import Path
        >>> from nnkit import formats
        >>> _ = Path("final.config").write_text('''
        ... input-node name=input dim=13
        ... component name=tdnn type=AffineComponent input-dim=26 output-dim=4
        ... component-node name=tdnn component=tdnn input=Append(Offset(input, -2), input)
        ... output-node name=output input=tdnn
        ... ''')
        >>> network = formats.read_definition("final.config", seed=1)
        >>> network.width("output"), tuple(network.context())
        (4, (2, 0))
    """
    if kind_of(Path(path)) in MODELS:
        raise InputError(
            f"{path}: is a model, expected the definition of one. It needs no `nnkit init`; "
            "nnkit.load and `nnkit convert` read it."
        )
    text = read_text(Path(path))
    found = (read for start, read in _READERS.items() if re.search(f"(?m)^{start}", text))
    return next(found, _read_yaml)(Path(path), seed)
